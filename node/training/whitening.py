"""The linear algebra of the probe. None of it fails, whatever values it is given."""

import logging

import torch

DAMPING = 0.01
"""Added to every eigenvalue before whitening, as a share of their mean."""


def inverse_root(moments: torch.Tensor) -> torch.Tensor:
    """Of each matrix in a stack, relative to the stack's mean eigenvalue.

    A GPU's solver may fail to converge in fp32. The host's then gives, in fp64, the root that other
    validators found. A matrix that has none is left unwhitened, which only blunts the test of work.
    """
    mean = moments.diagonal(dim1=-2, dim2=-1).mean().clamp(min=1e-37)
    if (relative := moments / mean).isfinite().all():
        for device, dtype in ((moments.device, moments.dtype), ("cpu", torch.float64)):
            if (root := _solved(relative.to(device, dtype))) is not None:
                return root.to(moments)
    logging.getLogger(__name__).warning("a matrix's gradients cannot be whitened in this round")
    return torch.eye(moments.shape[-1]).to(moments).expand_as(moments)


def _solved(moments: torch.Tensor) -> torch.Tensor | None:
    try:
        values, vectors = torch.linalg.eigh(moments)
    except RuntimeError:  # Not only LinAlgError, as cuSOLVER's own failures have no class.
        return None
    scales = (values.clamp(min=0) + DAMPING).rsqrt()
    root: torch.Tensor = (vectors * scales[..., None, :]) @ vectors.mT
    return root if root.isfinite().all() else None


def unit_rows(stack: torch.Tensor) -> torch.Tensor:
    """Each flattened, with length one. One that is all zeros, or not finite, becomes zeros.

    Tiny values must not underflow, nor large ones overflow.
    """
    rows = stack.flatten(1).float()
    rows = rows / rows.abs().amax(1, keepdim=True).clamp(min=1e-37)
    unit: torch.Tensor = rows.div_(rows.norm(dim=1, keepdim=True).clamp(min=1))
    return unit.nan_to_num_(0, 0, 0)

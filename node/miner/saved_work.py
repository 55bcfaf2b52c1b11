"""A miner's work as of its last submission, so that a crash costs it only the steps since.

An update and its manifest are on disk before the miner commits to them. The optimizer's state and
the error feedback are some 30 times as large. So for a large model they are saved afterwards,
beside the round. A miner that is killed in between still delivers its update, and goes on with the
optimizer state of the round before and without error feedback.

The largest models would wear a disk out that way. They save the optimizer's state only every few
rounds, as one that is a little stale serves about as well, and never save the error feedback.
"""

from typing import NamedTuple

import numpy as np

from node.exchange.exchange import exchange_for
from node.exchange.layout import Vector
from node.exchange.vectors import strides
from node.miner.local_model import LocalModel, Submission, averaged
from node.protocol.messages import Manifest
from node.protocol.wire import Verify, unseal
from node.store.database import Database
from node.store.files import Tensors, write_bytes
from node.store.folder import Folder
from node.store.saved_state import rounds_between_saves

SAVED_AT_ONCE_BYTES = 8 << 20
"""With weights of up to this size, saving all the work takes no longer than saving a part."""
_OPTIMIZER = "optimizer/"


class Work(NamedTuple):
    """Nothing in it changes as the miner trains on."""

    tensors: Tensors
    manifest: bytes


def secure_update(folder: Folder, database: Database, model: LocalModel) -> Work | None:
    """Makes the submission outlast a power cut. Returns the work that is left to be saved."""
    submission = model.submission
    assert submission
    manifest, spacing = submission.manifest, rounds_between_saves(submission.weights)
    database.flush(manifest.body.round)
    if spacing == 1 and submission.weights.nbytes <= SAVED_AT_ONCE_BYTES:
        folder.save_work(optimizer_tensors(model) | _feedback(model, submission), manifest.raw)
        return None
    write_bytes(folder.manifest, manifest.raw)
    if spacing == 1:
        return Work(optimizer_tensors(model) | _feedback(model, submission), manifest.raw)
    return None if manifest.body.round % spacing else Work(optimizer_tensors(model), manifest.raw)


def optimizer_tensors(model: LocalModel) -> Tensors:
    return {_OPTIMIZER + name: tensor for name, tensor in model.trainer.optimizer_state().items()}


def restore_optimizer(model: LocalModel, tensors: Tensors) -> None:
    own = {name: tensor for name, tensor in tensors.items() if name.startswith(_OPTIMIZER)}
    model.trainer.set_optimizer_state({name.removeprefix(_OPTIMIZER): own[name] for name in own})


def _feedback(model: LocalModel, submission: Submission) -> Tensors:
    tensors = {"residual": model.residual, "next_residual": submission.residual}
    # With any other codec, the weights can be worked out from the update and the two residuals.
    if exchange_for(model.run, submission.manifest.body.round).thin:
        tensors["weights"] = submission.weights
    return tensors


def restore_work(folder: Folder, database: Database, verify: Verify, model: LocalModel) -> None:
    """For a local model that has just been made, on the state that was loaded from disk."""
    if not folder.work.exists():
        return
    tensors, raw = folder.load_work()
    manifest = unseal(Manifest, raw, verify)
    if (manifest.body.run, manifest.body.signer) != (model.run.id, model.signer.hotkey):
        return
    restore_optimizer(model, tensors)
    if "next_residual" not in tensors:  # `restore_update` takes up its update.
        return
    record, left = model.head.record, tensors["next_residual"]
    if manifest.body.parent == model.head.digest:
        weights = (
            tensors["weights"]
            if "weights" in tensors
            else _submitted_weights(database, model, manifest.body, tensors)
        )
        model.trainer.set_weights(weights)
        model.claim, model.residual = manifest.body.claim, tensors["residual"]
        model.submission = Submission(manifest, weights, left)
    elif record and averaged(manifest, record.body):
        model.residual = left


def restore_update(folder: Folder, database: Database, verify: Verify, model: LocalModel) -> None:
    """Take up an undecided update that is newer than the work which `restore_work` has found."""
    if not folder.manifest.exists():
        return
    manifest = unseal(Manifest, folder.manifest.read_bytes(), verify)
    body, known = manifest.body, model.submission.manifest.body.round if model.submission else 0
    if (body.signer, body.parent) == (
        model.signer.hotkey,
        model.head.digest,
    ) and body.round > known:
        none = np.zeros(model.state.layout.size, np.float32)
        residuals = {"residual": none, "next_residual": none}
        weights = _submitted_weights(database, model, body, residuals)
        model.trainer.set_weights(weights)
        model.claim, model.residual = body.claim, none
        model.submission = Submission(manifest, weights, none)


def _submitted_weights(
    database: Database, model: LocalModel, manifest: Manifest, tensors: Tensors
) -> Vector:
    exchange = exchange_for(model.run, manifest.round)
    update = exchange.decoded(lambda index: database.piece(manifest.pieces[index]))
    change = exchange.change_behind(update, tensors["residual"], tensors["next_residual"])
    weights = model.state.allocator.blank(len(change))
    for where in strides(len(weights)):
        weights[where] = model.state.weights[where] - change[where]
    return weights

"""Predicts training throughput from a table of measurements.

For each method, model and GPU, a step takes the time to compute its share of the tokens and the
time to communicate, partly at once. A Gaussian process follows what that form misses nearby.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from node.planning.throughput import Row
from node.protocol.errors import ConfigError

Array = NDArray[np.float64]
_NAMES = ("method", "model_name", "gpu_model")
_SHAPE = ("number_gpus", "tokens_per_sample", "batch_size")
_REACH = np.array([1.0, 2.5, 1.2])
"""How far a residual carries, in the logarithms of GPUs, length and tokens a GPU."""
_NOISE = 0.05
_PRIOR = 0.01
_POINTS = 1000
"""The most points that the process rests on, since its memory is quadratic in them."""
MAX_KINDS = 2000
"""The most combinations of method, model, GPU and number of GPUs, each of which costs a fit."""


@dataclass(frozen=True)
class Prediction:
    """A predicted speed. If the table does not cover the question, `notes` say why."""

    dataset_tokens_per_second: float
    extrapolated: bool
    notes: tuple[str, ...]


def _shapes(rows: Sequence[Row]) -> Array:
    """GPUs, tokens a sequence, and tokens a GPU in one step."""
    return np.array(
        [
            (r.number_gpus, r.tokens_per_sample, r.batch_size * r.tokens_per_sample / r.number_gpus)
            for r in rows
        ]
    )


def _log_seconds(parameters: Array, shapes: Array) -> Array:
    gpus, length, tokens = shapes.T
    fixed, per_token, attention, exchange, blend = np.exp(parameters[:5])
    compute = fixed + tokens * (per_token + attention * length)
    communicate = exchange * (gpus > 1) * gpus ** parameters[5]
    power = 1 + min(blend, 16)
    result: Array = np.log(compute**power + communicate**power) / power
    return result


def _kernel(these: Array, those: Array) -> Array:
    apart = (np.log(these)[:, None] - np.log(those)[None]) / _REACH
    alike = (these[:, None, 0] > 1) == (those[None, :, 0] > 1)
    result: Array = np.exp(-0.5 * (apart**2).sum(axis=2)) * np.where(alike, 1, 0.5)
    return result


def _pooled(shapes: Array, residuals: Array) -> tuple[Array, Array, Array]:
    """Rows of nearly the same shape as one point each: its shape, mean residual and row count."""
    logs, cell = np.log(shapes), 1e-6
    while True:
        cells = np.column_stack([shapes[:, 0] > 1, np.floor(logs / _REACH / cell)])
        _, point, counts = np.unique(cells, axis=0, return_inverse=True, return_counts=True)
        if len(counts) <= _POINTS:
            break
        cell = max(2 * cell, 0.05)
    *mean_logs, means = (np.bincount(point, each) / counts for each in (*logs.T, residuals))
    return np.exp(np.column_stack(mean_logs)), means, counts.astype(float)


class _Fit:
    """The curve for one method, model and GPU, fitted to their rows."""

    def __init__(self, rows: Sequence[Row]) -> None:
        shapes = _shapes(rows)
        gpus, _, tokens = shapes.T
        self.example, self.most_tokens, self.gpu_counts = rows[0], tokens.max(), set(gpus)
        columns = {name: [getattr(row, name) for row in rows] for name in _SHAPE}
        self.ranges = {name: (min(column), max(column)) for name, column in columns.items()}
        seconds = gpus * tokens / np.array([row.dataset_tokens_per_second for row in rows])
        unit = (seconds / tokens).min()
        # The prior settles whatever the rows leave open, as with one GPU or one length.
        prior = np.log([0.1 * seconds.min(), unit, unit / 50_000, 0.5 * seconds.min(), 1, 1])

        def misfit(parameters: Array) -> Array:
            errors = _log_seconds(parameters, shapes) - np.log(seconds)
            return np.concatenate([errors, _PRIOR * (parameters - prior)])

        bounds = prior - 10, prior + 10
        self._parameters = least_squares(
            misfit, prior, bounds=bounds, loss="soft_l1", f_scale=0.1
        ).x
        left = np.log(seconds) - _log_seconds(self._parameters, shapes)
        self._shapes, left, counts = _pooled(shapes, left)
        kernel = _kernel(self._shapes, self._shapes) + np.diag(_NOISE / counts)
        self._weights = np.linalg.solve(kernel, left)

    def speed(self, row: Row) -> float:
        shape = _shapes([row])
        correction = _kernel(shape, self._shapes) @ self._weights
        seconds = np.exp(_log_seconds(self._parameters, shape) + correction)[0]
        return float(row.batch_size * row.tokens_per_sample / seconds)


def _kind(row: Row) -> tuple[str, ...]:
    return tuple(getattr(row, name).lower() for name in _NAMES)


def name_with_size(config: Mapping[str, Any], parameters: int) -> str:
    """A name such as llama-1.1b, by which speeds are scaled from one model to another."""
    size = f"{parameters / 1e9:.3g}b" if parameters >= 1e9 else f"{parameters / 1e6:.3g}m"
    return f"{config['model_type']}-{size}"


def size_in(name: str) -> float | None:
    """The parameters that a name such as llama-7b gives."""
    found = re.search(r"(?<![\d.x])(\d+(?:\.\d+)?)([mb])(?![a-z])", name.lower())
    return (float(found[1]) * {"m": 1e6, "b": 1e9}[found[2]] or None) if found else None


class SpeedModel:
    """Predicts a row's speed from the table's rows of the most similar GPU, model and method."""

    def __init__(self, table: Sequence[Row]) -> None:
        self._fits: dict[tuple[str, ...], _Fit] = {}
        self._nearest: dict[tuple[str, ...], tuple[str, ...]] = {}
        if len({(*_kind(row), row.number_gpus) for row in table}) > MAX_KINDS:
            raise ConfigError(
                f"the table has over {MAX_KINDS:,} combinations of {', '.join(_NAMES)} and "
                "number_gpus: keep the rows for your own hardware"
            )
        self._groups: dict[tuple[str, ...], list[Row]] = defaultdict(list)
        for row in table:
            if row.dataset_tokens_per_second:
                self._groups[_kind(row)].append(row)
        if not self._groups:
            raise ConfigError("the table has no row with a dataset_tokens_per_second")

    def predict(self, row: Row) -> Prediction:
        wanted = _kind(row)

        def likeness(kind: tuple[str, ...]) -> tuple[object, ...]:
            method, model, gpu = (a in ("", b) for a, b in zip(wanted, kind, strict=True))
            return gpu, model, method, len(self._groups[kind])

        if wanted not in self._nearest:
            self._nearest[wanted] = max(self._groups, key=likeness)
        if (kind := self._nearest[wanted]) not in self._fits:
            self._fits[kind] = _Fit(self._groups[kind])
        fit, notes = self._fits[kind], []
        speed, nearest = fit.speed(row), fit.example
        for name, a, b in zip(_NAMES, wanted, kind, strict=True):
            if a not in ("", b):
                notes.append(f"{name} {getattr(nearest, name)} stands in for {getattr(row, name)}")
        if (ours := size_in(row.model_name)) and (theirs := size_in(nearest.model_name)):
            speed *= theirs / ours
            notes += ["the speed is scaled by the models' sizes"] * (ours != theirs)
        for name, (low, high) in fit.ranges.items():
            if not low <= (value := getattr(row, name)) <= high:
                notes.append(f"{name} {value:g} is outside the measured {low:g} to {high:g}")
        if not notes and row.number_gpus not in fit.gpu_counts:
            notes.append(f"no row has number_gpus {row.number_gpus:g}")
        if _shapes([row])[0, 2] > fit.most_tokens:
            notes.append("no row puts so many tokens on one GPU, and they may not fit")
        return Prediction(speed, bool(notes), tuple(notes))

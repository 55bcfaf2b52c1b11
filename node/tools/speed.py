"""Predicts training throughput from a table of measurements.

For each method, model and GPU, a step takes the time to compute its share of the tokens and the
time to communicate, partly at once. A Gaussian process follows what that form misses nearby.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from node.protocol.errors import ConfigError
from node.tools.throughput import Row

Array = NDArray[np.float64]
_NAMES = ("method", "model_name", "gpu_model")
_SHAPE = ("number_gpus", "tokens_per_sample", "batch_size")
_REACH = np.array([1.0, 2.5, 1.2])
"""How far a residual carries, in the logarithms of GPUs, length and tokens a GPU."""
_NOISE = 0.05
_PRIOR = 0.01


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


class _Fit:
    """The curve for one method, model and GPU, fitted to their rows."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows, self._shapes = rows, _shapes(rows)
        gpus, _, tokens = self._shapes.T
        seconds = gpus * tokens / np.array([row.dataset_tokens_per_second for row in rows])
        unit = (seconds / tokens).min()
        # The prior settles whatever the rows leave open, as with one GPU or one length.
        prior = np.log([0.1 * seconds.min(), unit, unit / 50_000, 0.5 * seconds.min(), 1, 1])

        def misfit(parameters: Array) -> Array:
            errors = _log_seconds(parameters, self._shapes) - np.log(seconds)
            return np.concatenate([errors, _PRIOR * (parameters - prior)])

        bounds = prior - 10, prior + 10
        self._parameters = least_squares(
            misfit, prior, bounds=bounds, loss="soft_l1", f_scale=0.1
        ).x
        left = np.log(seconds) - _log_seconds(self._parameters, self._shapes)
        kernel = _kernel(self._shapes, self._shapes) + _NOISE * np.eye(len(rows))
        self._weights = np.linalg.solve(kernel, left)

    def speed(self, row: Row) -> float:
        shape = _shapes([row])
        correction = _kernel(shape, self._shapes) @ self._weights
        seconds = np.exp(_log_seconds(self._parameters, shape) + correction)[0]
        return float(row.batch_size * row.tokens_per_sample / seconds)


def _kind(row: Row) -> tuple[str, ...]:
    return tuple(getattr(row, name).lower() for name in _NAMES)


def size_in(name: str) -> float | None:
    """The parameters that a name such as llama-7b gives."""
    found = re.search(r"(?<![\d.x])(\d+(?:\.\d+)?)([mb])(?![a-z])", name.lower())
    return (float(found[1]) * {"m": 1e6, "b": 1e9}[found[2]] or None) if found else None


class SpeedModel:
    """Predicts a row's speed from the table's rows of the most similar GPU, model and method."""

    def __init__(self, table: Sequence[Row]) -> None:
        self._table, self._fits = table, dict[tuple[str, ...], _Fit]()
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

        if (kind := max(self._groups, key=likeness)) not in self._fits:
            self._fits[kind] = _Fit(self._groups[kind])
        fit, notes = self._fits[kind], []
        speed, nearest = fit.speed(row), fit.rows[0]
        for name, a, b in zip(_NAMES, wanted, kind, strict=True):
            if a not in ("", b):
                notes.append(f"{name} {getattr(nearest, name)} stands in for {getattr(row, name)}")
        if (ours := size_in(row.model_name)) and (theirs := size_in(nearest.model_name)):
            speed *= theirs / ours
            notes += ["the speed is scaled by the models' sizes"] * (ours != theirs)
        for name in _SHAPE:
            low, high = (pick(getattr(each, name) for each in fit.rows) for pick in (min, max))
            if not low <= (value := getattr(row, name)) <= high:
                notes.append(f"{name} {value:g} is outside the measured {low:g} to {high:g}")
        if not notes and row.number_gpus not in {each.number_gpus for each in fit.rows}:
            notes.append(f"no row has number_gpus {row.number_gpus:g}")
        if _shapes([row])[0, 2] > _shapes(fit.rows)[:, 2].max():
            notes.append("no row puts so many tokens on one GPU, and they may not fit")
        return Prediction(speed, bool(notes), tuple(notes))

"""What a check finds."""

from dataclasses import dataclass
from enum import StrEnum


class Result(StrEnum):
    """How a check ended. UNKNOWN means that it could not be made, which is no failure."""

    PASS = "pass"
    WARN = "warn"
    FAIL = "fail"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Diagnosis:
    """A check's result, what it saw, and what the operator can do about it."""

    result: Result
    detail: str
    remedy: str = ""


class Unknown(Exception):
    """The check cannot be made. Its arguments are why, and what would allow it."""


def passed(detail: str) -> Diagnosis:
    return Diagnosis(Result.PASS, detail)


def enough(what: str, have: int, need: int, remedy: str) -> Diagnosis:
    """Compare what a machine has with an estimate of its needs, with a margin on either side."""
    detail = f"{what}: {have / 1e9:.1f} GB, and the run needs about {max(0.1, need / 1e9):.1f} GB"
    if have >= 1.1 * need:
        return passed(detail)
    return Diagnosis(Result.WARN if have >= 0.8 * need else Result.FAIL, detail, remedy)

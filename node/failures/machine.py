"""Failures of this machine that only its operator can mend."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from node.protocol.errors import NeedsOperator

_FREE_SPACE = "Free some space there, or use a folder on another disk."
_PERMIT = "Give this user access to it, or use another folder."
_REMEDIES = {
    errno.ENOSPC: _FREE_SPACE,
    errno.EDQUOT: _FREE_SPACE,
    errno.EFBIG: "Raise the limit on the size of files: `ulimit -f`, or LimitFSIZE=.",
    errno.EROFS: "Use a folder that can be written to.",
    errno.EACCES: _PERMIT,
    errno.EMFILE: "Raise the limit on open files: `ulimit -n`, or LimitNOFILE=.",
}
_SQLITE_WORDS = {"database or disk is full": errno.ENOSPC, "readonly database": errno.EACCES}


class OutOfMemory(NeedsOperator):
    """The device cannot hold some work, even in its smallest form. Later, it may."""

    def __init__(self, work: str) -> None:
        remedy = "End other processes on the GPU, or use a larger one."
        super().__init__(f"the device has too little memory for {work}", remedy)


def machine_fault(error: BaseException, place: Path | str | None = None) -> NeedsOperator | None:
    """The error with a path and a remedy, if it is one of a full disk, a permission or a limit.

    `place` is named if the error has no path, as that of a failed write has none.
    """
    if not isinstance(error, OSError):
        return None
    if error.errno in _REMEDIES:
        where = error.filename or place
        cause = os.strerror(error.errno)
        return NeedsOperator(f"{where}: {cause}" if where else cause, _REMEDIES[error.errno])
    if error.errno is None:  # SQLite and safetensors give only words, which come with the path.
        words = {os.strerror(number): number for number in _REMEDIES} | _SQLITE_WORDS
        for said, number in words.items():
            if said in str(error):
                return NeedsOperator(str(error), _REMEDIES[number])
    return None


@contextmanager
def faults_in(place: Path | str | None) -> Iterator[None]:
    """Give a remedy to any such error of the work inside, which writes to `place`."""
    try:
        yield
    except OSError as error:
        if fault := machine_fault(error, place):
            raise fault from None
        raise

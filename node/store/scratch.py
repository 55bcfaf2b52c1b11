"""A temporary folder that is not left behind, however its process ends."""

import fcntl
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from glob import escape
from pathlib import Path
from tempfile import TemporaryDirectory

_SUFFIX = ".scratch"
_REMOVE_AT_END_OF_INPUT = 'read -r _; rm -rf -- "$0"'


@contextmanager
def scratch_beside(result: Path) -> Iterator[Path]:
    """On the disk of `result`, so that there is room, and a rename puts the result in place.

    A shell waits for this process to end, and then removes the folder. What a power cut leaves is
    removed by the next call for the same result.
    """
    prefix, parent = f".{result.name}.", result.parent.resolve()
    for earlier in parent.glob(f"{escape(prefix)}*{_SUFFIX}"):
        with suppress(OSError), _locked(earlier):
            shutil.rmtree(earlier)
    with TemporaryDirectory(_SUFFIX, prefix, parent) as name, ExitStack() as stack:
        with suppress(OSError):  # Some volumes have no locks, and some images no shell.
            command = ["sh", "-c", _REMOVE_AT_END_OF_INPUT, name]
            stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
            )
            stack.enter_context(_locked(Path(name)))
        yield Path(name)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)

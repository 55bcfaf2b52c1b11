"""Reporting which phase a node is in, and the failures that it outlives."""

from collections.abc import Iterator
from contextlib import contextmanager

from node.failures.machine import OutOfMemory, machine_fault
from node.observe.events import Alert, Emit, Entered, Phase, Trouble
from node.protocol.errors import Malformed, NeedsOperator, Unavailable

SETBACKS = (Unavailable, Malformed, OSError)
"""Failures of a peer, the chain, the Hub or the disk. A node reports them and goes on."""


@contextmanager
def phase(emit: Emit, round_number: int, name: Phase) -> Iterator[None]:
    emit(Entered(round_number, name))
    try:
        yield
    finally:
        emit(Entered(round_number, Phase.WAITING))


def trouble_of(task: str, error: BaseException) -> Trouble:
    """The event for a failure: an alert if it needs the operator, and otherwise a warning."""
    error = machine_fault(error) or error
    if isinstance(error, NeedsOperator):
        task = "device memory" if isinstance(error, OutOfMemory) else task
        return Alert(task, error.cause.rstrip(". "), error.remedy)
    return Trouble(task, str(error))


@contextmanager
def tolerating(emit: Emit, task: str) -> Iterator[None]:
    """Turn a setback into a warning about `task`, and go on after the block."""
    try:
        yield
    except SETBACKS as error:
        emit(trouble_of(task, error))

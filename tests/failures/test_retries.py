"""What passes by waiting is waited out, and what needs the operator is said so."""

import asyncio

import pytest

from node.daemon.status import describe
from node.failures.retries import at_start, patiently
from node.observe.board import Board
from node.observe.events import Alert, Trouble
from node.protocol.errors import LONGEST_WAIT, NeedsOperator, Unavailable

FULL = NeedsOperator("the storage is full.", "Free some.")


@pytest.fixture
def pauses(monkeypatch):
    taken = []

    async def sleep(seconds):
        taken.append(seconds)

    monkeypatch.setattr(asyncio, "sleep", sleep)
    return taken


def failing(*errors):
    left = list(errors)

    async def attempt():
        if left:
            raise left.pop(0)
        return "done"

    return attempt


@pytest.mark.parametrize("retry", [patiently, at_start])
async def test_a_pause_is_as_long_as_the_server_asks_within_a_bound(pauses, retry):
    asked = 0, 300, float("nan"), -5, 10**9
    attempt = failing(*(Unavailable("busy", seconds) for seconds in asked))
    assert await retry([].append, "reading", attempt) == "done"
    assert pauses == [0.5, 300, 2, 4, LONGEST_WAIT]


async def test_what_needs_the_operator_ends_a_start(pauses):
    events = []
    with pytest.raises(NeedsOperator, match=r"is full\. Free some\."):
        await at_start(events.append, "pushing", failing(Unavailable("busy"), FULL))
    assert events == [Trouble("pushing", "busy")]


async def test_later_it_is_an_alert_whose_remedy_the_status_shows(pauses):
    board = Board("miner", "hotkey", lambda: True, lambda: False)
    assert await patiently(board, "pushing", failing(FULL)) == "done"
    assert board.counts[Alert] == board.trouble_counts["pushing"] == 1
    shown = "\n".join(describe(board.status() | {"page": ""}))
    assert "the storage is full" in shown and "Free some." in shown

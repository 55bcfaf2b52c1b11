"""Has a run's devnet follow the spec's `blocked`, so that a blocked partner can read no more."""

from collections.abc import Iterable, Iterator

from node.devnet.access import Change
from node.protocol.errors import NeedsOperator
from node.runs.invite_client import change_access


def change_between(before: Iterable[str], after: tuple[str, ...]) -> Change:
    return Change(withdraw=after, restore=tuple(each for each in before if each not in after))


def notes(before: tuple[str, ...], after: tuple[str, ...]) -> Iterator[str]:
    if newly := [hotkey for hotkey in after if hotkey not in before]:
        yield f"The devnet stops answering {', '.join(newly)} at once."
    if freed := change_between(before, after).restore:
        yield f"The devnet answers {', '.join(freed)} again."


async def enforce(devnet: str, token: str | None, change: Change) -> str | None:
    """Returns what is left to do, if the run's owner is not the devnet's host."""
    try:
        if change != Change():
            await change_access(devnet, token, change)
    except NeedsOperator as error:
        return f"The blocked hotkeys keep the access that they had: {error}"
    return None

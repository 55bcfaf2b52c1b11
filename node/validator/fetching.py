"""Fetching particular updates from other validators."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from node.concurrency import for_each
from node.peers.fetcher import Fetcher
from node.proof.inputs import Updates
from node.protocol.errors import Unavailable
from node.protocol.messages import Manifest
from node.store.database import Database
from node.validator.held_updates import HeldUpdates

PIECES_AT_ONCE = 24
"""Enough to fill a fast link to a distant validator, and within its limit on streams."""


async def fetch_update(
    updates: HeldUpdates,
    fetcher: Fetcher,
    hotkey: str,
    holders: Sequence[str],
    backwards: bool = False,
) -> None:
    """Add as much of an update to the held updates as these holders give."""
    with suppress(Unavailable):
        if hotkey not in updates.manifests:
            await updates.add_manifest(
                await fetcher.document(Manifest, updates.committed[hotkey], holders)
            )
        if hotkey in updates.manifests:
            lacking = updates.lacking(hotkey, backwards)
            await fetcher.each_piece(
                lacking, holders, updates.add_piece, updates.largest_piece, PIECES_AT_ONCE
            )
    updates.complete(hotkey)


async def gather(
    updates: HeldUpdates,
    fetcher: Fetcher,
    holders: Mapping[str, Sequence[str]],
    database: Database,
) -> Updates:
    """These hotkeys' updates. Any that is not here is fetched from the validators named for it."""
    lacking = [hotkey for hotkey in holders if hotkey not in updates.held]
    await for_each(lacking, lambda key: fetch_update(updates, fetcher, key, holders[key]))
    if unheld := sorted(holders.keys() - updates.held):
        raise Unavailable(f"no validator gave the update of {unheld[0]} in round {updates.round}")
    manifests = {updates.committed[hotkey]: updates.manifests[hotkey] for hotkey in holders}
    return Updates(manifests, database.piece)

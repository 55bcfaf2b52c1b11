"""Naming the run that follows an owner's run."""

from collections.abc import Callable
from pathlib import Path

from node.config.schema import NodeConfig, RunConfig
from node.protocol.errors import ConfigError
from node.protocol.successor import Successor
from node.protocol.wire import seal
from node.publishing import notices, shared_data
from node.runs import data_sharing
from node.runs.opened_run import OpenedRun


async def name_successor(
    config: NodeConfig,
    following: RunConfig,
    with_data: bool,
    scratch: Path,
    say: Callable[[str], None],
) -> None:
    """A devnet that serves this run's data is given the next run's, before any node looks."""
    if following.id == config.run.id:
        raise ConfigError("a run cannot succeed itself: --config names the earlier one")
    old = await OpenedRun.open(config, scratch)
    key = old.owners_key()
    new = await OpenedRun.open(config.model_copy(update={"run": following}), scratch)
    if (netuid := new.run.spec.netuid) != old.run.spec.netuid:
        raise ConfigError(f"the next run is on subnet {netuid}, where the nodes have no UID")
    run = await old.with_posted_amendments()
    if new.run.is_private and not await old.hub.is_private(repo := run.spec.genesis.repo):
        raise ConfigError(
            f"the next run is private, and a notice in the public repo {repo} would let anyone "
            "into it: invite its nodes with `muster invite`, or make that repo private"
        )
    if with_data and await shared_data.is_shared(old.hub, config, old.run):
        await data_sharing.share(new, [new.run.spec], say)
    named = Successor(
        run=old.run.id, round=0, signer=key.hotkey, repo=following.repo, id=following.id
    )
    await notices.post(old.hub, run, notices.SUCCESSOR, seal(named, key).raw, scratch)

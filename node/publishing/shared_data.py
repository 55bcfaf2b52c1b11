"""The tokens of a run's local data, which a devnet hands to the partners that it has invited.

None of it is trusted: whoever opens it checks the tokens against the run's digests.
"""

import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from node.config.schema import NodeConfig
from node.data.opening import own_place
from node.ports import Hub
from node.protocol.errors import Malformed, Refused
from node.protocol.run import Run
from node.protocol.spec import RunSpec
from node.store.folder import Folder

PRIVATE = ".private"


def repo_of(run: Run) -> str:
    return f"{run.spec.genesis.repo.partition('/')[0]}/data-{run.id[:12]}{PRIVATE}"


async def listing(hub: Hub, config: NodeConfig, run: Run) -> list[str]:
    """The shared files, each under the `own_place` of its source."""
    try:
        return await hub.files(repo_of(run)) if config.on_devnet and config.hub.token else []
    except Refused:
        return []


async def is_shared(hub: Hub, config: NodeConfig, run: Run) -> bool:
    return bool(await listing(hub, config, run))


async def push(hub: Hub, run: Run, files: Mapping[str, Path]) -> None:
    if files:
        await hub.push(repo_of(run), files, "Share the run's data")


async def withdraw(hub: Hub, config: NodeConfig, run: Run) -> None:
    """Stop serving a run's data. Earlier releases served the owner's files whole."""
    await hub.forget(repo_of(run), [], await listing(hub, config, run))


async def fetch(hub: Hub, config: NodeConfig, run: Run, specs: Iterable[RunSpec]) -> bool:
    """Bring these specs' local sources into the node's folder. True if all of them are there."""
    folder = Folder(config.folder)
    places = {own_place(source) for spec in specs for source in spec.data.mix if not source.repo}
    missing = sorted(place for place in places if not (folder.shared_data / place).exists())
    files = await listing(hub, config, run) if missing else []
    if any({"", ".", ".."} & set(name.split("/")) for name in files):
        raise Malformed(f"{repo_of(run)} names a file outside its folder")
    for place in missing:
        if names := [name for name in files if name.startswith(f"{place}/")]:
            with folder.scratch() as scratch:
                room = shutil.disk_usage(scratch).free
                await hub.download(repo_of(run), "main", names, scratch, room)
                folder.shared_data.mkdir(exist_ok=True)
                (scratch / place).replace(folder.shared_data / place)
    return all((folder.shared_data / place).exists() for place in places)

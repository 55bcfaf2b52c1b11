"""The two programs that scripts/bench-delivery starts in place of `python -m node`.

One is a devnet with room for a validator beside 256 miners. The other is a validator without a
model, which notes in the file `stalls` each new record for how late its event loop has run.
"""

import asyncio
import os
import sys
import time
from pathlib import Path

from node.cli.common import run_async
from node.cli.main import run
from node.concurrency import race
from node.config.sources import load_config
from node.daemon import process
from node.daemon.assembly import Conduct
from node.devnet.settings import MAX_UIDS
from node.store.spool import Shelf, Spool

TICK = 0.005


async def watch_loop(folder: Path) -> None:
    """From when the file `stalls` appears: the longest wait, and the longest the loop computed."""
    while not (folder / "stalls").exists():
        await asyncio.sleep(0.1)
    worst = 0.0, 0.0
    while True:
        wall, own = time.monotonic(), time.thread_time()
        await asyncio.sleep(TICK)
        found = (
            max(worst[0], time.monotonic() - wall - TICK),
            max(worst[1], time.thread_time() - own),
        )
        if found != worst:
            with (folder / "stalls").open("a") as file:
                print(*(worst := found), file=file)


def slow_the_disk(bytes_per_second: float) -> None:
    append = Spool.append

    def slowly(self: Spool, shelf: Shelf, data: bytes) -> int:
        time.sleep(len(data) / bytes_per_second)
        return append(self, shelf, data)

    Spool.append = slowly  # type: ignore[method-assign]


if __name__ == "__main__":
    if "devnet" in sys.argv:
        sys.exit(run([*sys.argv[sys.argv.index("devnet") :], "--max-uids", str(MAX_UIDS + 1)]))
    from support.synthetic import equip

    if rate := float(os.environ["DISK_MB_PER_SECOND"]):
        slow_the_disk(1e6 * rate)
    config = load_config(Path(sys.argv[-1]))
    run_async(race(watch_loop(config.folder), process.serve(config, True, Conduct(), equip)), False)

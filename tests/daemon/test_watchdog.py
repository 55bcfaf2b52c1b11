import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, threading
from node.daemon.watchdog import Watchdog
from node.observe.events import Void
from node.protocol.voids import Cause

async def main():
    dog, rounds = Watchdog(lambda event: print(event.text(), flush=True)), iter(range(1, 99))

    async def next_round():
        if (number := next(rounds)) <= 25:
            dog(Void(number, Cause.SPLIT, "", ""))

    async def hung_device():
        stuck = asyncio.to_thread(threading.Event().wait)
        await asyncio.gather(stuck, dog.watch_rounds(next_round))

    async def blocked_loop():
        watching = asyncio.ensure_future(dog.watch_loop(0.1))
        await asyncio.sleep(0)
        threading.Event().wait()

    await %s()

asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("stall", "cause", "lines"),
    [("hung_device", "no progress", 26), ("blocked_loop", "was blocked", 1)],
)
def test_a_stalled_process_really_exits(stall, cause, lines):
    done = subprocess.run([sys.executable, "-c", PROGRAM % stall], capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("\n")) == (1, lines) and cause in done.stdout

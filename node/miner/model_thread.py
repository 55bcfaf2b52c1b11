"""The one thread that works on a miner's local model.

torch keeps workers and scratch memory for each thread. And work that was cancelled goes on in its
thread, so whatever comes next has to queue behind it.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")
_THREAD = ThreadPoolExecutor(1, "steps")


async def on_model_thread(work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    return await asyncio.get_running_loop().run_in_executor(_THREAD, work, *arguments)

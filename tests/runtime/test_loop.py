"""The daemons' event loop, with 256 real sockets or jobs that are all ready at once."""

import asyncio
import signal
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from node.cli.common import run_async
from node.paced_loop import JOBS_AT_ONCE, SOCKETS_AT_ONCE

CROWD = 256


@pytest.fixture
def crowd():
    with ExitStack() as stack:
        pairs = [[stack.enter_context(end) for end in socket.socketpair()] for _ in range(CROWD)]
        for _, far in pairs:
            far.send(b"never read, so always ready")
        yield [near for near, _ in pairs]


def listen_to(crowd):
    """Returns a list that grows by a socket each time that the loop serves one."""
    served = []
    for caller in crowd:
        asyncio.get_running_loop().add_reader(caller, served.append, caller)
    return served


async def passes(count):
    for _ in range(count):
        await asyncio.sleep(0)


def test_a_timer_does_not_wait_for_the_whole_crowd(crowd):
    async def served_before_the_timer():
        served, loop = listen_to(crowd), asyncio.get_running_loop()
        fired = loop.create_future()
        loop.call_later(0, lambda: fired.set_result(len(served)))
        return await fired

    assert run_async(served_before_the_timer()) == SOCKETS_AT_ONCE < CROWD / 10


def test_every_socket_is_served_as_often_as_the_others(crowd):
    async def three_times_around():
        served = listen_to(crowd)
        await passes(4 * CROWD // SOCKETS_AT_ONCE)
        return served[: 3 * CROWD]

    assert Counter(run_async(three_times_around())) == dict.fromkeys(crowd, 3)


def test_a_socket_that_takes_the_number_of_a_queued_one_is_served(crowd):
    async def replace_a_queued_socket():
        served, loop = listen_to(crowd), asyncio.get_running_loop()
        await passes(2)
        queued = next(caller for caller in crowd[::-1] if caller not in served)
        loop.remove_reader(queued)
        loop.add_reader(queued.fileno(), served.append, "the newcomer")
        await passes(3 * CROWD // SOCKETS_AT_ONCE)
        return queued, served

    queued, served = run_async(replace_a_queued_socket())
    assert set(served) == {*crowd, "the newcomer"} - {queued}


def test_a_signal_is_not_lost_while_threads_keep_waking_a_crowded_loop(crowd):
    async def wake_often_and_then_signal():
        loop, heard = asyncio.get_running_loop(), []
        loop.add_signal_handler(signal.SIGTERM, heard.append, signal.SIGTERM)
        listen_to(crowd)
        for _ in range(20):
            for _ in range(50):
                loop.call_soon_threadsafe(int)
            await passes(1)
        signal.raise_signal(signal.SIGTERM)
        await passes(2 * CROWD // SOCKETS_AT_ONCE)
        return heard

    assert run_async(wake_often_and_then_signal(), False) == [signal.SIGTERM]


def test_the_jobs_of_a_crowd_end_a_few_at_a_time_and_in_order():
    async def flood_the_pool():
        done, pool = [], ThreadPoolExecutor(1)
        asyncio.get_running_loop().set_default_executor(pool)
        jobs = asyncio.gather(*(asyncio.to_thread(done.append, job) for job in range(CROWD)))
        await passes(2)
        pool.submit(int).result()  # The loop stands still until the pool has run out of work.
        ended_meanwhile = len(done)
        await jobs
        return ended_meanwhile, done

    assert run_async(flood_the_pool()) == (JOBS_AT_ONCE, list(range(CROWD)))


def test_jobs_that_fail_or_are_cancelled_give_up_their_turn():
    async def go_on_after_mishaps():
        gate, started = threading.Event(), []

        def fail(job):
            started.append(job)
            gate.wait()
            raise OSError("a full disk")

        jobs = [asyncio.create_task(asyncio.to_thread(fail, job)) for job in range(CROWD)]
        await passes(2)
        for job in jobs[::2]:
            job.cancel()
        await passes(2)
        gate.set()
        outcomes = await asyncio.gather(*jobs, return_exceptions=True)
        assert [type(found) for found in outcomes] == [asyncio.CancelledError, OSError] * 128
        assert all(job % 2 for job in started if job >= JOBS_AT_ONCE)
        return await asyncio.to_thread(str, "still at work")

    assert run_async(go_on_after_mishaps()) == "still at work"


def test_a_job_with_a_thread_of_its_own_does_not_wait_for_the_shared_pool():
    async def overtake():
        gate, loop = threading.Event(), asyncio.get_running_loop()
        blocked = asyncio.gather(*(asyncio.to_thread(gate.wait, 30) for _ in range(JOBS_AT_ONCE)))
        await passes(2)
        await loop.run_in_executor(ThreadPoolExecutor(1), gate.set)
        return await blocked

    assert run_async(overtake()) == [True] * JOBS_AT_ONCE

import ctypes
import subprocess
import sys

import pytest

PROGRAM = """
from concurrent.futures import ThreadPoolExecutor
import psutil
from node.daemon import startup

def judge():
    '''200 MB of temporaries, between a few blocks that live on.'''
    return [(b"x" * 4_000_000, b"y" * 10_000) for _ in range(50)]

def resident():
    return psutil.Process().memory_info().rss // 10**6

startup.keep_freed_memory()
before, pools = resident(), [ThreadPoolExecutor(1) for _ in range(3)]
kept = [[small for _, small in pool.submit(judge).result()] for pool in pools]
grown = resident() - before
startup.return_freed_memory()
print(grown, resident() - before)
"""


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "malloc_trim"), reason="needs glibc")
def test_what_each_thread_has_freed_goes_back_to_the_system():
    output = subprocess.check_output([sys.executable, "-c", PROGRAM])
    grown, left = map(int, output.split())
    assert grown > 400 and left < 100

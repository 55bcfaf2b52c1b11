"""A small Parquet file that unpacks to gigabytes is refused before it takes the memory."""

import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from node.data.reading import characters_in, read
from node.data.tally import Tally
from node.protocol.spec import Origin

READ = """
import resource, sys
from pathlib import Path
from node.data.reading import characters_in
from node.protocol.errors import ConfigError
resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
try:
    characters_in(Path(sys.argv[1]))
except ConfigError as error:
    print(error, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def repeated(megabytes, count):
    value = pa.array(["word " * (megabytes * 200_000)])
    return pa.DictionaryArray.from_arrays(pa.array([0] * count, pa.int32()), value)


def one_chat_of(count):
    messages = pa.StructArray.from_arrays([repeated(1, count)], ["content"])
    return pa.ListArray.from_arrays([0, count], messages)


BOMBS = {
    "one value over the limit in every row": lambda: {"text": repeated(40, 4096)},
    "one value under the limit in every row": lambda: {"text": repeated(20, 4096)},
    "one value many times in a row's list": lambda: {"messages": one_chat_of(50_000)},
    "an endless list": lambda: {"messages": one_chat_of(20_000_000)},
}


@pytest.mark.parametrize("name", BOMBS)
def test_it_is_refused_within_a_gigabyte(tmp_path, name):
    file = tmp_path / "a.parquet"
    pq.write_table(pa.table(BOMBS[name]()), file, compression="zstd", store_schema=False)
    assert file.stat().st_size < 500_000
    output = subprocess.check_output([sys.executable, "-c", READ, file], text=True)
    assert "over the limit" in output and int(output.split()[-1]) < 1_000_000


@pytest.mark.parametrize("encoding", ["PLAIN", "DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
def test_every_encoding_of_text_is_read(tmp_path, encoding):
    rows = pa.table({"text": [f"{number:05}" for number in range(1000)]})
    pq.write_table(rows, file := tmp_path / "a.pq", use_dictionary=False, column_encoding=encoding)
    assert characters_in(file) == 5000


def test_a_row_group_ten_times_as_large_takes_no_more_memory(tmp_path):
    def peak(count):
        texts = pa.array(f"{number:07} " * 60 for number in range(count))
        pq.write_table(pa.table({"text": texts}), file := tmp_path / "a.parquet")
        del texts
        before, rows = pa.total_allocated_bytes(), read(file, Origin(), Tally())
        return max(pa.total_allocated_bytes() for _ in rows) - before

    assert peak(400_000) < 1.5 * peak(40_000)

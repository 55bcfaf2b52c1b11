"""A GPU that torch cannot use is never passed over in silence.

No GPU is needed: its files are made up, and torch's errors are those of its CUDA build.
"""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from node.protocol.errors import NeedsOperator
from node.training import gpus
from node.training.devices import any_device, has_bf16, pick_device

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040). Please update"
V100 = "CUDA error: no kernel image is available for execution on the device\nSearch for it"
NO_DRIVER = "Found no NVIDIA driver on your system. Please check that you have an NVIDIA GPU"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """`machine(files, counted, error)`: what is in /dev or /sys, and what torch makes of it."""
    monkeypatch.setattr(gpus, "DEVICE_FILES", tmp_path)
    monkeypatch.setattr(gpus, "PCI_DEVICES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def make(files, counted, error, build="13.0"):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)

        def first_kernel(*size, device):
            raise error

        monkeypatch.setattr(torch.version, "cuda", build)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(counted))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: counted)
        monkeypatch.setattr(torch, "ones", first_kernel)

    return make


DRIVEN = {"nvidia0": ""}
ON_THE_BUS = {"0000:01:00.0/vendor": "0x10de\n", "0000:01:00.0/class": "0x030200\n"}


@pytest.mark.parametrize("name", ["auto", "cuda"])
@pytest.mark.parametrize(
    ("files", "counted", "error", "remedy"),
    [
        (DRIVEN, 0, RuntimeError(OLD_DRIVER), "driver 580"),
        (DRIVEN, 1, RuntimeError(V100), "CUDA 12.6"),
        (DRIVEN, 0, AssertionError("Torch not compiled with CUDA enabled"), "CUDA build"),
        (DRIVEN, 0, RuntimeError("CUDA unknown error"), "nvidia-uvm"),
        (ON_THE_BUS, 0, RuntimeError(NO_DRIVER), "driver 580"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_an_error(machine, name, files, counted, error, remedy):
    machine(files, counted, error)
    with pytest.raises(NeedsOperator) as caught:
        pick_device(name)
    assert str(error)[:30] in caught.value.cause and "\n" not in str(caught.value)
    assert remedy in caught.value.remedy and 'training.device = "cpu"' in caught.value.remedy
    assert pick_device("cpu").type == "cpu"


def test_a_short_job_takes_the_cpu_and_says_why(machine, caplog):
    machine(DRIVEN, 0, RuntimeError(OLD_DRIVER))
    assert any_device().type == "cpu" and "too old" in caplog.text


def test_the_cpu_is_taken_where_no_gpu_is_on_offer(machine, monkeypatch):
    network_card = {"0000:02:00.0/vendor": "0x10de\n", "0000:02:00.0/class": "0x020000\n"}
    machine(network_card | {"nvidiactl": ""}, 0, RuntimeError(NO_DRIVER))
    assert pick_device("auto").type == "cpu"
    machine(ON_THE_BUS, 0, RuntimeError(NO_DRIVER), build=None)
    assert pick_device("auto").type == "cpu"
    machine(DRIVEN, 0, RuntimeError(OLD_DRIVER))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert pick_device("auto").type == "cpu"


def test_compiling_without_a_compiler_is_refused_with_a_remedy(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    program = "from node.training.devices import *; require_compiler(pick_device('cpu'))"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    last = done.stderr.splitlines()[-1]
    assert "NeedsOperator" in last and "C++ compiler" in last and "Install g++" in last


def test_bf16_is_asked_of_the_chosen_gpu_and_not_of_the_first(monkeypatch):
    majors, current = [7, 9], [0]

    def select(index):
        previous, current[0] = current[0], index
        return previous

    def properties(device=None):
        return SimpleNamespace(major=majors[current[0] if device is None else device])

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[0])
    monkeypatch.setattr(torch.cuda, "_exchange_device", select)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", select)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    assert [has_bf16(torch.device("cuda", index)) for index in (0, 1)] == [False, True]
    assert current == [0]

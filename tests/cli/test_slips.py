"""Operators' slips and absurd values each get one quick line, in plain words."""

import errno
import json
import logging
import os
import resource
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import pytest

from node.config.files import load_recipe
from node.config.limits import check_start
from node.config.schema import NodeConfig
from node.daemon.monitor import monitoring
from node.failures.reporting import trouble_of
from node.observe.events import Alert, Trouble
from node.protocol.errors import ConfigError
from node.store.folder import Folder
from tests.support import ZEROS, in_process, key

ROOT = Path(__file__).parents[2]
RUN_SPEC = (ROOT / "configs/run.toml").read_text()
CONFIG = f'network = "http://127.0.0.1:1"\nrun = {{repo = "a/b", id = "{ZEROS}"}}\n'
MEMORY_CAP = 1 << 30


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    """The one line with which a command refuses a file."""
    monkeypatch.chdir(tmp_path)

    def refusal(text, *command):
        Path("file").write_text(text)
        status, _, error = in_process(capsys, *(command or ("config", "check")), "file")
        assert (status, error.count("\n")) == (78, 1), error
        return error

    return refusal


def apart(folder, *arguments, first="", limit=(resource.RLIMIT_DATA, MEMORY_CAP)):
    """A command in a process of its own, under a limit and with a minute of processor time."""

    def bound():
        resource.setrlimit(limit[0], (limit[1], limit[1]))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

    program = [sys.executable, "-c", f"{first}\nfrom node.cli.main import main\nmain()"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.run(
        [*program, *arguments],
        cwd=folder,
        env=environment,
        preexec_fn=bound,
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('wallet.name = ""', "wallet.name: must be a name that is not empty"),
        ('wallet.hotkey = " "', "wallet.hotkey: must be the hotkey's name"),
        ('wallet = "mine"', "wallet: must be a table"),
        ('p2p.announce = "[::1]"', "without brackets"),
        ('p2p.announce = "203.0.113.7:31400"', "the IP address alone"),
        ('p2p.host = "localhost"', "and not a name"),
        ("p2p.host = 0", "must be an IP address"),
        ('hub.repo = "https://huggingface.co/a/b"', "hub.repo: must be NAMESPACE/NAME"),
        ('hub.endpoint = "huggingface.co"', "is not an http:// or https:// address"),
        ('chain.fallbacks = "test"', "must be a list"),
        ('chain.fallbacks = ["ws://node:99999"]', "from 1 to 65535"),
        ('chain.fallbacks = ["ws://"]', "needs a host"),
        ('training.device = "gpu"', "must be auto, cpu, cuda or cuda:N"),
        ('mqtt.host = "mqtt://broker"', "without mqtt://"),
        ('mqtt.prefix = "a/#"', "words joined by slashes"),
        ("chain.timeout = 1e300", "chain.timeout: "),
    ],
)
def test_a_wrong_value_is_told_in_plain_words(refusal, line, words):
    error = refusal(CONFIG + line)
    assert words in error and not any(sign in error for sign in ("pattern", "^", "IPv4"))


def test_a_public_key_file_is_refused_at_start(tmp_path):
    public = {"publicKey": f"0x{bytes(key(0).pair.public_key).hex()}", "ss58Address": key(0).hotkey}
    (tmp_path / "defaultpub.txt").write_text(json.dumps(public))
    (tmp_path / "node.toml").write_text(f'{CONFIG}wallet.hotkey_file = "defaultpub.txt"')
    done = apart(tmp_path, "miner", "--config", "node.toml", first=NO_HOME)
    assert done.returncode == 78 and "holds no secret key" in done.stderr
    assert done.stderr.count("\n") == 1


NO_HOME = """
import os, pwd
os.environ.pop("HOME", None)
def unknown(uid): raise KeyError(uid)
pwd.getpwuid = unknown
"""
"""As for a container's user that has no entry in /etc/passwd."""


def test_a_disk_that_takes_nothing_is_named_with_a_remedy(tmp_path):
    key(0).save(tmp_path, "w", "default")
    (tmp_path / "node.toml").write_text(f'{CONFIG}wallet = {{path = ".", name = "w"}}')
    first = "import sys; sys.dont_write_bytecode = True"
    limit = resource.RLIMIT_FSIZE, 0
    done = apart(tmp_path, "miner", "--config", "node.toml", first=first, limit=limit)
    assert (done.returncode, done.stderr.count("\n")) == (78, 1), done.stderr
    assert str(tmp_path / "pid") in done.stderr and "Raise the limit" in done.stderr


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENOSPC, "No space left on device", "/state/work"),
        OSError("/state/store.sqlite: database or disk is full"),
        OSError("cannot write /state/x: I/O error: No space left on device (os error 28)"),
    ],
)
def test_a_full_disk_is_an_alert_later(error):
    event = trouble_of("saving", error)
    assert isinstance(event, Alert) and "/state/" in event.error and "Free" in event.remedy


async def test_the_log_stays_json_whatever_libraries_print(tmp_path, capsys):
    (library := logging.getLogger("a library")).addHandler(handler := logging.StreamHandler())
    Folder(tmp_path).log.symlink_to("/dev/full")
    values = {"network": "local", "folder": tmp_path, "run": {"repo": "a/b", "id": ZEROS}}
    async with monitoring(NodeConfig(**values, http={"port": 0}), "miner", "hotkey") as emit:
        emit(Trouble("saving", "first"))
        sys.stderr.write(warnings.formatwarning("second\nline", UserWarning, __file__, 1))
        (thread := threading.Thread(target=library.error, args=["third"])).start()
        thread.join()
    library.removeHandler(handler)
    lines = [json.loads(line) for line in capsys.readouterr().err.splitlines()]
    assert [line["event"] for line in lines] == ["trouble", "printed", "printed"]
    assert "second line" in lines[1]["message"] and lines[2]["message"] == "third"


GENESIS = "genesis", "--repo", "a/b", "--network", "http://127.0.0.1:1"


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("layers = 2", "layers = 10_000_000", "num_hidden_layers is over the limit of 1,000"),
        (
            "# [training]\n# learning_rate = 6e-3",
            "[training]\nlearning_rate = 1e308",
            "training.learning_rate is over the limit of 10",
        ),
        ("[data]", "[schedule]\nstart_block = 100_000_000_000_000\n[data]", "start_block"),
        ("[data]", "[scoring]\nharm_margin = 1e308\n[data]", "harm_margin is over"),
        ("[data]", "[data]\nsequence_length = 1_000_000_000", "sequence_length is over"),
        ("size = 96", "size = inf", "hidden_size is over"),
        ("rounds = 30", "rounds = " + "9" * 5000, "not valid TOML"),
        ('"llama"', "[" * 5000 + "]" * 5000, "nested over 16 deep"),
        ('"llama"', "{a = " * 100 + "1" + "}" * 100, "nested over 16 deep"),
        ("model_type", "a." * 100_000 + "a", "nested over 16 deep"),
        ("[data]", "#" * 300_000, "the limit for a run spec is 262,144 bytes"),
    ],
    ids=range(11),
)
def test_an_absurd_run_spec_is_refused_before_any_connection(refusal, old, new, words):
    assert old in RUN_SPEC and words in refusal(RUN_SPEC.replace(old, new), *GENESIS)


def test_a_start_more_than_a_year_away_is_refused(tmp_path):
    (file := tmp_path / "run.toml").write_text(f"{RUN_SPEC}[schedule]\nstart_block = 70_000_000")
    check_start(load_recipe(file), 69_000_000)
    with pytest.raises(ConfigError, match="over a year"):
        check_start(load_recipe(file), 7_000_000)


def test_a_model_that_cannot_fit_is_refused_before_it_is_built(tmp_path):
    from node.training import fresh

    (file := tmp_path / "run.toml").write_text(RUN_SPEC.replace("size = 96", "size = 96_000_000"))
    spec = load_recipe(file).model
    with pytest.raises(ConfigError, match=r"parameters, which take [\d,]+ GB"):
        fresh.starting_model(spec, fresh.load_tokenizer(spec), 0)


@pytest.mark.parametrize("command", [["inspect"], ["config", "check"], ["eval", "--out"]])
def test_an_endless_file_is_refused_within_the_cap(tmp_path, command):
    done = apart(tmp_path, *command, "/dev/zero")
    assert done.returncode == 78 and "too large: the limit" in done.stderr


def test_json_just_under_the_limit_fits_the_cap(tmp_path):
    (tmp_path / "a.json").write_text(f"[{'{},' * 1_390_000}1]")
    assert "is none of" in apart(tmp_path, "inspect", "a.json").stderr


def test_plan_takes_20000_rows_within_the_cap_and_counts_those_it_drops(tmp_path):
    def speed(length):
        return 30_000 / (1 + length / 30_000)

    head = "number_gpus,tokens_per_sample,batch_size,dataset_tokens_per_second\n"
    rows = [f"1,{length},{1 + length % 64},{speed(length):.1f}\n" for length in range(100, 20_100)]
    (tmp_path / "t.csv").write_text("".join([head, *rows, "1,n/a,4,9\n" * 2, "1,9,4,n/a\n"]))
    (tmp_path / "q.csv").write_text("".join([head, *rows[::10]]))
    done = apart(tmp_path, "plan", "--table", "t.csv", "--predict", "q.csv", "--json")
    assert "2 of 20,003 rows are not used" in done.stderr and "line 20004" in done.stderr
    found = [each["dataset_tokens_per_second"] for each in json.loads(done.stdout)]
    assert found == pytest.approx(list(map(speed, range(100, 20_100, 10))), rel=0.02)

"""Builders that several test files share."""

import asyncio
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import sysconfig
from contextlib import closing
from functools import cache
from http.client import HTTPConnection
from pathlib import Path

import pytest

from node.chain.keys import Key
from node.cli.main import run
from node.observe.events import Applied, Judged, Trouble
from node.protocol.deciding import Decision, Facts
from node.protocol.figures import Probe, Trial, WorkTest
from node.protocol.head import Head
from node.protocol.messages import Stretch
from node.protocol.record import Finding, Outcome, Panel
from node.protocol.run import Run
from node.protocol.spec import Genesis, RunSpec
from node.protocol.units import MICRO, NORM_UNIT
from node.protocol.wire import seal
from node.rehearsal import reference

ZEROS = "0" * 64
STDLIB = Path(sysconfig.get_path("stdlib"))
ERROR = 0.18
ROUND_TOKENS = 15 * 4 * 128


@cache
def key(name):
    return Key.from_phrase(str(name))


def make_run(validators=("v",), **changes):
    recipe = reference.recipe(Path(), [key(name).hotkey for name in validators], 100, 0, **changes)
    digests = dict.fromkeys(("state", "buffers_digest", "config", "data"), ZEROS)
    genesis = Genesis(
        repo="a/b",
        loss=5 * MICRO,
        parameters=2500,
        buffers=(),
        files={},
        byte_tokens=True,
        **digests,
    )
    return Run.seal(RunSpec(**recipe.model_dump(), genesis=genesis))


def probed(uid, effect=3.0, *, steps=15, batch=4, gain=0.01, curvature=0.02, norm=1.0):
    """An update, with the probe that it will get. With effect=None, the work is not tested."""
    work = effect is not None and WorkTest(
        deviations=round(min(effect / ERROR, 9) * MICRO),
        effect=round(effect * MICRO),
        effect_error=round(ERROR * MICRO),
    )
    probe = Probe(
        work=work or None,
        gain=round(gain * MICRO),
        gain_error=1000,
        curvature=round(curvature * MICRO),
        curvature_error=1000,
    )
    claim = (Stretch(block=1, steps=steps, sequences=steps * batch),)
    fields = {"claim": claim, "norm": round(norm * NORM_UNIT), "probe": probe}
    return arrival(uid, manifest=ZEROS).model_copy(update=fields)


def arrival(uid, hotkey=None, registered=0, **fields):
    return Finding(uid=uid, hotkey=hotkey or key(uid).hotkey, registered=registered, **fields)


_PROBES = {}
"""By a record's digest, the probes that its updates will get."""


def decide(head, findings, convicts=(), outcome=Outcome.APPLIED, **fields):
    """The next head, by the real rules. The probes that `probed` gave enter the record after it."""
    earlier, number = _PROBES.get(head.digest, {}), head.round + 1
    arrivals = [each.model_copy(update={"probe": earlier.get(each.uid)}) for each in findings]
    panel = Panel(validators=(key("v").hotkey,), reporters=(key("v").hotkey,))
    decision = Decision(head, Facts(number, ZEROS, panel, arrivals), None)
    vars(decision)["verdicts"] = decision.rules.verdicts(head, arrivals, set(convicts))
    trial = Trial(MICRO, MICRO if outcome is Outcome.ROLLED_BACK else 0)
    record = decision.record((), trial if decision.accepted else None, ZEROS)
    after = Head(head.run, seal(record.model_copy(update=fields), key("v")))
    _PROBES[after.digest] = {each.uid: each.probe for each in findings}
    return after


def settled(head):
    """The head after a round without updates, which reviews and pays this one's."""
    findings = (entry.finding for entry in head.record.body.entries)
    return decide(head, [arrival(f.uid, f.hotkey, f.registered) for f in findings])


def verdict(head, uid):
    return next(e.verdict for e in head.record.body.entries if e.finding.uid == uid)


def usual_settings(**changes):
    """What a node reads from a new devnet's subnet, with these changes to its settings."""
    from node.chain import storage
    from node.devnet.chain_state import ChainState

    with closing(ChainState(":memory:", 1, "", None, **changes)) as ledger:
        stored = storage.by_name(items := storage.settings_items(1), ledger.storage(items))
        return storage.settings_from(stored, -ledger.settings.finality_lag)


def reasons(actor):
    return {event.round: event.reason.value for event in actor.seen(Judged) if not event.closing}


def succeeded(actor):
    return [event.round for event in actor.seen(Judged) if event.status == "SUCCESS"]


def applied(actor):
    return [event.round for event in actor.seen(Applied) if not event.closing]


def troubles(actor):
    return "\n".join(event.text() for event in actor.seen(Trouble))


def when(world, actor, kind, **fields):
    """A future for a simulated node's next event of this kind."""
    found = asyncio.get_running_loop().create_future()

    def watch(source, event):
        wanted = (
            source is actor and isinstance(event, kind) and fields.items() <= vars(event).items()
        )
        if wanted and not found.done():
            found.set_result(event)

    world.watchers.append(watch)
    return found


def play_through(world):
    async def script():
        world.start()
        await world.finished(world.run.spec.rounds + 2)

    world.play(script())


def play_until(world, number):
    async def script():
        world.start()
        await world.chain.reached(world.round(number).tally + 10)

    world.play(script())


def muster(*arguments, **environment):
    command = [sys.executable, "-m", "node", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def require_procps():
    if not (shutil.which("ps") and shutil.which("pgrep")):
        pytest.skip("needs ps and pgrep, from procps")


def processes_mentioning(text):
    """The live processes, p2pd included, whose command line holds this text."""
    require_procps()
    listing = subprocess.run(
        ["ps", "-eww", "-o", "pid,args"], capture_output=True, text=True
    ).stdout
    return [line for line in listing.splitlines() if str(text) in line]


def require_program(name, package):
    if not (found := shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")):
        pytest.skip(f"needs {name}, from Debian's {package}")
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def get(address):
    """The status and the text of an HTTP reply."""
    host, _, route = address.removeprefix("http://").partition("/")
    with closing(HTTPConnection(host, timeout=60)) as connection:
        connection.request("GET", f"/{route}")
        response = connection.getresponse()
        return response.status, response.read().decode()


def in_process(capsys, *arguments):
    """A command's exit code, output and errors, without the seconds that a new process takes."""
    capsys.readouterr()
    return run(list(map(str, arguments))), *capsys.readouterr()


def fineweb(folder, groups=8):
    """Path in the repo -> file, with FineWeb-Edu's folders and columns and 1,000 rows a group."""
    import pyarrow.parquet

    draws, files = random.Random(0), {"README.md": folder / "README.md"}
    files["README.md"].write_text("# Made-up text\n")
    words = (STDLIB / "argparse.py").read_text().split()
    for name in (
        "sample/10BT/000_00000",
        "sample/10BT/001_00000",
        "data/CC-MAIN-2013-20/train-00000",
    ):
        rows = range(1000 * groups)
        texts = [f"{draws.getrandbits(32):x} {' '.join(draws.choices(words, k=4))}" for _ in rows]
        columns = {"text": texts, "id": [f"<urn:uuid:{draws.getrandbits(128):x}>" for _ in rows]}
        constant = dict.fromkeys(("dump", "url", "file_path", "language"), "en")
        constant |= {"language_score": 0.9, "token_count": 9, "score": 3.1, "int_score": 3}
        columns |= {key: [value] * len(rows) for key, value in constant.items()}
        files[f"{name}.parquet"] = file = folder / f"{len(files)}.parquet"
        pyarrow.parquet.write_table(pyarrow.table(columns), file, 1000)
    return files


def push_data_set(hub, repo, files):
    from huggingface_hub import CommitOperationAdd

    hub.api.create_repo(repo, repo_type="dataset", exist_ok=True)
    operations = [CommitOperationAdd(name, path) for name, path in files.items()]
    return hub.api.create_commit(repo, operations, commit_message="Data", repo_type="dataset").oid


def torchrun(ranks):
    where = f"--master-addr 127.0.0.1 --master-port {free_port()} --nproc-per-node {ranks}"
    return [sys.executable, "-m", "torch.distributed.run", *where.split()]


def hub_of_devnet(address, folder):
    """A client with the devnet's own token."""
    from node.devnet.tokens import Tokens
    from node.hub.client import HubClient

    return HubClient(address, Tokens.in_folder(folder).host)


def last_state(node_folder):
    """The digest of the state that a node last logged as applied."""
    events = map(json.loads, (node_folder / "log.jsonl").read_text().splitlines())
    return [event["state"] for event in events if event["event"] == "applied"][-1]

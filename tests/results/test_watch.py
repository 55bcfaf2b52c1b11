"""`muster watch`, on runs that earlier releases stored and on one that is being published."""

import asyncio
import json
import sqlite3
import sys
from asyncio.subprocess import PIPE
from contextlib import closing

import pytest

from node.chain.keys import Key
from node.protocol.wire import canonical, digest_of
from node.store import checkpoint, history
from node.store.folder import Folder
from tests.observe import made_up
from tests.stored.reopening import (
    NAMES,
    PUBLISHED_REPO,
    failure,
    muster_json,
    reopened,
    unpack,
)
from tests.support import get, hub_of_devnet


def data_in(script):
    return json.loads(json.loads(script[script.index("(") + 1 : script.rindex(")")]))


def untimed(said):
    timed = ("seconds", "tokens_per_second")
    return [{k: v for k, v in each.items() if k not in timed} for each in said["rounds"]]


def with_lower_loss(raw, signer=None):
    document = json.loads(raw)
    document["body"]["loss"] -= 1
    if signer:
        message = f"muster/record/{digest_of(canonical(document['body']))}".encode()
        document["signature"] = signer.sign(message).hex()
    return canonical(document)


def change_records(folder, statement):
    with closing(sqlite3.connect(Folder(folder / "nodes/0").database)) as database, database:
        database.create_function("with_lower_loss", 1, with_lower_loss)
        database.execute(statement)


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_run_opens_from_its_folder_and_agrees_with_the_other_commands(
    name, tmp_path, dead_end
):
    source = "--dir", unpack(name, tmp_path / "run"), "--network", dead_end
    said = muster_json("watch", *source, "--out", out := tmp_path / "page")
    lines = muster_json("ledger", *source)["hotkeys"]
    assert [{key: row[key] for key in lines[0]} for row in said["miners"]] == lines != []
    assert (said["round"], said["complete"], said["timing"]) == (10, True, "observed")
    assert said["tokens"] == sum(line["tokens"] for line in lines)
    assert sum(each["credit"] for each in said["rounds"]) == sum(line["credit"] for line in lines)
    (explained,) = muster_json("explain", 1, "--last", 1, *source)
    assert data_in((out / "data/verdicts-10.js").read_text())["1"] == explained

    assert not said["decided"] and all(dead_end in note for note in said["notes"])
    news = (out / "data/news.js").read_text()
    assert len(data_in(news)["watch"]["notes"]) == 2 and "127.0.0.1" not in news


def test_a_published_run_is_held_against_its_signatures_and_the_chains_votes(tmp_path):
    with reopened("release_2/2bit", tmp_path) as stored:
        said = muster_json("watch", "--repo", "owner/genesis", *stored.network, "--speed", 100)
        assert said["decided"] and said["notes"] == [] and len(said["amendments"]) == 4
        pool = sum(row["emission_per_day"] for row in said["miners"])
        assert pool == pytest.approx(7200 / 360, rel=1e-3)  # The devnet pays miners 1 an epoch.
        assert (estimate := said["estimate"])["share"] == pytest.approx(1 / 6)
        assert estimate["emission_per_day"] == pytest.approx(pool / 6)

        change_records(tmp_path, "DELETE FROM decided WHERE round < 4")
        pruned = muster_json("watch", "--dir", tmp_path, *stored.network)
        assert pruned["complete"] and untimed(pruned) == untimed(said)

        hub, validator = hub_of_devnet(stored.swarm.address, tmp_path / "devnet"), "muster demo 0 0"
        for number, signer, cause in (
            (10, Key.from_phrase(validator), "votes did not decide this record of round 10"),
            (3, Key.from_phrase(validator), "round 4 does not follow that of round 3"),
            (2, None, "round 2 is not valid: the record is not signed by"),
        ):
            path = history.path(said["run"], number, history.RECORD)
            stored.wait_for(hub.download(PUBLISHED_REPO, "main", [path], tmp_path, 10**7))
            (tmp_path / path).write_bytes(with_lower_loss((tmp_path / path).read_bytes(), signer))
            stored.wait_for(hub.push(PUBLISHED_REPO, {path: tmp_path / path}, "Change"))
            status, message = failure("watch", *stored.published, "--json")
            assert status == 1 and cause in message


def test_a_folders_gap_is_named_and_its_signatures_are_checked(tmp_path, dead_end):
    source = "--dir", unpack("release_2/thin", tmp_path), "--network", dead_end
    change_records(tmp_path, "DELETE FROM decided WHERE round < 4")
    said = muster_json("watch", *source)
    assert not said["complete"] and said["rounds"][0]["round"] == 4
    change_records(tmp_path, "UPDATE decided SET raw = with_lower_loss(raw) WHERE round = 10")
    status, message = failure("watch", *source, "--json")
    assert status == 1 and "is not signed by" in message


async def test_the_page_and_its_files_follow_a_run_as_it_is_published_without_torch(
    devnet, tmp_path
):
    heads, out, watchers = list(made_up.crowded(8, 3)), tmp_path / "page", []

    async def publish(name, raw):
        (tmp_path / "file").write_bytes(raw)
        await hub.push("a/b", {name: tmp_path / "file"}, "More", private=False)

    async def publish_round(head, raw=None):
        path = history.path(head.run.id, head.round, history.RECORD)
        await publish(path, raw or head.record.raw)

    async def start(*arguments):
        program = "import sys; sys.modules['torch'] = None; import node.__main__"
        command = sys.executable, "-c", program, "watch", "--repo", "a/b", "--hub", address
        pipes = {"stdout": PIPE, "stderr": PIPE}
        watchers.append(await asyncio.create_subprocess_exec(*command, *arguments, **pipes))

    async def until_said(wanted):
        for watcher in watchers:
            while wanted not in (line := (await watcher.stderr.readline()).decode()):
                assert line, "it has exited"

    async def shown(name):
        _, served = await asyncio.to_thread(get, f"{page}/data/{name}.js")
        assert served == (out / f"data/{name}.js").read_text()
        return data_in(served)

    async with devnet() as (address, _):
        hub = hub_of_devnet(address, tmp_path / "devnet")
        await publish(checkpoint.RUN, heads[0].run.raw)
        await publish_round(heads[0])
        await publish_round(heads[1], with_lower_loss(heads[1].record.raw))
        try:
            await start("--port", "0")
            await start("--out", out, "--follow")
            page = (await watchers[0].stdout.readline()).decode().split()[4].rstrip(".")
            await until_said("round 2 is not valid")
            assert (await shown("grid-0"))["1"][3][2:] == ["grace", 7680, None, None]
            await publish_round(heads[1])
            await publish_round(heads[2])
            await until_said("round 3: held-out loss")
            assert [each["round"] for each in (await shown("run"))["rounds"]] == [1, 2, 3]
            assert (await shown("grid-0"))["1"][3][5] == "passed"
        finally:
            for watcher in watchers:
                watcher.terminate()
                await watcher.wait()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "name the run with --repo"),
        (["--dir", "absent"], "No such file"),
        (["--repo", "a/b", "--follow"], "--follow goes with --out"),
        (["--repo", "a/b", "--wandb", "a/b/c"], "ENTITY/PROJECT"),
        (["--repo", "a/b", "--out", "."], "has its own index.html"),
        (["--repo", "a/b", "--out", "index.html"], "is not a folder"),
    ],
)
def test_a_mistake_is_named(arguments, cause, tmp_path, monkeypatch, dead_end):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "index.html").write_text("My own site")
    status, message = failure("watch", *arguments, "--network", dead_end)
    assert status == 78 and cause in message

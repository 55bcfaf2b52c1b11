"""The devnet's Hub over a long run, and under clients that never finish."""

import asyncio
import hashlib
import json
import sqlite3
import tracemalloc
from contextlib import closing

import pytest

from node.devnet import bodies
from node.devnet.repos import Repos
from node.hub.client import HubClient

REPO = "a/b"


def sha(text):
    return hashlib.sha256(text.encode()).hexdigest()


def stored_bytes(folder, rounds):
    with closing(Repos(folder)) as repos:
        for number in range(rounds):
            paths = (f"rounds/{number}/record.json", f"rounds/{number}/aggregate", "config.json")
            repos.commit(REPO, {path: sha(f"{path}{number}") for path in paths})
        assert len(repos.tree(REPO, repos.resolve(REPO, "main"))) == 2 * rounds + 1
    return (folder / "repos.sqlite").stat().st_size


def test_storage_grows_in_step_with_the_rounds(tmp_path):
    short, long = (stored_bytes(tmp_path / str(rounds), rounds) for rounds in (200, 2000))
    assert long < 11 * short and long < 2_000_000


def test_a_store_of_whole_trees_is_converted_and_keeps_every_commit(tmp_path):
    trees = {"c1": {}, "c2": {"x": sha("1"), "y": sha("2")}, "c3": {"x": sha("3")}}
    trees["c4"] = trees["c2"]
    with closing(sqlite3.connect(tmp_path / "repos.sqlite")) as db, db:
        db.executescript(
            """CREATE TABLE commits (repo, id, tree, PRIMARY KEY (repo, id));
            CREATE TABLE refs (repo, name, id, PRIMARY KEY (repo, name));"""
        )
        for name, tree in trees.items():
            db.execute("INSERT INTO commits VALUES (?, ?, ?)", (REPO, name, json.dumps(tree)))
            db.execute("INSERT INTO commits VALUES ('other/repo', ?, '{}')", (name,))
        db.executemany(f"INSERT INTO refs VALUES ('{REPO}', ?, ?)", [("main", "c4"), ("v", "c3")])
    for _ in range(2):
        with closing(Repos(tmp_path)) as repos:
            assert {name: repos.tree(REPO, name) for name in trees} == trees
    with closing(Repos(tmp_path)) as repos:
        newest = repos.commit(REPO, {"y": None})
        repos.squash(REPO)
        assert [repos.resolve(REPO, name) for name in ("c2", "c4", "v")] == [None, None, "c3"]
        assert (repos.tree(REPO, "c3"), repos.tree(REPO, newest)) == (trees["c3"], {"x": sha("1")})


async def begin(address, text):
    reader, writer = await asyncio.open_connection(*address.removeprefix("http://").split(":"))
    writer.write(text.encode())
    return reader, writer


def post(route, length, token=""):
    headers = f"Host: x\r\nContent-Length: {length}"
    headers += f"\r\nAuthorization: Bearer {token}" if token else ""
    return f"POST {route} HTTP/1.1\r\n{headers}\r\n\r\n"


@pytest.mark.parametrize("route", ["/api/repos/create", f"/api/models/{REPO}/commit/main"])
@pytest.mark.parametrize("token", ["", "a.guess"])
async def test_the_token_is_checked_before_any_of_the_body_is_awaited(devnet, route, token):
    async with devnet() as (address, _):
        reader, writer = await begin(address, post(route, 60_000_000, token))
        assert (await reader.readline()).split()[1] == (b"403" if token else b"401")
        writer.close()


async def test_unfinished_bodies_with_a_token_are_not_held_in_memory(devnet, tmp_path):
    (tmp_path / "file").write_text("x")
    async with devnet() as (address, tokens):
        await HubClient(address, tokens.host).push(REPO, {"file": tmp_path / "file"}, "first")
        request, block = post(f"/api/models/{REPO}/commit/main", 10**7, tokens.host), bytes(10**5)
        writers = [(await begin(address, request))[1] for _ in range(10)]
        tracemalloc.start()
        for writer in writers * 99:
            writer.write(block)
            await writer.drain()
        held = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        for writer in writers:
            writer.close()
    assert held < 15_000_000


async def test_every_kind_of_half_sent_request_is_dropped(devnet, monkeypatch):
    monkeypatch.setattr(bodies, "PATIENCE_SECONDS", 0.3)
    upgrade = (
        "GET /chain HTTP/1.1\r\nHost: x\r\nConnection: upgrade\r\nUpgrade: websocket\r\n"
        "Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
    )
    async with devnet() as (address, tokens):
        create, card = "/api/repos/create", "/api/validate-yaml"
        halves = ["", "GET /api/who", upgrade, post(card, 99), post(create, 99, tokens.host) + "{"]
        clients = [await begin(address, half) for half in halves * 60]
        trickling = await begin(address, post(create, 10**6, tokens.host))
        answer = asyncio.ensure_future(trickling[0].readline())
        while not (await asyncio.wait([answer], timeout=0.05))[0]:
            trickling[1].write(b" ")
        assert b"408" in answer.result()
        for reader, writer in clients:
            await reader.read()  # This returns when the devnet hangs up.
            writer.close()
        trickling[1].close()

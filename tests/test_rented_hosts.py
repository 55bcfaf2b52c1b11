"""Proxies, volumes and logins as rented machines have them."""

import asyncio
import errno
import fcntl
import os
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from node.chain.connection import Connection
from node.hub.client import HubClient
from node.protocol.errors import ConfigError, NeedsOperator, Unavailable
from node.store.folder import Folder


@pytest.fixture
def environment(monkeypatch):
    """Without the proxy that tests usually have. What muster adds to it is dropped afterwards."""
    kept = dict(os.environ)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    yield os.environ
    os.environ.clear()
    os.environ.update(kept)
    HubClient("http://127.0.0.1:1", None)  # The shared session must not keep the proxy.


@asynccontextmanager
async def socks_proxy():
    """It notes the host that it is asked for, and then refuses to connect."""
    asked = []

    async def serve(reader, writer):
        await reader.readexactly((await reader.readexactly(2))[1])
        writer.write(b"\5\0")
        asked.append((await reader.readexactly((await reader.readexactly(5))[4] + 2))[:-2].decode())
        writer.write(b"\5\5\0\1" + bytes(6))
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"socks5h://127.0.0.1:{server.sockets[0].getsockname()[1]}", asked


@pytest.mark.parametrize("variable", ["ALL_PROXY", "https_proxy"])
async def test_the_hub_and_the_chain_are_reached_through_a_socks_proxy(environment, variable):
    async with socks_proxy() as (address, asked):
        environment[variable] = address
        with pytest.raises(Unavailable, match=f"through the proxy in {variable}"):
            await HubClient("https://hub.invalid", None).tags("a/b")
        async with Connection(["wss://node.invalid"], 5) as connection:
            with pytest.raises(Unavailable, match=f"through the proxy in {variable}"):
                await connection.head()
    assert set(asked) == {"hub.invalid", "node.invalid"}


async def test_a_proxy_of_an_unknown_kind_is_named_without_its_password(environment):
    environment["ALL_PROXY"] = "socks://me:hunter2@127.0.0.1:1"
    with pytest.raises(NeedsOperator, match="socks5h://") as refusal:
        await HubClient("https://hub.invalid", None).tags("a/b")
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_volume_without_locks_is_named_with_the_key_to_change(tmp_path, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with (
        pytest.raises(ConfigError, match=f"{tmp_path} has no file locks.*`folder`"),
        Folder(tmp_path).locked(),
    ):
        pass


@pytest.mark.parametrize(
    ("auth", "repo", "may_write"),
    [
        ({"type": "oauth"}, "alice/model", None),
        ({"type": "oauth"}, "bob/model", False),
        ({"accessToken": {"role": "write"}}, "alice/model", True),
        ({"accessToken": {"role": "read"}}, "alice/model", False),
    ],
)
async def test_a_browser_login_may_or_may_not_make_a_repo(auth, repo, may_write):
    async def answer(request):
        if "whoami" in request.path:
            return web.json_response({"name": "alice", "auth": auth})
        return web.Response(status=404, headers={"X-Error-Code": "RepoNotFound"})

    async with RawTestServer(answer) as server:
        hub = HubClient(str(server.make_url("")).rstrip("/"), "hf_token")
        assert await hub.may_write(repo) is may_write

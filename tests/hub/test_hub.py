"""The real huggingface_hub client, on the devnet."""

import asyncio
import base64
import json

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from node.hub.client import HubClient
from node.protocol.errors import Malformed, Refused, Unavailable

REPO = "alice/model"


@pytest.fixture
def files(tmp_path):
    (tmp_path / "small").write_bytes(b"{}")
    (tmp_path / "large").write_bytes(bytes(range(256)) * 9000)
    return {"config.json": tmp_path / "small", "deep/model.safetensors": tmp_path / "large"}


async def test_a_tag_keeps_its_files_through_later_commits_and_a_restart(devnet, files, tmp_path):
    async with devnet() as (address, tokens):
        hub = HubClient(address, tokens.for_namespace("alice"))
        await hub.push(REPO, files, "first", "v1")
        await hub.push(REPO, {"config.json": tmp_path / "large"}, "second")
    async with devnet() as (address, _):
        hub = HubClient(address, None)
        await hub.download(REPO, "v1", files, tmp_path / "got", 10**7)
        assert (await hub.tags(REPO), await hub.tags("no/repo"), sorted(await hub.files(REPO))) == (
            ["v1"],
            [],
            sorted(files),
        )
        with pytest.raises(Malformed, match="larger"):
            await hub.download(REPO, "main", ["config.json"], tmp_path / "got", 100)
    assert all(
        (tmp_path / "got" / name).read_bytes() == path.read_bytes() for name, path in files.items()
    )


async def test_writing_takes_the_namespaces_token_and_never_the_users_own(
    devnet, files, monkeypatch
):
    async with devnet() as (address, tokens):
        monkeypatch.setenv("HF_TOKEN", tokens.host)  # It would be accepted, if it were sent.
        for token in (None, "revoked", tokens.for_namespace("bob")):
            with pytest.raises(Refused, match="token"):
                await HubClient(address, token).push(REPO, files, "x")
        await HubClient(address, tokens.host).push(REPO, files, "x", "v1")
        async with aiohttp.ClientSession(address) as http:
            api = f"/api/models/{REPO}"
            writes = [
                ("POST", f"{api}/{end}/main")
                for end in ("commit", "preupload", "tag", "super-squash")
            ]
            writes += [("DELETE", f"{api}/tag/v1"), ("POST", f"/{REPO}.git/info/lfs/objects/batch")]
            for method, path in [*writes, ("PUT", f"/upload/{'0' * 64}/2/guess")]:
                assert (await http.request(method, path, json={})).status in (401, 403)


@pytest.mark.parametrize(
    "value",
    [
        {"path": "../../escaped"},
        {"path": "/tmp/escaped"},
        {"path": "a\\..\\b"},
        {"path": "a", "oid": "../../token"},
    ],
)
async def test_no_path_leaves_the_devnets_folder(devnet, files, tmp_path, value):
    line = {
        "key": "lfsFile" if "oid" in value else "file",
        "value": value | {"content": base64.b64encode(b"x").decode()},
    }
    async with devnet() as (address, tokens):
        await HubClient(address, tokens.host).push(REPO, files, "x")
        async with aiohttp.ClientSession(
            address, headers={"Authorization": f"Bearer {tokens.host}"}
        ) as http:
            assert (
                await http.post(f"/api/models/{REPO}/commit/main", data=json.dumps(line))
            ).status == 400
            assert (await http.get(f"/{REPO}/resolve/main/..%2F..%2Ftoken")).status == 404
    assert not list(tmp_path.rglob("escaped"))


async def test_forgetting_a_tag_frees_its_files(devnet, files, tmp_path):
    async with devnet() as (address, tokens):
        hub = HubClient(address, tokens.host)
        await hub.push(REPO, files, "first", "v1")
        await hub.forget(REPO, ["v1"], ["deep/model.safetensors"])
        assert (await hub.tags(REPO), await hub.files(REPO)) == ([], ["config.json"])
    assert [path.read_bytes() for path in (tmp_path / "devnet/hub/blobs").iterdir()] == [b"{}"]


async def test_a_silent_hub_is_given_up(silent_port, files):
    with pytest.raises(Unavailable, match="timed out"):
        await HubClient(f"http://127.0.0.1:{silent_port}", "token", timeout=0.2).push(
            REPO, files, "x"
        )


@pytest.mark.parametrize("status", [429, 503])
async def test_an_overloaded_hub_is_an_outage_and_not_an_empty_repo(status):

    async def answer(request):
        return web.Response(status=status)

    async with RawTestServer(answer) as server:
        with pytest.raises(Unavailable, match=str(status)):
            await HubClient(str(server.make_url("")).rstrip("/"), None).tags(REPO)


async def test_a_download_that_goes_silent_halfway_is_cancelled(tmp_path):
    over = asyncio.Event()

    async def answer(request):
        headers = {"X-Repo-Commit": "a" * 40, "ETag": '"b"', "Content-Length": "1000"}
        response = web.StreamResponse(headers=headers)
        await response.prepare(request)
        if request.method == "GET":
            await response.write(b"x" * 500)
            await over.wait()
        return response

    async with RawTestServer(answer) as server:
        hub = HubClient(str(server.make_url("")).rstrip("/"), None, timeout=1)
        with pytest.raises(Unavailable, match="timed out"):
            await hub.download(REPO, "main", ["file"], tmp_path, 10**6)
        over.set()
    assert not (tmp_path / "file").exists()

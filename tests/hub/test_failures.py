"""The Hub's failures, as the real client meets them: which pass, and which need the operator."""

import asyncio
import json
import logging
import time
from contextlib import asynccontextmanager
from email.utils import formatdate

import httpx2
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from huggingface_hub import constants, get_session, hf_hub_url

from node.hub.client import HubClient
from node.hub.datasets import DataSet
from node.protocol.errors import NeedsOperator, Refused, Unavailable
from tests.support import free_port

REPO = "alice/model"
FOUND = {"X-Repo-Commit": "a" * 40, "ETag": '"b"'}
LIMITED = {"RateLimit": '"resolvers";r=0;t=300'}


@asynccontextmanager
async def serving(answer):
    async with RawTestServer(answer) as server:
        yield str(server.make_url("")).rstrip("/")


def refusing(status, headers=None, **body):
    async def answer(request):
        return web.Response(status=status, headers=headers, **body)

    return serving(answer)


def said(message, code=None):
    return {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {})


@pytest.fixture
def files(tmp_path):
    (tmp_path / "weights").write_bytes(bytes(1000))
    return {"model.safetensors": tmp_path / "weights"}


@pytest.mark.parametrize(
    ("status", "headers", "remedy"),
    [
        (403, said("Private repository storage limit reached"), "Free storage"),
        (403, said("Access to model alice/model is restricted", "GatedRepo"), "Accept the terms"),
        (403, said("You have read access but not write access"), "token that has access"),
        (402, said("Download allowance used up", "EgressLimitReached"), "allowance"),
        (401, said("Invalid credentials in Authorization header"), "valid token"),
        (400, said("Your push was rejected: too many files"), "objects to"),
    ],
)
async def test_a_lasting_refusal_keeps_the_hubs_reason(files, status, headers, remedy):
    async with refusing(status, headers) as address:
        with pytest.raises(NeedsOperator, match=headers["X-Error-Message"]) as caught:
            await HubClient(address, "key").push(REPO, files, "x")
    assert remedy in caught.value.remedy


async def test_a_peers_closed_repo_raises_no_alert(tmp_path):
    async with refusing(403, said("restricted", "GatedRepo")) as address:
        with pytest.raises(Refused, match="restricted") as caught:
            await HubClient(address, None).download(REPO, "main", ["a"], tmp_path, 9)
    assert type(caught.value) is Refused


@pytest.mark.parametrize("code", ["RepoNotFound", "RevisionNotFound", "EntryNotFound"])
async def test_a_data_set_that_is_not_there_is_no_outage(code):
    async with refusing(404, said("Not found here", code)) as address:
        data = DataSet(HubClient(address, "key"), "a/data", "c" * 40)
        for call in (data.commit, data.files, lambda: data.read("part.parquet", 0, 3)):
            with pytest.raises(NeedsOperator, match=r"Not found here.*hub\.data_endpoint"):
                await asyncio.to_thread(call)


async def test_a_repo_that_was_deleted_is_made_again(files):
    made = []

    async def answer(request):
        if not request.path.endswith("/create"):
            return web.Response(status=404, headers=said("Repository not found", "RepoNotFound"))
        made.append(request.path)
        return web.json_response({"url": f"{request.url.origin()}/{REPO}"})

    async with serving(answer) as address:
        hub = HubClient(address, "key")
        for _ in range(2):
            with pytest.raises(Refused):
                await hub.push(REPO, files, "x")
    assert len(made) == 2


async def test_a_revoked_token_is_not_taken_for_an_empty_repo():
    async with refusing(401, said("Invalid credentials in Authorization header")) as address:
        with pytest.raises(NeedsOperator):
            await HubClient(address, "key").tags(REPO)


@pytest.mark.parametrize("elsewhere", [False, True])
async def test_a_403_of_the_cdn_passes(tmp_path, elsewhere):
    async with refusing(403, text="<Error>Expired</Error>", content_type="text/xml") as cdn:

        async def answer(request):
            headers = FOUND | {"X-Linked-Size": "5", "Location": f"{cdn}/blob"}
            return web.Response(status=302, headers=headers)

        async with serving(answer) as hub:
            client = HubClient(hub if elsewhere else cdn, None)
            with pytest.raises(Unavailable, match="403") as caught:
                await client.download(REPO, "main", ["a"], tmp_path, 9)
    assert type(caught.value) is Unavailable and "token" not in str(caught.value)


@pytest.mark.parametrize(
    "headers",
    [lambda: LIMITED, lambda: {"Retry-After": "300"}, lambda: {"Retry-After": in_five_minutes()}],
)
async def test_a_rate_limit_carries_its_wait_out_of_every_call(files, tmp_path, headers):
    async with refusing(429, headers()) as address:
        hub = HubClient(address, "key")
        calls = hub.push(REPO, files, "x"), hub.download(REPO, "main", ["a"], tmp_path, 9)
        failures = await asyncio.gather(*calls, hub.tags(REPO), return_exceptions=True)
    assert [type(failure) for failure in failures] == [Unavailable] * 3
    assert all(240 < failure.retry_after <= 301 for failure in failures)


def in_five_minutes():
    return formatdate(time.time() + 300, usegmt=True)


async def test_a_range_read_waits_out_the_whole_window(monkeypatch, caplog):
    slept = []
    monkeypatch.setattr(time, "sleep", slept.append)

    async def answer(request):
        limited = sum(slept) < 300
        return web.Response(status=429, headers=LIMITED) if limited else web.Response(body=b"abc")

    async with serving(answer) as address:
        data = DataSet(HubClient(address, None), "a/data", "c" * 40)
        with caplog.at_level(logging.WARNING):
            assert await asyncio.to_thread(data.read, "part.parquet", 0, 3) == b"abc"
    assert slept == [301] and "pause of 301 s" in caplog.text


async def test_a_command_waits_out_a_rate_limit():
    replies = [web.Response(status=429, headers={"Retry-After": "0.01"})]

    async def answer(request):
        refs = {"branches": [], "converts": [], "tags": []}
        return replies.pop() if replies else web.json_response(refs)

    async with serving(answer) as address:
        assert await HubClient(address, None, patient=True).tags(REPO) == []
    assert not replies


@pytest.mark.parametrize("way", ["up", "down"])
async def test_the_timeout_holds_where_the_hub_offers_xet(monkeypatch, files, tmp_path, way):
    """As users have it: the default endpoint, and no HF_HUB_DISABLE_XET."""
    asked, over = [], asyncio.Event()

    async def answer(request):
        asked.append(request.path)
        store = f"{request.url.origin()}/store"
        if request.method == "HEAD":
            xet = {"X-Xet-Hash": "c" * 64, "X-Xet-Refresh-Route": f"{request.url.origin()}/xet"}
            return web.Response(headers=FOUND | xet | {"Content-Length": "1000"})
        if request.path.endswith("/create"):
            return web.json_response({"url": f"{request.url.origin()}/{REPO}"})
        if request.path == f"/api/models/{REPO}":
            return web.json_response({"id": REPO, "private": True})
        if "preupload" in request.path:
            kinds = [{"path": n, "uploadMode": "lfs", "shouldIgnore": False} for n in files]
            return web.json_response({"files": kinds})
        if request.path.endswith("/batch"):
            wanted = json.loads(await request.read())["objects"]
            upload = {"actions": {"upload": {"href": store}}}
            return web.json_response({"objects": [each | upload for each in wanted]})
        if "xet" not in request.path:
            await over.wait()
        return web.Response(status=404)

    async with serving(answer) as address:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
        hub = HubClient(None, "key", timeout=2)
        assert hub.api.endpoint == address and hf_hub_url(REPO, "a").startswith(address)
        with pytest.raises(Unavailable, match="timed out after 2 s"):
            if way == "up":
                await hub.push(REPO, files, "x")
            else:
                await hub.download(REPO, "main", ["a"], tmp_path, 10**6)
        over.set()
    assert not any("xet" in path for path in asked) and asked.count("/store") == (way == "up")


async def test_a_proxy_is_passed_by_on_loopback_and_named_elsewhere(devnet, monkeypatch):
    for name in ("NO_PROXY", "HTTP_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("http_proxy", f"http://me:pass@127.0.0.1:{free_port()}")
    async with devnet() as (address, _):
        assert await HubClient(address, None).tags(REPO) == []
    hub = HubClient("http://hub.invalid", None)
    route = get_session()._transport_for_url(httpx2.URL(hub.api.endpoint))
    assert route._pool._proxy_url.host == b"127.0.0.1"  # Only the proxy will be dialled.
    with pytest.raises(Unavailable, match="through the proxy in http_proxy"):
        await hub.tags(REPO)
    monkeypatch.undo()
    HubClient("http://127.0.0.1:1", None)  # The shared session must not keep the proxy.


def test_the_default_hub_is_out_of_a_tests_reach():
    """Only the route is looked up, and nothing is sent."""
    hub = HubClient(None, "key")
    route = get_session()._transport_for_url(httpx2.URL(hub.api.endpoint))
    assert route._pool._proxy_url.host == b"127.0.0.1"

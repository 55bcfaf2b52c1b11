"""The routes of the Hugging Face Hub that huggingface_hub and transformers use."""

import base64
import hashlib
import json
import re
import tempfile
from pathlib import Path
from typing import Any

from aiohttp import web

from node.devnet import bodies
from node.devnet.access import Access, Handler
from node.devnet.repos import Repos
from node.devnet.tokens import HOST, Holder, is_same
from node.protocol.commitment import REPO_PATTERN
from node.protocol.errors import printable
from node.publishing.shared_data import PRIVATE

_INLINE_BYTES = 1 << 20
_REPO = "{kind:(?:datasets/)?}{namespace}/{name}"
_API = "/api/{kind:models|datasets}/{namespace}/{name}"

_NAMING = ("kind", "namespace", "name")


def _key(kind: str | None, namespace: str, name: str) -> str:
    return f"{'datasets/' * str(kind).startswith('dataset')}{namespace}/{name}"


def _missing(code: str) -> web.HTTPNotFound:
    return web.HTTPNotFound(headers={"X-Error-Code": f"{code}NotFound"})


@web.middleware
async def bad_requests(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise web.HTTPBadRequest(text=printable(error)) from None


class HubServer:
    """The devnet's Hub. Writing takes the token of the repo's namespace.

    Whoever `Access` lets in may read every repo, private or not: a devnet's users are one group.
    Only a repo whose name ends in `.private` takes a token even on loopback.
    """

    def __init__(self, repos: Repos, access: Access) -> None:
        self._repos, self._access = repos, access

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/api/repos/create", self._create),
            web.post("/api/validate-yaml", self._validate),
            web.get("/api/whoami-v2", self._whoami),
            web.get(_API + "/auth-check/write", self._may_write),
            web.get(_API, self._info),
            web.get(_API + "/revision/{revision}", self._info),
            web.put(_API + "/settings", self._settings),
            web.get(_API + "/refs", self._refs),
            web.get(_API + "/tree/{revision}", self._tree),
            web.get(_API + "/tree/{revision}/{path:.*}", self._tree),
            web.post(_API + "/preupload/{revision}", self._preupload),
            web.post(_API + "/commit/main", self._commit),
            web.post(_API + "/tag/{revision}", self._tag),
            web.delete(_API + "/tag/{revision}", self._untag),
            web.post(_API + "/super-squash/main", self._squash),
            web.post(f"/{_REPO}.git/info/lfs/objects/batch", self._batch),
            web.put("/upload/{sha256}/{size}/{ticket}", self._upload, name="upload"),
            web.get(f"/{_REPO}/resolve/{{revision}}/{{path:.*}}", self._download),
        ]

    def _authorize(self, request: web.Request, namespace: str | None = None) -> Holder:
        """Without a namespace, any of this devnet's tokens will do."""
        holder = self._access.holder_of(request)
        if holder and (holder == HOST or namespace in (None, holder.namespace)):
            return holder
        raise web.HTTPForbidden() if "Authorization" in request.headers else web.HTTPUnauthorized()

    def _open(self, request: web.Request, write: bool = False) -> tuple[str, str]:
        """The repo and the commit that a request is about."""
        if write:
            self._authorize(request, request.match_info["namespace"])
        elif request.match_info["name"].endswith(PRIVATE):
            self._authorize(request)
        repo = _key(**{k: request.match_info[k] for k in _NAMING})
        if not self._repos.resolve(repo, "main"):
            raise _missing("Repo")
        if not (found := self._repos.resolve(repo, request.match_info.get("revision", "main"))):
            raise _missing("Revision")
        return repo, found

    async def _create(self, request: web.Request) -> web.Response:
        self._authorize(request)
        body = await bodies.json_of(request)
        if not re.fullmatch(REPO_PATTERN, f"{body['organization']}/{body['name']}"):
            raise ValueError("not a repo name")
        repo = _key(body.get("type"), body["organization"], body["name"])
        self._authorize(request, str(body["organization"]))
        if not (exists := bool(self._repos.resolve(repo, "main"))):
            self._repos.set_private(repo, body.get("visibility") == "private")
            self._repos.commit(repo, {})
        return web.json_response(
            {"url": f"{request.url.origin()}/{repo}"}, status=409 if exists else 200
        )

    async def _settings(self, request: web.Request) -> web.Response:
        repo, _ = self._open(request, write=True)
        self._repos.set_private(repo, (await bodies.json_of(request))["visibility"] == "private")
        return web.json_response({})

    async def _whoami(self, request: web.Request) -> web.Response:
        if not (holder := self._access.holder_of(request)):
            raise web.HTTPUnauthorized()
        grant = {"accessToken": {"role": "write"}}
        return web.json_response({"name": holder.namespace or "host", "orgs": [], "auth": grant})

    async def _may_write(self, request: web.Request) -> web.Response:
        self._open(request, write=True)
        return web.json_response({})

    async def _validate(self, request: web.Request) -> web.Response:
        """The client asks before it commits a model card. The devnet takes any."""
        return web.json_response({})

    async def _info(self, request: web.Request) -> web.Response:
        repo, commit = self._open(request)
        files = [{"rfilename": path} for path in self._repos.tree(repo, commit)]
        private = self._repos.is_private(repo)
        return web.json_response({"id": repo, "sha": commit, "private": private, "siblings": files})

    async def _refs(self, request: web.Request) -> web.Response:
        listing: dict[str, list[Any]] = {
            "branches": [],
            "tags": [],
            "converts": [],
            "pullRequests": [],
        }
        for name, commit in self._repos.refs(self._open(request)[0]).items():
            kind, prefix = ("branches", "heads") if name == "main" else ("tags", "tags")
            listing[kind].append(
                {"name": name, "ref": f"refs/{prefix}/{name}", "targetCommit": commit}
            )
        return web.json_response(listing)

    async def _tree(self, request: web.Request) -> web.Response:
        prefix = (request.match_info.get("path", "").rstrip("/") + "/").lstrip("/")
        recursive = request.query.get("recursive", "").lower() in ("1", "true")
        entries = {}
        for path, blob in self._repos.tree(*self._open(request)).items():
            if path.startswith(prefix):
                first, slash, _ = path.removeprefix(prefix).partition("/")
                kind, shown = (
                    ("directory", prefix + first) if slash and not recursive else ("file", path)
                )
                size = self._repos.blob(blob).stat().st_size
                entries[shown] = {"type": kind, "path": shown, "oid": blob, "size": size}
        if prefix and not entries:
            raise _missing("Entry")
        return web.json_response(list(entries.values()))

    async def _preupload(self, request: web.Request) -> web.Response:
        self._open(request, write=True)
        files = [
            {
                "path": f["path"],
                "shouldIgnore": False,
                "uploadMode": "lfs"
                if f["size"] > _INLINE_BYTES or f["path"].endswith(".safetensors")
                else "regular",
            }
            for f in (await bodies.json_of(request))["files"]
        ]
        return web.json_response({"files": files})

    def _ticket(self, sha256: str, size: int, holder: Holder) -> str:
        """The client sends no token with an upload, so its address carries the permission."""
        return f"{holder}.{self._access.tokens.ticket(f'upload/{sha256}/{size}/{holder}')}"

    async def _batch(self, request: web.Request) -> web.Response:
        self._open(request, write=True)
        objects, holder = [], self._authorize(request)
        for wanted in (await bodies.json_of(request))["objects"]:
            sha256, size = wanted["oid"], int(wanted["size"])
            objects.append({"oid": sha256, "size": size})
            if not self._repos.blob(sha256).exists():
                ticket = self._ticket(sha256, size, holder)
                address = f"{request.url.origin()}/upload/{sha256}/{size}/{ticket}"
                objects[-1]["actions"] = {"upload": {"href": address}}
        return web.json_response({"transfer": "basic", "objects": objects})

    async def _upload(self, request: web.Request) -> web.Response:
        sha256, size = request.match_info["sha256"], int(request.match_info["size"])
        holder = Holder.named((ticket := request.match_info["ticket"]).rpartition(".")[0])
        if not is_same(ticket, self._ticket(sha256, size, holder)):
            raise web.HTTPForbidden()
        self._access.admit(request, holder)
        hasher = hashlib.sha256()
        with tempfile.TemporaryDirectory(dir=self._repos.blobs) as scratch:
            with (partial := Path(scratch, "upload")).open("wb") as file:
                async for chunk in bodies.chunks(request, size):
                    hasher.update(chunk)
                    file.write(chunk)
            if hasher.hexdigest() != sha256:
                raise ValueError("the upload does not match its SHA-256")
            partial.replace(self._repos.blob(sha256))
        return web.Response()

    async def _commit(self, request: web.Request) -> web.Response:
        self._open(request, write=True)
        body = await bodies.whole(request, bodies.MAX_COMMIT_BYTES)
        lines = [json.loads(line) for line in body.splitlines()]
        repo, parent = self._open(request)  # Another commit may have come since the check.
        changes: dict[str, str | None] = {}
        for kind, value in ((line["key"], line["value"]) for line in lines):
            if kind == "header":
                if value.get("parentCommit", parent) != parent:
                    raise web.HTTPPreconditionFailed()
            elif {"", ".", ".."} & set(re.split(r"[/\\]", path := value["path"])):
                raise ValueError("a path must stay inside its repo")
            elif kind == "file":
                changes[path] = self._repos.add_blob(base64.b64decode(value["content"]))
            elif kind == "lfsFile" and self._repos.blob(value["oid"]).exists():
                changes[path] = value["oid"]
            elif kind == "deletedFile" and self._repos.file(repo, parent, path):
                changes[path] = None
            else:
                raise ValueError(f"cannot do {kind} for {path}")
        commit = self._repos.commit(repo, changes)
        address = f"{request.url.origin()}/{repo}/commit/{commit}"
        return web.json_response({"commitOid": commit, "commitUrl": address})

    async def _tag(self, request: web.Request) -> web.Response:
        repo, commit = self._open(request, write=True)
        if not re.fullmatch(r"[\w.-]{1,100}", name := (await bodies.json_of(request))["tag"]):
            raise ValueError("not a tag name")
        if name in self._repos.refs(repo):
            raise web.HTTPConflict()
        self._repos.set_ref(repo, name, commit)
        return web.json_response({})

    async def _untag(self, request: web.Request) -> web.Response:
        repo, _ = self._open(request, write=True)
        if (name := request.match_info["revision"]) == "main":
            raise ValueError("main is not a tag")
        self._repos.set_ref(repo, name, None)
        return web.json_response({})

    async def _squash(self, request: web.Request) -> web.Response:
        self._repos.squash(self._open(request, write=True)[0])
        return web.json_response({})

    async def _download(self, request: web.Request) -> web.StreamResponse:
        repo, commit = self._open(request)
        if not (blob := self._repos.file(repo, commit, request.match_info["path"])):
            error = _missing("Entry")
            error.headers["X-Repo-Commit"] = commit
            raise error
        headers = {"X-Repo-Commit": commit, "X-Linked-Etag": f'"{blob}"'}
        return web.FileResponse(self._repos.blob(blob), headers=headers)

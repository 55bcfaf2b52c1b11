"""Pushes and downloads, each with a deadline on silence."""

import asyncio
import logging
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TypeVar

import httpx2
from huggingface_hub import (
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    constants,
    get_token,
    hf_hub_url,
    set_client_factory,
)
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils._http import default_client_factory
from huggingface_hub.utils.tqdm import disable_progress_bars

from node.observe.secrecy import admit_token, masked
from node.protocol.errors import Malformed, MusterError, Refused, Unavailable, printable

T = TypeVar("T")


class HubClient:
    """The `Hub` port, over huggingface_hub. Every failure becomes one of muster's errors."""

    def __init__(self, endpoint: str | None, token: str | None, timeout: float = 60) -> None:
        """With an endpoint of its own, the token of `hf auth login` is never sent."""
        token = admit_token(token, "the Hub token")
        if not (token or endpoint) and (login := get_token()):
            # A clean one is left for the library to look up each time, since it may renew it.
            cleaned = admit_token(login, "HF_TOKEN, or the token of `hf auth login`,")
            token = cleaned if cleaned != login else None
        self.api = HfApi(endpoint, token or (False if endpoint else None))
        self._timeout = timeout
        self._created: set[str] = set()

        def client() -> httpx2.Client:
            made = default_client_factory()
            made.timeout = httpx2.Timeout(timeout)
            return made

        set_client_factory(client)
        disable_progress_bars()
        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        constants.HF_HUB_DOWNLOAD_TIMEOUT = max(1, round(timeout))
        if endpoint:
            # Only huggingface.co speaks Xet, and telemetry would reach out to it.
            constants.HF_HUB_DISABLE_XET = constants.HF_HUB_DISABLE_TELEMETRY = True

    async def _run(self, repo: str, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(self.guarded, repo, work)

    def guarded(self, repo: str, work: Callable[[], T]) -> T:
        try:
            return work()
        except MusterError:
            raise
        except Exception as error:  # noqa: BLE001  The client raises anything on a garbled reply.
            status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
            cause = {401: "not found, or the token is not valid", 403: "the token has no access"}
            text = (
                cause.get(status or 0) or printable(masked(str(error)), 200) or type(error).__name__
            )
            kind = Refused if status in (401, 403, 404) else Unavailable
            raise kind(masked(f"Hub repo {repo} at {self.api.endpoint}: {text}")) from None

    async def push(
        self, repo: str, files: Mapping[str, Path], message: str, tag: str | None = None
    ) -> None:
        """Push the files as one commit, and then tag it."""

        def push() -> None:
            if repo not in self._created:
                self.api.create_repo(repo, exist_ok=True)
                self._created.add(repo)
            operations = [CommitOperationAdd(name, path) for name, path in files.items()]
            commit = self.api.create_commit(repo, operations, commit_message=message)
            if tag:
                self.api.create_tag(repo, tag=tag, revision=commit.oid)

        await self._run(repo, push)

    async def tags(self, repo: str) -> list[str]:
        """A repo's tags, or none if it does not exist."""
        try:
            refs = await self._run(repo, lambda: self.api.list_repo_refs(repo))
        except Refused:
            return []
        return [tag.name for tag in refs.tags]

    async def may_write(self, repo: str) -> bool | None:
        """Whether the token may push there, or None if only creating the repo would tell.

        Raises Refused for a bad token.
        """
        if not (self.api.token or (self.api.token is None and get_token())):
            raise Refused("no Hub token is set")
        account = await self._run(repo, self.api.whoami)

        def check() -> bool | None:
            try:
                self.api.auth_check(repo, write=True)
            except HfHubHTTPError as error:
                if error.response.status_code not in (401, 403, 404):
                    raise
                if error.response.status_code != 404:
                    return False
                owners = [account["name"], *(org["name"] for org in account.get("orgs", ()))]
                role = account["auth"]["accessToken"]["role"]
                if role == "read" or repo.partition("/")[0] not in owners:
                    return False
                return True if role == "write" else None
            return True

        return await self._run(repo, check)

    async def files(self, repo: str, revision: str = "main") -> list[str]:
        return await self._run(repo, lambda: self.api.list_repo_files(repo, revision=revision))

    async def download(
        self, repo: str, revision: str, names: Iterable[str], folder: Path, max_bytes: int
    ) -> None:
        """Download files of one commit. The caller checks their contents."""

        def download() -> None:
            commit = revision
            for name in names:
                url = hf_hub_url(repo, name, revision=commit, endpoint=self.api.endpoint)
                found = self.api.get_hf_file_metadata(url=url, timeout=self._timeout)
                if found.size is None or found.size > max_bytes or not found.commit_hash:
                    raise Malformed(f"{name} in {repo} is larger than it can be")
                # Ask for the commit. Given a branch, the client returns stale files on an error.
                commit = found.commit_hash
                self.api.hf_hub_download(
                    repo, name, revision=commit, local_dir=folder, etag_timeout=self._timeout
                )
            shutil.rmtree(folder / ".cache", ignore_errors=True)

        await self._run(repo, download)

    async def forget(self, repo: str, tags: Iterable[str], files: Iterable[str]) -> None:
        """Delete tags and files, and squash the history so that their storage is freed."""

        def forget() -> None:
            for tag in tags:
                self.api.delete_tag(repo, tag=tag)
            if deletions := [CommitOperationDelete(name) for name in files]:
                self.api.create_commit(repo, deletions, commit_message="Remove old updates")
            self.api.super_squash_history(repo)

        await self._run(repo, forget)

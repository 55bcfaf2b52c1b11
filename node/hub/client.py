"""Pushes and downloads, each with a deadline on silence."""

import asyncio
import logging
import shutil
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import tenacity
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError

from node.failures.retries import failure_of, growing_pause
from node.hub import session
from node.hub.failures import NEW_TOKEN, sort_failure
from node.observe.secrecy import admit_token
from node.protocol.errors import ConfigError, Malformed, NeedsOperator, Refused
from node.proxies import spare_loopback

T = TypeVar("T")
WAITS = 3
"""How often one call waits out a rate limit, where its caller does not retry."""
_FIND_THE_DATA = (
    "Check the data set's name and revision, hub.data_endpoint or --data-hub, and that the token "
    "may read it."
)


class HubClient:
    """The `Hub` port, over huggingface_hub. Every failure becomes one of muster's errors."""

    def __init__(
        self, endpoint: str | None, token: str | None, timeout: float = 60, patient: bool = False
    ) -> None:
        """With an endpoint of its own, the token of `hf auth login` is never sent.

        A `patient` client waits out rate limits itself. That suits a command, while a daemon has
        other things to try in the meantime.
        """
        token = admit_token(token, "the Hub token")
        if not (token or endpoint) and (login := get_token()):
            # A clean one is left for the library to look up each time, since it may renew it.
            cleaned = admit_token(login, "HF_TOKEN, or the token of `hf auth login`,")
            token = cleaned if cleaned != login else None
        self.api = HfApi(endpoint, token or (False if endpoint else None))
        self.is_public = endpoint is None
        """Whether this is the Hub that transformers downloads from."""
        self._patient = patient
        self._created: set[str] = set()
        spare_loopback(self.api.endpoint)
        session.configure(timeout)

    async def _run(
        self, repo: str, work: Callable[[], T], essential: bool = False, folder: Path | None = None
    ) -> T:
        async def attempt() -> T:
            return await asyncio.to_thread(self._sorted, repo, work, essential, folder)

        policy = _as_the_hub_asks(WAITS if self._patient else 0)
        result: T = await tenacity.AsyncRetrying(sleep=asyncio.sleep, **policy)(attempt)
        return result

    def guarded(self, repo: str, work: Callable[[], T]) -> T:
        """Make a blocking call about the run's data, and wait out any rate limit on the way."""
        retrying = tenacity.Retrying(sleep=time.sleep, **_as_the_hub_asks(WAITS))
        try:
            result: T = retrying(self._sorted, repo, work, True, None)
        except NeedsOperator:
            raise
        except Refused as error:  # No other repo can stand in for it, so waiting will not help.
            raise NeedsOperator(str(error), _FIND_THE_DATA) from None
        return result

    def _sorted(self, repo: str, work: Callable[[], T], essential: bool, folder: Path | None) -> T:
        try:
            return work()
        except (ConfigError, Malformed, Refused):
            raise
        except Exception as error:  # noqa: BLE001  The client raises anything on a garbled reply.
            raise sort_failure(error, self.api.endpoint, repo, essential, folder) from None

    async def push(
        self,
        repo: str,
        files: Mapping[str, Path],
        message: str,
        tag: str | None = None,
        remove: Iterable[str] = (),
        private: bool = True,
    ) -> None:
        """Push the files as one commit, and then tag it.

        If `private`, a new repo is made private, and one that is public is refused. That is checked
        at every push, since anyone with access can change it. No repo's visibility is changed here.
        """

        def push() -> None:
            if repo not in self._created:
                self.api.create_repo(repo, private=private, exist_ok=True)
                self._created.add(repo)
            if private and not self.api.repo_info(repo).private:
                raise _is_public(repo)
            added = [CommitOperationAdd(name, path) for name, path in files.items()]
            operations: list[Any] = [*map(CommitOperationDelete, remove), *added]
            commit = self.api.create_commit(repo, operations, commit_message=message)
            if tag:
                self.api.create_tag(repo, tag=tag, revision=commit.oid)

        try:
            await self._run(repo, push, essential=True)
        except Refused:
            self._created.discard(repo)  # It may have been deleted since.
            raise

    async def is_private(self, repo: str, kind: str = "model") -> bool | None:
        """None if the repo does not exist, or is hidden from this token."""
        try:
            info = await self._run(repo, lambda: self.api.repo_info(repo, repo_type=kind))
        except NeedsOperator:
            raise
        except Refused:
            return None
        return bool(info.private)

    async def refuse_public(self, repo: str) -> None:
        """Raises now what a private push to this repo would raise later."""
        if await self.is_private(repo) is False:
            raise _is_public(repo)

    async def tags(self, repo: str) -> list[str]:
        """A repo's tags, or none if it does not exist."""
        try:
            refs = await self._run(repo, lambda: self.api.list_repo_refs(repo))
        except NeedsOperator:
            raise
        except Refused:
            return []
        return [tag.name for tag in refs.tags]

    async def may_write(self, repo: str) -> bool | None:
        """Whether the token may push there, or None if only creating the repo would tell.

        Raises NeedsOperator for a bad token.
        """
        if not (self.api.token or (self.api.token is None and get_token())):
            raise NeedsOperator("no Hub token is set", NEW_TOKEN)
        account = await self._run(repo, self.api.whoami, essential=True)

        def check() -> bool | None:
            try:
                self.api.auth_check(repo, write=True)
            except HfHubHTTPError as error:
                if error.response.status_code not in (401, 403, 404):
                    raise
                if error.response.status_code != 404:
                    return False
                owners = [account["name"], *(org["name"] for org in account.get("orgs", ()))]
                # A login through the browser has no access token, and so no role.
                role = ((account.get("auth") or {}).get("accessToken") or {}).get("role")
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
                found = self.api.get_hf_file_metadata(url=url)
                if found.size is None or found.size > max_bytes or not found.commit_hash:
                    raise Malformed(f"{name} in {repo} is larger than it can be")
                # Ask for the commit. Given a branch, the client returns stale files on an error.
                commit = found.commit_hash
                self.api.hf_hub_download(repo, name, revision=commit, local_dir=folder)
            shutil.rmtree(folder / ".cache", ignore_errors=True)

        await self._run(repo, download, folder=folder)

    async def forget(self, repo: str, tags: Iterable[str], files: Iterable[str]) -> None:
        """Delete tags and files, and squash the history so that their storage is freed."""

        def forget() -> None:
            for tag in tags:
                self.api.delete_tag(repo, tag=tag)
            if deletions := [CommitOperationDelete(name) for name in files]:
                self.api.create_commit(repo, deletions, commit_message="Remove old files")
            self.api.super_squash_history(repo)

        await self._run(repo, forget, essential=True)


def _is_public(repo: str) -> NeedsOperator:
    return NeedsOperator(
        f"the run is private, and anyone can read the repo {repo}, so nothing was pushed there",
        "Make that repo private on the Hub, or name a new one. If all that the run learns may be "
        "published, its owner can set `public = true` in the run spec.",
    )


def _as_the_hub_asks(waits: int) -> dict[str, Any]:
    """A policy for tenacity that tries again only where the Hub has said when to."""
    return {
        "retry": tenacity.retry_if_exception(lambda error: bool(getattr(error, "retry_after", 0))),
        "wait": growing_pause(0, 0),
        "stop": tenacity.stop_after_attempt(1 + waits),
        "before_sleep": lambda state: logging.getLogger(__name__).warning(failure_of(state)),
        "reraise": True,
    }

"""A data set repo, read by byte ranges. The calls block, and may come from several threads."""

import tenacity
from huggingface_hub import HfApi, RepoFile, get_session, hf_hub_url, hf_raise_for_status
from huggingface_hub.utils._headers import build_hf_headers

from node.data.groups import File
from node.hub.client import HubClient
from node.protocol.errors import Refused, Unavailable

_again_after_an_outage = tenacity.retry(
    retry=tenacity.retry_if_exception_type(Unavailable)
    & tenacity.retry_if_not_exception_type(Refused),
    wait=tenacity.wait_exponential(multiplier=0.5, exp_base=4),
    stop=tenacity.stop_after_attempt(4),
    reraise=True,
)


class DataSet:
    """The `Source` of a corpus: one data set on the Hub, at one revision."""

    def __init__(self, hub: HubClient, repo: str, revision: str) -> None:
        self._hub, self._repo, self._revision = hub, repo, revision
        self._api: HfApi = hub.api

    def commit(self) -> str:
        def resolve() -> str:
            return str(self._api.dataset_info(self._repo, revision=self._revision).sha)

        return self._hub.guarded(self._repo, resolve)

    def files(self) -> list[File]:
        def listing() -> list[File]:
            tree = self._api.list_repo_tree(
                self._repo, recursive=True, revision=self._revision, repo_type="dataset"
            )
            return [
                File(f.path, int(f.size), str(f.blob_id)) for f in tree if isinstance(f, RepoFile)
            ]

        return self._hub.guarded(self._repo, listing)

    @_again_after_an_outage
    def read(self, name: str, start: int, size: int) -> bytes:
        return self._hub.guarded(self._repo, lambda: self._range(name, start, size))

    def _range(self, name: str, start: int, size: int) -> bytes:
        where = {"revision": self._revision, "endpoint": self._api.endpoint}
        url = hf_hub_url(self._repo, name, repo_type="dataset", **where)
        headers = build_hf_headers(token=self._api.token)
        headers |= {"Range": f"bytes={start}-{start + size - 1}", "Accept-Encoding": "identity"}
        data = bytearray()
        with get_session().stream("GET", url, headers=headers, follow_redirects=True) as response:
            hf_raise_for_status(response)
            for chunk in response.iter_raw():
                data += chunk
                if len(data) > size:
                    break
        if len(data) != size:
            raise Unavailable(f"the Hub did not send the range of {name} that was asked for")
        return bytes(data)

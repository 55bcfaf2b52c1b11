"""The HTTP session that huggingface_hub and transformers share, with muster's timeout on it."""

import logging
from typing import Any

import httpx2
from huggingface_hub import constants, set_client_factory
from huggingface_hub.utils._http import hf_request_event_hook
from huggingface_hub.utils.tqdm import disable_progress_bars

from node.hub.failures import asked_wait
from node.protocol.errors import NeedsOperator, Unavailable, redacted


class _Session(httpx2.Client):
    """Raises where the library would sleep and retry, unseen, in a thread that nobody can stop."""

    def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        # Some of the library's calls ask for no timeout at all.
        request.extensions["timeout"] = self.timeout.as_dict()
        try:
            response = super().send(request, **options)
        except httpx2.TimeoutException:
            raise Unavailable(f"timed out after {self.timeout.read:g} s of silence") from None
        if response.status_code in (429, 503) and (seconds := asked_wait(response)):
            response.close()
            said = response.headers.get("X-Error-Message") or response.reason_phrase
            status = response.status_code
            raise Unavailable(f"{status} {said}; it asks for a pause of {seconds:.0f} s", seconds)
        return response


def _new_session(timeout: float) -> _Session:
    try:
        hooks = {"request": [hf_request_event_hook]}
        return _Session(event_hooks=hooks, follow_redirects=True, timeout=timeout)
    except ValueError as error:  # The proxy variables are all that it parses.
        remedy = "Begin all_proxy, https_proxy and http_proxy with http://, https:// or socks5h://."
        raise NeedsOperator(redacted(str(error)), remedy) from None


def configure(timeout: float) -> None:
    """Set up the library for this process."""
    set_client_factory(lambda: _new_session(timeout))
    disable_progress_bars()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    # Xet transfers bypass the session: they ignore its timeout, and buffer gigabytes. The Hub
    # serves and takes the same files over plain HTTP.
    constants.HF_HUB_DISABLE_XET = True
    constants.HF_HUB_DISABLE_TELEMETRY = True

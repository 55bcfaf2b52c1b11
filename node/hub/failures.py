"""Sorting what huggingface_hub raises into muster's errors, with the Hub's own reason."""

import re
import ssl
import time
from collections.abc import Iterator
from contextlib import suppress
from email.utils import parsedate_to_datetime
from pathlib import Path

import httpx2
from huggingface_hub import errors
from huggingface_hub.utils._http import parse_ratelimit_headers

from node.failures.machine import machine_fault
from node.observe.secrecy import masked
from node.protocol.errors import NeedsOperator, Refused, Unavailable, printable
from node.proxies import proxy_note

NEW_TOKEN = "Set hub.token or MUSTER_HUB__TOKEN to a valid token, or run `hf auth login`."
_FREE_STORAGE = (
    "Free storage on the Hub or buy more. "
    "hub.keep_checkpoints, with hub.keep_aggregates = false, bounds what is kept."
)
_SETUP_FAULTS: dict[type[BaseException], str] = {
    errors.OfflineModeIsEnabled: "Unset HF_HUB_OFFLINE.",
    errors.EgressLimitError: "Use the token of an account that has download allowance left.",
    ssl.SSLCertVerificationError: "Check this machine's clock and certificates, and SSL_CERT_FILE.",
    ImportError: "Unset all_proxy, or name an http:// proxy.",  # httpx has no SOCKS of its own.
}


def asked_wait(response: httpx2.Response) -> float:
    """The seconds for which a reply asks us to wait, or 0."""
    limit, after = (
        parse_ratelimit_headers(response.headers),
        response.headers.get("Retry-After", ""),
    )
    if limit and not limit.remaining:
        return min(limit.reset_in_seconds, 10**9) + 1
    if re.fullmatch(r"\d{1,9}(\.\d+)?", after):
        return float(after)
    with suppress(ValueError, OverflowError):
        return max(0, parsedate_to_datetime(after).timestamp() - time.time())
    return 0


def sort_failure(
    error: Exception, endpoint: str, repo: str, essential: bool, folder: Path | None = None
) -> Unavailable:
    """muster's error for a call that failed.

    A repo is `essential` if no other can stand in for it: our own, or the run's data. That a peer's
    repo is closed to us is nothing for the operator to mend. `folder` is where the call wrote.
    """
    causes = list(_causes(error))

    def told(reason: object) -> str:
        words = printable(masked(str(reason)), 300) or type(reason).__name__
        return masked(f"Hub repo {repo} at {endpoint}{proxy_note(endpoint)}: {words}")

    on_the_wire = any(isinstance(cause, httpx2.TransportError) for cause in causes)
    for cause in causes:
        if isinstance(cause, Unavailable):
            return Unavailable(told(cause), cause.retry_after)
        if not on_the_wire and (fault := machine_fault(cause, folder)):
            return fault
        for kind, remedy in _SETUP_FAULTS.items():
            if isinstance(cause, kind):
                return NeedsOperator(told(_reason(cause)), remedy)
        if isinstance(cause, errors.HFValidationError):
            return Refused(told(cause))
        if isinstance(cause, errors.HfHubHTTPError):
            if not _is_refusal(cause, endpoint):
                return Unavailable(told(_reason(cause)), asked_wait(cause.response))
            if remedy_for_refusal := _remedy(cause, repo, essential):
                return NeedsOperator(told(_reason(cause)), remedy_for_refusal)
            return Refused(told(_reason(cause)))
    return Unavailable(told(causes[-1] if str(causes[-1]) else error))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error and those behind it. The library wraps the one that tells what happened."""
    while error:
        yield error
        error = error.__cause__ if error.__suppress_context__ else error.__context__


def _reason(error: BaseException) -> str:
    if not isinstance(error, errors.HfHubHTTPError):
        return str(error)
    status = error.response.status_code
    said = error.server_message or error.response.headers.get("X-Error-Code") or ""
    if not said or said.startswith(f"{status}: "):
        said = _UNEXPLAINED.get(status) or error.response.reason_phrase
    return f"{status} {said}"


_UNEXPLAINED = {401: "the repo is private or absent, or the token is not valid"}


def _is_refusal(error: errors.HfHubHTTPError, endpoint: str) -> bool:
    """Whether the Hub itself said no. Its CDN and its file stores also answer 403, in passing."""
    response = error.response
    status, url, hub = response.status_code, response.url, httpx2.URL(endpoint)
    if not 400 <= status < 500 or status in (408, 409, 412, 425, 429):
        return False
    if (url.host, url.port) != (hub.host, hub.port):
        return False
    kind = response.headers.get("Content-Type", "")
    explained = "json" in kind or {"x-error-message", "x-error-code"} & response.headers.keys()
    from_api = "/api/" in url.path or response.request.method == "POST"
    return status != 403 or bool(explained) or (from_api and "ml" not in kind)


def _remedy(error: errors.HfHubHTTPError, repo: str, essential: bool) -> str | None:
    """What the operator can do about a refusal, if it is theirs to mend."""
    status, said = error.response.status_code, (error.server_message or "").lower()
    if status == 407:
        return "Put the proxy's login into its variable."
    if status == 401 and ("credentials" in said or "expired" in said):
        return NEW_TOKEN
    if not essential or status == 404:
        return None
    if isinstance(error, errors.GatedRepoError):
        return f"Accept the terms on the Hub page of {repo}, and set the token of that account."
    if re.search("storage|quota", said) or status == 402:
        return _FREE_STORAGE
    if status in (401, 403):
        return f"Check the name, and use a token that has access to {repo}. {NEW_TOKEN}"
    return "Correct what the Hub objects to."

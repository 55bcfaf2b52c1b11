"""Errors by whose problem they are. Each message says what happened, in one line.

An adapter sorts each failure of the outside world once, and keeps the other side's own reason:
`NeedsOperator` if no amount of waiting will cure it, and otherwise `Unavailable`.
"""

import re
from collections.abc import Iterable

LONGEST_WAIT = 3600
"""The most seconds for which a server's request to wait is honoured."""
_INVITE = re.compile(r"(?i)muster\d[a-z2-7]{20,}|\b(?=[a-z]*[2-7])[a-z2-7]{70,}")
"""An invite, or a long part of one."""


class MusterError(Exception):
    """A failure that an operator can read without a traceback."""


class ConfigError(MusterError):
    """The operator's files or settings are wrong. Starting again will not help."""


class Malformed(MusterError):
    """Bytes from a peer, the chain or the Hub break the protocol."""


class Outdated(Malformed):
    """The bytes are in a format newer than this muster."""


class Unavailable(MusterError):
    """A peer, the chain or the Hub did not answer, or refused. It may work later."""

    def __init__(self, message: str = "", retry_after: float = 0) -> None:
        """`retry_after` is the number of seconds for which the other side asked us to wait."""
        super().__init__(message)
        self.retry_after = min(retry_after, LONGEST_WAIT) if retry_after > 0 else 0


class Refused(Unavailable):
    """The other side answered, and the answer was no."""


class NeedsOperator(Refused):
    """A refusal that lasts until the operator acts, such as a revoked token or full storage.

    It ends a command, or a daemon that is starting, with exit code 78. A running daemon raises an
    alert and keeps trying, since the rest of its work may be unharmed.
    """

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause.rstrip('. ')}. {remedy}")
        self.cause, self.remedy = cause, remedy


class Pruned(Unavailable):
    """The chain no longer holds the state of that block."""


def printable(text: object, limit: int = 300) -> str:
    """One bounded line without control characters, for text that a stranger may have chosen."""
    line = "".join(c if c.isprintable() else " " for c in str(text)[: limit + 1]).strip()
    return line if len(line) <= limit else line[:limit] + "..."


def redacted(text: str, secrets: Iterable[str] = ()) -> str:
    """The text without these secrets, and without the parts of a URL that can carry a key."""
    for value in secrets:
        text = text.replace(value, "***")
    text = re.sub(r"\bhf_[A-Za-z0-9]{20,}", "***", text)  # A Hub token, typed in the wrong place.
    text = _INVITE.sub("***", text)
    text = re.sub(r"(?<=://)[^\s/]*@", "***@", text)
    return re.sub(
        r"(?i)(\bwss?://[^\s/?]+/|://[^\s?]{1,2000}\?)[^\s'\"]*[^\s'\":;,]", r"\1***", text
    )

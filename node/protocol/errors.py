"""Errors by whose problem they are. Each message says what happened, in one line."""

import re
from collections.abc import Iterable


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


class Refused(Unavailable):
    """The other side answered, and the answer was no."""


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
    text = re.sub(r"(?<=://)[^\s/]*@", "***@", text)
    return re.sub(
        r"(?i)(\bwss?://[^\s/?]+/|://[^\s?]{1,2000}\?)[^\s'\"]*[^\s'\":;,]", r"\1***", text
    )

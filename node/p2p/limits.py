"""How much one peer may ask of a node. p2pd itself has no limits."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from node.protocol.errors import Refused

STREAMS_PER_PEER = 32
STREAMS_IN_ALL = 1024
CALLS_PER_SECOND = 2000


@dataclass
class _Use:
    streams: int = 0
    second: int = 0
    calls: int = 0


class Limits:
    """Refuses incoming calls beyond the limits on open streams and on calls a second."""

    def __init__(self) -> None:
        self._peers: dict[str, _Use] = {}
        self._streams = 0

    @contextmanager
    def stream(self, peer: str, now: float) -> Iterator[None]:
        if peer not in self._peers:
            self._peers = {
                p: u for p, u in self._peers.items() if u.streams or u.second >= int(now)
            }
        use = self._peers.setdefault(peer, _Use())
        use.calls = use.calls + 1 if use.second == int(now) else 1
        use.second = int(now)
        crowded = use.streams >= STREAMS_PER_PEER or self._streams >= STREAMS_IN_ALL
        if crowded or use.calls > CALLS_PER_SECOND:
            raise Refused("too many calls")
        use.streams += 1
        self._streams += 1
        try:
            yield
        finally:
            use.streams -= 1
            self._streams -= 1


class Pace:
    """Keeps this node's own calls within its peers' limit, wherever their seconds begin."""

    def __init__(self) -> None:
        self._second, self._calls = 0, Counter[str]()

    def pause(self, peer: str, now: float) -> float:
        """The seconds to wait before asking again, or 0 if the call may go."""
        if int(now) != self._second:
            self._second, self._calls = int(now), Counter()
        if self._calls[peer] >= CALLS_PER_SECOND // 2 - STREAMS_PER_PEER:
            return self._second + 1 - now
        self._calls[peer] += 1
        return 0

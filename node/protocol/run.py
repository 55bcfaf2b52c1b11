"""A run: its id, and the one place that says which rules and deadlines hold in a round."""

from dataclasses import dataclass

from node.protocol import formats
from node.protocol.errors import Malformed, Outdated
from node.protocol.rules import Rules
from node.protocol.schedule import Round
from node.protocol.spec import NEWEST_PROTOCOL, RunSpec
from node.protocol.v1.rules import Protocol1
from node.protocol.v2.rules import Protocol2
from node.protocol.wire import Versioned, canonical, digest_of, parse

_PROTOCOLS: dict[int, type[Rules]] = {1: Protocol1, 2: Protocol2}


class _Versions(Versioned):
    protocol: int = 1


@dataclass(frozen=True)
class Run:
    """A published run spec. Its id hashes the published bytes, so new defaults cannot rename it."""

    spec: RunSpec
    """The spec as published. Nodes read from it only what is fixed for the whole run, such as the
    model and the subnet. For all else they ask `rules` and `round` each time."""
    id: str
    raw: bytes

    @classmethod
    def seal(cls, spec: RunSpec) -> "Run":
        # With a newer format, release 1 says that it must upgrade, and not that the spec is broken.
        version = 1 if spec.protocol == 1 else 2
        return cls.read(canonical(spec.model_copy(update={"format": version})))

    @classmethod
    def read(cls, raw: bytes, expected: str | None = None) -> "Run":
        if expected not in (None, digest_of(raw)):
            raise Malformed(f"the run spec is that of run {digest_of(raw)}, not of {expected}")
        versions = parse(_Versions, raw)
        formats.RUN_SPEC.require(versions.format, "the run spec")
        if versions.protocol > NEWEST_PROTOCOL:
            raise Outdated(
                f"the run uses protocol {versions.protocol}: "
                f"the node that knows only up to protocol {NEWEST_PROTOCOL} must upgrade"
            )
        return cls(parse(RunSpec, raw), digest_of(raw), raw)

    def rules(self, round_number: int) -> Rules:
        return _PROTOCOLS[self.spec.protocol](self.spec, round_number)

    def round(self, number: int) -> Round:
        return self.spec.schedule.round(number)

    def round_at(self, block: int) -> Round:
        """The first round whose tally comes after this block."""
        return self.spec.schedule.round_at(block)

    def ends_by(self, round_number: int) -> bool:
        """Whether any record of this round is the run's last. If not, `Head.final` can tell."""
        return not self.rules(round_number).waits and round_number >= self.spec.rounds


def tag(run_id: str, round_number: int, step: int = 0) -> str:
    """A checkpoint's name on the Hub. `step` counts a miner's own steps past that round's state."""
    return f"{run_id[:12]}.{round_number}.{step}"

"""A run: its id, and the one place that says which rules and deadlines hold in a round."""

from bisect import bisect_right
from dataclasses import dataclass, field
from functools import lru_cache

from node.protocol import formats
from node.protocol.amendments import Amendments
from node.protocol.errors import Malformed, Outdated
from node.protocol.rules import Rules
from node.protocol.rules2 import Protocol2
from node.protocol.schedule import Round
from node.protocol.spec import NEWEST_PROTOCOL, RunSpec
from node.protocol.timeline import Stage, stages_of
from node.protocol.v1.rules import Protocol1
from node.protocol.wire import Versioned, canonical, digest_of, parse

_PROTOCOLS: dict[int, type[Rules]] = {1: Protocol1, 2: Protocol2}


class _Versions(Versioned):
    protocol: int = 1


@lru_cache(maxsize=16)
def _stages(raw: bytes, amendments: Amendments) -> tuple[Stage, ...]:
    return stages_of(parse(RunSpec, raw), amendments)


@dataclass
class Run:
    """A published run spec, and the amendments to it that are known.

    Its id hashes the published bytes, so neither new defaults nor amendments can rename it.
    """

    spec: RunSpec
    """The spec as published. Nodes read from it only what is fixed for the whole run, such as the
    model and the subnet. For all else they ask `rules` and `round` each time."""
    id: str
    raw: bytes
    amendments: Amendments = ()
    stages: tuple[Stage, ...] = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        amended = _stages(self.raw, self.amendments) if self.amendments else None
        self.stages = amended or (Stage(1, self.spec),)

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

    def amended(self, amendments: Amendments) -> "Run":
        """A copy with just these amendments. `adoption.py` checks who has signed them."""
        return Run(self.spec, self.id, self.raw, amendments)

    def take_over(self, amended: "Run") -> None:
        """Change in place, for all the parts of a node that share this object."""
        self.amendments, self.stages = amended.amendments, amended.stages

    def stage(self, round_number: int) -> Stage:
        return self.stages[bisect_right(self.stages, round_number, 1, key=lambda s: s.first) - 1]

    def rules(self, round_number: int) -> Rules:
        return _PROTOCOLS[self.spec.protocol](self.stage(round_number).spec, round_number)

    def round(self, number: int) -> Round:
        return self.stage(number).spec.schedule.round(number)

    def round_at(self, block: int) -> Round:
        """The first round whose tally comes after this block."""
        stage = self.stages[bisect_right(self.stages, block, 1, key=lambda s: s.opens) - 1]
        return stage.spec.schedule.round_at(block)

    def is_over(self, round_number: int, progress: int) -> bool:
        """Whether a record of this round, with this progress, is the last.

        A run whose rounds are used up goes on if an adopted amendment will extend it.
        """
        now = self.stage(round_number)
        lengths = (stage.spec.rounds for stage in self.stages if stage.first >= now.first)
        return now.spec.ended or progress >= max(lengths)

    def ends_by(self, round_number: int) -> bool:
        """Whether any record of this round is the run's last. If not, `Head.final` can tell."""
        return not self.rules(round_number).waits and round_number >= self.spec.rounds


def tag(run_id: str, round_number: int, step: int = 0) -> str:
    """A checkpoint's name on the Hub. `step` counts a miner's own steps past that round's state."""
    return f"{run_id[:12]}.{round_number}.{step}"

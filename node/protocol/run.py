"""A run: its id, and the one place that says which settings and deadlines hold in a round."""

from bisect import bisect_right
from dataclasses import dataclass, field
from functools import lru_cache

from node.protocol import formats
from node.protocol.amendments import Amendments
from node.protocol.errors import Malformed, NeedsOperator, Outdated
from node.protocol.schedule import Round
from node.protocol.sizing import Course, Sizings
from node.protocol.spec import PROTOCOL, RunSpec
from node.protocol.timeline import Stage, stages_of
from node.protocol.wire import Versioned, canonical, digest_of, parse


class _Versions(Versioned):
    protocol: int = PROTOCOL


@lru_cache(maxsize=16)
def _stages(raw: bytes, course: Course) -> tuple[Stage, ...]:
    return stages_of(parse(RunSpec, raw), course)


@dataclass
class Run:
    """A published run spec, and the amendments and sizings that are known.

    Its id hashes the published bytes, so neither new defaults nor amendments can rename it.
    """

    spec: RunSpec
    """The spec as published. Nodes read from it only what is fixed for the whole run, such as the
    model and the subnet. For all else they ask `spec_in` and `round` each time."""
    id: str
    raw: bytes
    course: Course = field(default_factory=Course)
    stages: tuple[Stage, ...] = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        changed = self.course.length
        self.stages = _stages(self.raw, self.course) if changed else (Stage(1, self.spec),)

    @property
    def amendments(self) -> Amendments:
        return self.course.amendments

    @property
    def sizings(self) -> Sizings:
        return self.course.sizings

    @classmethod
    def seal(cls, spec: RunSpec) -> "Run":
        return cls.read(canonical(spec.model_copy(update={"format": formats.RUN_SPEC.newest})))

    @classmethod
    def read(cls, raw: bytes) -> "Run":
        versions = parse(_Versions, raw)
        formats.RUN_SPEC.require(versions.format, "the run spec")
        if versions.protocol > PROTOCOL:
            raise Outdated(
                f"the run uses protocol {versions.protocol}: "
                f"the node that knows only up to protocol {PROTOCOL} must upgrade"
            )
        return cls(parse(RunSpec, raw), digest_of(raw), raw)

    @property
    def is_current(self) -> bool:
        """False for a run of an earlier protocol, which can be read and migrated but not played."""
        return self.spec.protocol == PROTOCOL

    @property
    def is_private(self) -> bool:
        """A model keeps what it has learned, so dropping a private source does not end this."""
        return not self.stages[-1].spec.public and any(s.spec.is_private for s in self.stages)

    def on(self, course: Course) -> "Run":
        """A copy that has taken just this course. `adoption.py` checks the owner's signatures."""
        return Run(self.spec, self.id, self.raw, course)

    def amended(self, amendments: Amendments) -> "Run":
        return self.on(self.course._replace(amendments=amendments))

    def take_over(self, changed: "Run") -> None:
        """Change in place, for all the parts of a node that share this object."""
        self.course, self.stages = changed.course, changed.stages

    def stage(self, round_number: int) -> Stage:
        return self.stages[bisect_right(self.stages, round_number, 1, key=lambda s: s.first) - 1]

    def spec_in(self, round_number: int) -> RunSpec:
        """The settings that hold in this round."""
        return self.stage(round_number).spec

    def round(self, number: int) -> Round:
        return self.stage(number).spec.schedule.round(number)

    def round_at(self, block: int) -> Round:
        """The first round whose tally comes after this block."""
        stage = self.stages[bisect_right(self.stages, block, 1, key=lambda s: s.opens) - 1]
        return stage.spec.schedule.round_at(block)

    def rests(self, round_number: int, progress: int) -> bool:
        """Whether nobody trains: the run is paused or ended, or its rounds are used up."""
        spec = self.spec_in(round_number)
        return spec.paused or spec.ended or progress >= spec.rounds

    def is_over(self, round_number: int, progress: int) -> bool:
        """Whether no training is to come, as of this round and this progress.

        A run whose rounds are used up goes on if an adopted amendment will extend it.
        """
        now = self.stage(round_number)
        lengths = (stage.spec.rounds for stage in self.stages if stage.first >= now.first)
        return now.spec.ended or progress >= max(lengths)


def must_migrate(run: Run) -> NeedsOperator:
    """What to tell an operator whose run is not `is_current`."""
    protocol = run.spec.protocol
    cause = f"run {run.id[:12]} uses protocol {protocol}, and this muster plays only {PROTOCOL}"
    remedy = (
        "Its owner carries it on with `muster migrate --config FILE`, and its nodes then follow."
        if run.spec.owner
        else "Stop its nodes, carry it on with `muster migrate --config FILE` on one validator, "
        "and put the [run] that this prints into the other nodes' configs."
    )
    return NeedsOperator(cause, remedy)


def require_id(raw: bytes, expected: str | None) -> None:
    if expected not in (None, digest_of(raw)):
        raise Malformed(f"the run spec is that of run {digest_of(raw)}, not of {expected}")


def tag(run_id: str, round_number: int, step: int = 0) -> str:
    """A checkpoint's name on the Hub. `step` counts a miner's own steps past that round's state."""
    return f"{run_id[:12]}.{round_number}.{step}"

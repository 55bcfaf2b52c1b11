"""The run spec: all that the nodes of a run must agree on."""

import re
from collections.abc import Iterable
from math import cos, pi
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from node.protocol.carried import Carried
from node.protocol.commitment import REPO_PATTERN
from node.protocol.formats import RUN_SPEC
from node.protocol.schedule import Schedule
from node.protocol.wire import (
    Count,
    Digest,
    Hotkey,
    Model,
    absent_unless_set,
)

FileName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}$")]
BYTES = "bytes"
"""The name of the tokenizer whose tokens are the bytes of the text."""
RAO_PER_TAO = 10**9
MOST_DEFAULT_SAMPLES = 256
PROTOCOL = 3
"""The number of the rules that this code plays by. Earlier runs reach them by `muster migrate`."""


class ModelSpec(Model):
    """The starting model: a config for fresh weights, or a pretrained one."""

    config: dict[str, Any] | str | None = None
    pretrained: str | None = None
    revision: str | None = None
    tokenizer: str | None = None

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer or self.pretrained or BYTES

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.config is None) == (self.pretrained is None):
            raise ValueError("give either config (fresh weights) or pretrained")
        return self


Format = Literal["text", "json", "csv", "parquet"]
MAX_SOURCES = 32
SourceName = Annotated[str, Field(pattern=r"^\w[\w.-]{0,39}$")]
SourceLosses = Annotated[dict[SourceName, Count], Field(max_length=MAX_SOURCES)]
"""The held-out loss of each source of a mix, in millionths of a nat."""


class Origin(Model):
    """Where some data is, and how its files are read."""

    path: str | None = None
    repo: str | None = Field(None, pattern=r"^\w[\w.-]*/\w[\w.-]*$")
    revision: str | None = None
    include: tuple[str, ...] = ("*",)
    exclude: tuple[str, ...] = absent_unless_set(())
    format: Format | None = absent_unless_set()
    """Of every file. By default, each file's name tells."""
    quoted: bool = absent_unless_set(True)
    """Whether quotes in a table enclose cells, or are part of the text."""
    column: str | None = None
    """By default, a row's chat is taken, or else its `text`."""
    prompt: str | None = absent_unless_set()
    """A column of questions, which makes each row a chat with `column` as the answer."""
    loss: Literal["assistant", "all"] = absent_unless_set("assistant")
    """What is learned of a chat."""
    group_sequences: int | None = Field(None, ge=1)
    digest: Digest | None = absent_unless_set()
    """`muster genesis` pins the tokens here."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.path and self.repo:
            raise ValueError("give either path (local files) or repo (a data set on the Hub)")
        return self


def _name_of_its_files(fields: dict[str, Any]) -> str:
    place = str(fields.get("path") or fields.get("repo") or "")
    words = re.findall(r"[\w-]+", re.split(r"[/\\]", place.rstrip("/\\"))[-1].split(".")[0])
    return "-".join(words).strip("-")[:40] or "data"


class SourceSpec(Origin):
    """One source of a mix. As published, `path` is only the name of its file or folder."""

    name: SourceName = Field(default_factory=_name_of_its_files)
    weight: float = Field(1.0, ge=0, le=1e12)
    """Its share of the sequences is in proportion to this. At 0, it is only measured."""
    held_out: int | None = Field(None, ge=1)
    withheld: tuple[Count, ...] = absent_unless_set(())
    """`muster genesis` pins the keys of its documents that another source holds out."""


class DataSpec(Origin):
    """The run's data, as one source or as a mix, and how it is cut into sequences."""

    sources: tuple[SourceSpec, ...] = absent_unless_set(())
    sequence_length: int = Field(128, ge=8)
    held_out: int = Field(512, ge=1)

    @property
    def mix(self) -> tuple[SourceSpec, ...]:
        """The sources. A spec that lists none is a mix of one."""
        own = {key: getattr(self, key) for key in Origin.model_fields}
        return self.sources or (SourceSpec(name="data", **own),)

    @property
    def is_local(self) -> bool:
        """Whether a node needs a copy of some files."""
        return not all(source.repo for source in self.sources or (self,))

    def keys_set(self, keys: Iterable[str]) -> list[str]:
        return [key for key in keys if getattr(self, key) != DataSpec.model_fields[key].default]

    @model_validator(mode="after")
    def _sources_make_a_mix(self) -> Self:
        if not self.sources:
            return self
        if len(self.sources) > MAX_SOURCES:
            raise ValueError(f"a mix can have at most {MAX_SOURCES} sources")
        keys = [key for key in Origin.model_fields if (key, self.column) != ("column", "text")]
        if stray := self.keys_set(keys):
            raise ValueError(f"with sources, set {stray[0]} in each source that needs it")
        names = [source.name.casefold() for source in self.sources]
        for source in self.sources:
            if not (source.path or source.repo):
                raise ValueError(f"the source {source.name} needs a path or a repo")
            if names.count(source.name.casefold()) > 1:
                raise ValueError(f"two sources are named {source.name}: give each its own name")
        if not any(source.weight for source in self.sources):
            raise ValueError("at least one source needs a weight above 0")
        return self


class LoraSpec(Model):
    """The adapters that are trained in place of the whole model."""

    rank: int = Field(16, ge=1, le=4096)
    alpha: int = Field(32, ge=1)
    modules: tuple[str, ...] = ()
    """If this is empty, peft chooses for the architecture: the query and value projections."""


def bounded_batch(batch: int, least: int | None, most: int | None) -> int:
    return min(max(batch, least or 1), most or 100_000)


def _default_batch(fields: dict[str, Any]) -> int:
    return bounded_batch(4, fields["min_batch_size"], fields["max_batch_size"])


class TrainingSpec(Model):
    """How a miner trains within a round. A new run derives most of these: see `defaults.py`."""

    inner_steps: int = Field(15, ge=1, le=100_000)
    min_batch_size: Annotated[int, Field(ge=1, le=100_000)] | None = absent_unless_set()
    max_batch_size: Annotated[int, Field(ge=1, le=100_000)] | None = absent_unless_set()
    """Within these bounds, each miner sizes its batches so that its steps fill the round."""
    batch_size: int = Field(default_factory=_default_batch, ge=1, le=100_000)
    swarm_batch_tokens: Annotated[int, Field(ge=1, le=10**18)] | None = absent_unless_set()
    """If set, a round's steps follow the swarm's speed, so that one step has about these tokens."""
    optimizer: Literal["muon", "adamw"] = "muon"
    learning_rate: float = Field(6e-3, gt=0)
    warmup_steps: int = Field(20, ge=0)
    final_fraction: float = Field(0.1, ge=0, le=1)
    decay_rounds: Annotated[int, Field(ge=0)] | None = absent_unless_set()
    """If set, the rate is stable until this many rounds before the end, and then falls in a line.
    Unlike the cosine, that lets a run be extended without a jump in its rate."""
    weight_decay: float = Field(0.1, ge=0)
    gradient_clip: float = Field(1.0, gt=0)
    overlap_steps: int = Field(default_factory=lambda fields: fields["inner_steps"] // 5, ge=0)
    """Of the next update's steps, those taken while a round is decided."""
    carry_rounds: int = Field(3, ge=2, le=16)

    @model_validator(mode="after")
    def _overlap_fits(self) -> Self:
        if self.overlap_steps > self.inner_steps:
            raise ValueError("overlap_steps cannot exceed inner_steps")
        return self

    @model_validator(mode="after")
    def _batch_is_within_bounds(self) -> Self:
        if self.batch_size not in self.batch_sizes:
            raise ValueError("batch_size must lie between min_batch_size and max_batch_size")
        if self.swarm_batch_tokens and len(self.batch_sizes) == 1:
            raise ValueError("swarm_batch_tokens needs a min_batch_size or a max_batch_size")
        return self

    @property
    def batch_sizes(self) -> range:
        least, most = self.min_batch_size or self.batch_size, self.max_batch_size or self.batch_size
        return range(least, most + 1)

    def allowance(self, rounds_since_parent: int) -> int:
        """The most steps that an update may claim. Void rounds add theirs."""
        return self.inner_steps * min(rounds_since_parent, self.carry_rounds)

    def rate(self, step: int, rounds: int) -> float:
        """Linear warm-up, and then down to `final_fraction`."""
        if step < self.warmup_steps:
            return self.learning_rate * (step + 1) / self.warmup_steps
        done = (step - self.warmup_steps) / max(1, rounds * self.inner_steps - self.warmup_steps)
        height = (1 + cos(pi * min(1, done))) / 2
        if self.decay_rounds is not None:
            left, decay = rounds * self.inner_steps - step, self.decay_rounds * self.inner_steps
            height = min(1, max(0, left) / decay) if decay else 1
        return self.learning_rate * (self.final_fraction + (1 - self.final_fraction) * height)


class ExchangeSpec(Model):
    """How updates are encoded, and how their aggregate moves the agreed weights."""

    codec: Literal["2bit", "thin", "fp32"] = "2bit"
    piece_size: int = Field(1 << 20, ge=256, le=1 << 22, multiple_of=256)
    error_decay: float = Field(0.7, ge=0, le=1)
    outer_learning_rate: float = Field(1.0, gt=0, le=10)
    outer_momentum: float = Field(0.6, ge=0, lt=1)
    thin_width: int = Field(4, ge=1, le=1024)

    @model_validator(mode="before")
    @classmethod
    def _thin_defaults(cls, values: Any) -> Any:
        thin = isinstance(values, dict) and values.get("codec") == "thin"
        return {"error_decay": 0.5, "outer_learning_rate": 0.8} | values if thin else values


class ScoringSpec(Model):
    """How updates are judged, paid and punished."""

    max_updates: int = Field(256, ge=1)
    min_miners: Annotated[int, Field(ge=1)] = absent_unless_set(1)
    """With fewer well-formed updates than this, a round judges none, and the run waits."""
    samples: int = Field(48, ge=8, le=4096)
    grace_rounds: int = Field(5, ge=0)
    """For so many rounds at the start, no node warns that nobody is paid."""
    clip_ratio: float = Field(1.5, ge=1, le=100)
    harm_margin: float = Field(0.01, ge=0)
    max_loss_rise: float = Field(0.1, ge=0)
    strikes: int = Field(3, ge=1)
    ban_rounds: int = Field(20, ge=1, le=1_000_000)
    average_rounds: int = Field(10, ge=1)
    trusted: tuple[Hotkey, ...] = absent_unless_set(())
    """Hotkeys that are credited with what they claim. Form, clipping and harm are still checked."""
    test_work: bool = absent_unless_set(True)
    """If not, every hotkey is trusted. `muster genesis` turns it off where no proof could work."""

    def trusts(self, hotkey: str) -> bool:
        return not self.test_work or hotkey in self.trusted


class ValidatorSpec(Model):
    """Who may validate, and how much stake it takes to decide a round."""

    first: tuple[Hotkey, ...] = Field(min_length=1)
    allowed: tuple[Hotkey, ...] = ()
    min_stake: float = Field(0, ge=0)
    min_deciding_stake: float = Field(0, ge=0)
    active_rounds: int = Field(4, ge=1)

    @model_validator(mode="after")
    def _first_are_allowed(self) -> Self:
        if self.allowed and not set(self.first) <= set(self.allowed):
            raise ValueError("every hotkey in first must also be in allowed")
        return self


class Recipe(Model):
    """A run spec as its owner writes it."""

    protocol: int = PROTOCOL
    name: str = Field(pattern=r"^\w[\w .-]{0,63}$")
    netuid: int = Field(ge=0, lt=2**16)
    rounds: int = Field(ge=1, lt=2**31)
    seed: int = Field(0, ge=0, lt=2**63)
    checkpoint_every: int = Field(10, ge=1)
    shard_mb: int = Field(2000, ge=1)
    owner: Hotkey | None = absent_unless_set()
    """The hotkey that may amend the run. Without one, nothing can change."""
    paused: bool = absent_unless_set(False)
    ended: bool = absent_unless_set(False)
    blocked: tuple[Hotkey, ...] = absent_unless_set(())
    """Hotkeys that may neither train nor validate."""
    public: bool | None = absent_unless_set()
    """Whether anyone may read what the run learns. If it is not set, the data decides."""
    model: ModelSpec
    lora: LoraSpec | None = None
    data: DataSpec = DataSpec()
    training: TrainingSpec = TrainingSpec()
    exchange: ExchangeSpec = ExchangeSpec()
    scoring: ScoringSpec = Field(ScoringSpec(), validate_default=True)
    schedule: Schedule = Field(Schedule(), validate_default=True)
    validators: ValidatorSpec

    @model_validator(mode="after")
    def _adapters_have_a_base(self) -> Self:
        if self.lora and not self.model.pretrained:
            raise ValueError("lora needs model.pretrained")
        return self

    @field_validator("protocol")
    @classmethod
    def _is_known(cls, protocol: int) -> int:
        """An owner's file may still name an earlier one, but makes a run of the present one."""
        if not 1 <= protocol <= PROTOCOL:
            raise ValueError(f"this muster makes only runs of protocol {PROTOCOL}: remove the key")
        return protocol if issubclass(cls, RunSpec) else PROTOCOL

    @field_validator("schedule")
    @classmethod
    def _has_every_phase(cls, schedule: Schedule) -> Schedule:
        return schedule.with_default_phases()

    @field_validator("scoring")
    @classmethod
    def _samples_suit_the_round(cls, scoring: ScoringSpec, info: ValidationInfo) -> ScoringSpec:
        """The more sequences an update holds, the less each stands out, least in a thin one."""
        if "samples" in scoring.model_fields_set or not (training := info.data.get("training")):
            return scoring
        samples = max(ScoringSpec().samples, training.inner_steps * training.batch_size // 4)
        if getattr(info.data.get("exchange"), "codec", None) == "thin":
            samples *= 4
        # It stays unset, so that it also follows steps and batches that are derived later.
        values: dict[str, Any] = dict(scoring) | {"samples": min(samples, MOST_DEFAULT_SAMPLES)}
        return ScoringSpec.model_construct(scoring.model_fields_set, **values)

    @model_validator(mode="after")
    def _can_be_steered(self) -> Self:
        if (self.paused or self.ended) and not self.owner:
            raise ValueError("paused and ended need an owner")
        if both := set(self.blocked) & set(self.validators.first):
            raise ValueError(f"{min(both)} is both blocked and in validators.first")
        return self

    @property
    def is_private(self) -> bool:
        return self.data.is_local if self.public is None else not self.public

    @property
    def step_tokens(self) -> int:
        return self.training.batch_size * self.data.sequence_length

    @property
    def hotkey_lists(self) -> dict[str, tuple[str, ...]]:
        """Every hotkey that the spec names, by its key."""
        return {
            "owner": (self.owner,) if self.owner else (),
            "blocked": self.blocked,
            "scoring.trusted": self.scoring.trusted,
            "validators.first": self.validators.first,
            "validators.allowed": self.validators.allowed,
        }

    def is_checkpoint(self, progress: int) -> bool:
        """Whether the state is published after this many of the run's `rounds`."""
        return progress % self.checkpoint_every == 0 or progress >= self.rounds


class Genesis(Model):
    """The starting checkpoint and the data, which `muster genesis` pins by their digests."""

    repo: str = Field(pattern=REPO_PATTERN)
    state: Digest
    loss: Count
    source_losses: SourceLosses = absent_unless_set({})
    parameters: Count
    """The number of trained parameters. `frozen` counts those of a LoRA run's base model."""
    frozen: Count = 0
    weights: tuple[FileName, ...] = ("model.safetensors",)
    base: dict[FileName, Digest] = Field(default_factory=dict)
    """The base model's files, which only the starting checkpoint holds, in `base/`."""
    buffers: tuple[str, ...]
    """Tensors of the weights file that are not trained."""
    buffers_digest: Digest
    config: Digest
    files: dict[FileName, Digest]
    """What every checkpoint repeats: the tokenizer, the shards' index, the adapters' config."""
    byte_tokens: bool
    separator: Count | None = None
    data: Digest
    carried: Carried | None = absent_unless_set()
    """Only in a run that `muster migrate` has made."""

    @property
    def size(self) -> int:
        """The model's parameters, without any adapters."""
        return self.frozen or self.parameters


class RunSpec(Recipe):
    """A run spec as it is published: the owner's recipe, and what `muster genesis` pinned."""

    format: int = RUN_SPEC.newest
    genesis: Genesis

    @property
    def piece_count(self) -> int:
        return -(-self.genesis.parameters // self.exchange.piece_size)

"""What a node reports. Every sink consumes these, and nothing else."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import ClassVar

from node.protocol.head import Head
from node.protocol.outlook import Outlook
from node.protocol.reasons import Reason, Status
from node.protocol.record import Record
from node.protocol.voids import Cause


class Phase(StrEnum):
    """The part of the round that a node is in."""

    STARTING = "starting"
    SYNCING = "syncing"
    """Reading the tally, the all-reduce, and applying the aggregate."""
    PROBING = "probing"
    """A validator tests the work behind the last round's updates."""
    TRAINING = "training"
    COMMITTING = "committing"
    DELIVERING = "delivering"
    JUDGING = "judging"
    VOTING = "voting"
    WAITING = "waiting"


@dataclass(frozen=True)
class Event:
    """Something that happened. Its class name and fields are the JSON log's, and stay stable."""

    level: ClassVar[str] = "info"
    template: ClassVar[str]

    @property
    def name(self) -> str:
        return re.sub("(?<!^)([A-Z])", r"_\1", type(self).__name__).lower()

    def text(self) -> str:
        return self.template.format_map(vars(self))


Emit = Callable[[Event], None]


@dataclass(frozen=True)
class Detail(Event):
    """An event for the status and the metrics, which is too frequent or too large for a log."""


@dataclass(frozen=True)
class Entered(Detail):
    round: int
    phase: Phase


@dataclass(frozen=True)
class Synced(Detail):
    in_sync: bool


@dataclass(frozen=True)
class Recorded(Detail):
    head: Head

    @property
    def record(self) -> Record:
        assert self.head.record
        return self.head.record.body

    @property
    def closing(self) -> bool:
        """Whether the record only judges and pays the run's last round, and is no round itself."""
        return self.head.is_closing


@dataclass(frozen=True)
class EmissionRead(Detail):
    """What the chain pays each hotkey for a block, and how long a block takes if that is fixed."""

    emissions: dict[str, float]
    block_seconds: float | None


@dataclass(frozen=True)
class Opened(Detail):
    """This node has reached the round that opens at `block`."""

    block: int
    outlook: Outlook


@dataclass(frozen=True)
class Dialled(Detail):
    """Whether a validator could connect to the announced address."""

    reachable: bool


@dataclass(frozen=True)
class Started(Event):
    template = "{role} {hotkey} is UID {uid} in run {run:.12}; address: {address}; page: {page}"
    role: str
    uid: int
    hotkey: str
    run: str
    address: str
    run_name: str
    rounds: int
    page: str


@dataclass(frozen=True)
class Equipped(Event):
    """The models are loaded, on a device that has been tried."""

    device: str
    hardware: str
    precision: str
    micro_batch: int | None
    """None for a validator that does not train."""
    checkpointing: bool

    def text(self) -> str:
        batch = f", in micro-batches of {self.micro_batch}" if self.micro_batch else ""
        saving = ", with activation checkpointing" if self.checkpointing else ""
        return f"computing on {self.device} ({self.hardware}) in {self.precision}{batch}{saving}"


@dataclass(frozen=True)
class Serving(Detail):
    """The HTTP routes are up."""


@dataclass(frozen=True)
class Trouble(Event):
    """Something failed, and the node is dealing with it."""

    level = "warning"
    template = "{task}: {error}"
    task: str
    error: str


@dataclass(frozen=True)
class Alert(Trouble):
    """Something failed, and will go on failing until the operator acts."""

    level = "error"
    template = "{task}: {error}. To do: {remedy}"
    remedy: str


@dataclass(frozen=True)
class Printed(Event):
    """A library wrote to standard error."""

    level = "warning"
    template = "{output}"
    output: str


@dataclass(frozen=True)
class Reconnected(Event):
    template = "p2pd is running again"


@dataclass(frozen=True)
class Trained(Event):
    template = "round {round}: step {steps}, loss {loss:.3f}, {tokens_per_second:,.0f} tokens/s"
    round: int
    steps: int
    loss: float
    tokens_per_second: float
    seconds: float


@dataclass(frozen=True)
class Committed(Event):
    template = "round {round}: committed manifest {manifest:.12} for {steps} steps"
    round: int
    manifest: str
    steps: int


@dataclass(frozen=True)
class Delivered(Event):
    template = "round {round}: validator {validator} gave a receipt for the update"
    round: int
    validator: str
    receipt: str


@dataclass(frozen=True)
class Voted(Event):
    template = "round {round}: voted for record {record:.12}"
    round: int
    record: str


@dataclass(frozen=True)
class Abstained(Event):
    level = "warning"
    template = "round {round}: voted nil, having no record that it could vouch for"
    round: int


@dataclass(frozen=True)
class Void(Event):
    level = "warning"
    template = "round {round}: void, as {meaning}; all work carries over. {remedy}"
    round: int
    cause: Cause
    meaning: str
    remedy: str


@dataclass(frozen=True)
class Reduced(Event):
    template = (
        "round {round}: reduced {reduced} pieces; got {from_miners} from miners, "
        "{from_validators} from validators"
    )
    round: int
    reduced: int
    from_miners: int
    from_validators: int


@dataclass(frozen=True)
class Applied(Event):
    template = "round {round}: {outcome}, held-out loss {loss:.4f}, state {state:.12}"
    round: int
    record: str
    outcome: str
    loss: float
    state: str
    """The digest that this node computed."""
    bytes_sent: int
    bytes_received: int
    closing: bool = False

    def text(self) -> str:
        if self.closing:
            return f"the run's last updates are judged and paid, and it ends in {self.state:.12}"
        return super().text()


@dataclass(frozen=True)
class Judged(Event):
    """This node's own status in a round, with the evidence and the credit for the round before."""

    round: int
    status: Status
    reason: Reason
    credit: int
    weight: float
    explanation: str
    closing: bool = False
    """Whether the record only brings the credit for the run's last round."""

    def text(self) -> str:
        return self.explanation


@dataclass(frozen=True)
class Amended(Event):
    template = "the owner's amendment {number} holds from round {holds_from}: {changes}"
    number: int
    holds_from: int
    changes: str


@dataclass(frozen=True)
class Lingering(Event):
    template = "the run has ended; waiting for its owner to name a successor"


@dataclass(frozen=True)
class Moved(Event):
    template = "moving to the run's successor, {run:.12} in {repo}"
    run: str
    repo: str


@dataclass(frozen=True)
class Restored(Event):
    template = "took the state of round {round} from {source}"
    round: int
    source: str


@dataclass(frozen=True)
class Published(Event):
    template = "pushed checkpoint {tag} to {repo}"
    repo: str
    tag: str


@dataclass(frozen=True)
class WeightsSet(Event):
    template = "set the weights of round {round}: {check}"
    round: int
    weights: dict[int, float]
    check: str


@dataclass(frozen=True)
class Finishing(Event):
    template = (
        "round {round}: stopping once the vote is cast, or in {seconds:g} s; "
        "a second signal stops at once"
    )
    round: int
    seconds: float


@dataclass(frozen=True)
class PayEnds(Event):
    template = "the run has ended: its last weights are not renewed, and pay until block {block}"
    block: int


@dataclass(frozen=True)
class Stopped(Event):
    template = "stopped: {cause}"
    cause: str

"""Every reason that a UID can be given, with its status and what to do about it."""

from enum import StrEnum
from typing import NamedTuple

from node.protocol.messages import Presence


class Status(StrEnum):
    """The coarse result that every UID gets in every round."""

    SUCCESS = "SUCCESS"
    FAIL = "FAIL"
    NON_PARTICIPATING = "NON_PARTICIPATING"
    NOT_ALIVE = "NOT_ALIVE"


class Reason(StrEnum):
    """Why a UID got its status. `MEANINGS` puts each into words."""

    ACCEPTED = "accepted"
    CLIPPED = "clipped"
    GRACE = "grace"
    UNDELIVERED = "undelivered"
    NOT_AS_COMMITTED = "not_as_committed"
    BAD_MANIFEST = "bad_manifest"
    STALE_PARENT = "stale_parent"
    BAD_BLOCK_LIST = "bad_block_list"
    MALFORMED = "malformed"
    NON_FINITE = "non_finite"
    FAINT = "faint"
    UNPROVEN = "unproven"
    HARMFUL = "harmful"
    BANNED = "banned"
    PROBATION = "probation"
    OVER_CAP = "over_cap"
    OUT_OF_TIME = "out_of_time"  # Only in the records of protocol 2.
    TOO_FEW_MINERS = "too_few_miners"
    BACKED_OFF = "backed_off"
    BLOCKED = "blocked"
    RUN_RESTS = "run_rests"
    NO_SUBMISSION = "no_submission"
    PAUSED = "paused"
    SYNCING = "syncing"
    VALIDATING = "validating"
    SILENT = "silent"


MISSING = frozenset({Reason.UNDELIVERED, Reason.NOT_AS_COMMITTED, Reason.BAD_MANIFEST})
"""Ways in which the committed update did not arrive."""
NOT_TAKEN_IN = frozenset({Reason.BANNED, Reason.BACKED_OFF, Reason.BLOCKED, Reason.RUN_RESTS})
"""Ways in which an update is kept out, however much room the round has."""


WITHOUT_UPDATE = {
    None: Reason.SILENT,
    Presence.TRAINING: Reason.NO_SUBMISSION,
    Presence.PAUSED: Reason.PAUSED,
    Presence.SYNCING: Reason.SYNCING,
    Presence.VALIDATING: Reason.VALIDATING,
}
"""The reason of a UID that committed no update, by what its heartbeat said."""
ABSENT = frozenset({Reason.UNDELIVERED, *WITHOUT_UPDATE.values()})
"""Ways in which a miner misses a round. Its next update may then hold that round's steps too."""


class Meaning(NamedTuple):
    status: Status
    text: str
    remedy: str = ""


_STOCK = "Run an unmodified, current muster."

MEANINGS: dict[Reason, Meaning] = {
    Reason.ACCEPTED: Meaning(Status.SUCCESS, "The update is in the aggregate."),
    Reason.CLIPPED: Meaning(
        Status.SUCCESS, "The update is in the aggregate, scaled down to the others' size."
    ),
    Reason.GRACE: Meaning(
        Status.SUCCESS,
        "The update is in the aggregate on trust, until the work is proven.",
        "Keep training: the credit follows once the work is proven.",
    ),
    Reason.UNDELIVERED: Meaning(
        Status.FAIL,
        "A manifest was committed, but the whole update did not reach the validators in time.",
        "Check that the node stays up, reaches the validators and uploads fast enough.",
    ),
    Reason.NOT_AS_COMMITTED: Meaning(
        Status.FAIL,
        "The delivered bytes are not the committed ones.",
        "Run only one node per hotkey, and check the disk.",
    ),
    Reason.BAD_MANIFEST: Meaning(
        Status.FAIL, "The manifest is unreadable, or is not signed by this hotkey.", _STOCK
    ),
    Reason.STALE_PARENT: Meaning(
        Status.FAIL,
        "The update was not made for this round, on the last decided record.",
        "Check that the node's chain endpoint is up to date.",
    ),
    Reason.BAD_BLOCK_LIST: Meaning(
        Status.FAIL,
        "The block_list is empty, out of order, too old or claimed before, or its steps or batches "
        "are beyond the run's bounds.",
        _STOCK,
    ),
    Reason.MALFORMED: Meaning(
        Status.FAIL, "The pieces have the wrong number or size, or change nothing.", _STOCK
    ),
    Reason.NON_FINITE: Meaning(
        Status.FAIL,
        "The update holds NaN, infinity or absurdly large values.",
        "Check the device for faults.",
    ),
    Reason.FAINT: Meaning(
        Status.FAIL,
        "The update is far smaller than the claimed steps would make it.",
        "Use the run's optimizer settings.",
    ),
    Reason.UNPROVEN: Meaning(
        Status.FAIL,
        "The update is left out, as the one before it showed far less work than it claimed.",
        "Train the whole model on all the data that the block_list assigns.",
    ),
    Reason.HARMFUL: Meaning(
        Status.FAIL,
        "The update is left out, as a step along the one before it raised the loss.",
        "Use the run's optimizer settings, and check the device for faults.",
    ),
    Reason.BANNED: Meaning(
        Status.FAIL,
        "The hotkey is banned for repeated bad updates, or for signing a wrong piece.",
        "Remove the cause, and wait for the ban to expire.",
    ),
    Reason.PROBATION: Meaning(
        Status.NON_PARTICIPATING,
        "The update is left out, as its miner is new or has failed a probe. It is still probed.",
        "Keep training: the credit follows once the work is proven.",
    ),
    Reason.OVER_CAP: Meaning(
        Status.NON_PARTICIPATING,
        "There were more updates than the round has room for, and this one was not drawn.",
        "Once it is proven, its drawn rounds pay for the others. Until then, the run's owner may "
        "have to raise scoring.max_updates.",
    ),
    Reason.OUT_OF_TIME: Meaning(
        Status.NON_PARTICIPATING,
        "The validators' time ran out before this update's turn. Who waits longest goes first.",
        "Nothing. The run needs faster validators, or a longer schedule.judge_blocks.",
    ),
    Reason.TOO_FEW_MINERS: Meaning(
        Status.NON_PARTICIPATING,
        "Fewer miners delivered an update than the run asks for, so it waits.",
        "Keep the node running: the run goes on once scoring.min_miners take part.",
    ),
    Reason.BACKED_OFF: Meaning(
        Status.FAIL,
        "Several updates in a row were missing or of no use, so the hotkey sits out a few rounds.",
        "Remove the cause that the earlier rounds name. It is no ban: one good update ends it.",
    ),
    Reason.BLOCKED: Meaning(
        Status.FAIL,
        "The hotkey is on the run's block list.",
        "Only the run's owner can take it off. What it has earned stays on record.",
    ),
    Reason.RUN_RESTS: Meaning(
        Status.NON_PARTICIPATING,
        "The run takes no updates now: its owner has paused or ended it, or will extend it.",
        "Keep the node running: it trains again as soon as the run does.",
    ),
    Reason.NO_SUBMISSION: Meaning(
        Status.NON_PARTICIPATING,
        "The node is alive, but had no manifest on chain at the deadline.",
        "Normal just after a start. Otherwise look in the log for failed steps or chain writes.",
    ),
    Reason.PAUSED: Meaning(
        Status.NON_PARTICIPATING,
        "The node follows the run without training.",
        "To earn, run `muster resume`, or set training.enabled = true.",
    ),
    Reason.SYNCING: Meaning(
        Status.NON_PARTICIPATING,
        "The node is catching up.",
        "If this lasts, check that it reaches the validators and the Hub.",
    ),
    Reason.VALIDATING: Meaning(Status.NON_PARTICIPATING, "A validator that does not train."),
    Reason.SILENT: Meaning(
        Status.NOT_ALIVE,
        "Nothing signed by this hotkey arrived.",
        "Normal for the round in which a node starts. Otherwise check that it runs, and reaches "
        "the validators.",
    ),
}

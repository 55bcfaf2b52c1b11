"""A round in which the run rests: it is paused, or its end has come, and nobody trains."""

from dataclasses import replace

from node.protocol.head import Head
from node.protocol.reasons import Reason
from node.protocol.record import Entry
from node.protocol.verdicts.rulings import Verdicts


def at_rest(verdicts: Verdicts, parent: Head, round_number: int) -> Verdicts:
    """Waiting miners are told why. Scores do not fade, so the chain weights stay as they were."""

    def explained(entry: Entry) -> Entry:
        if entry.verdict.reason is not Reason.NO_SUBMISSION:
            return entry
        verdict = entry.verdict.model_copy(update={"reason": Reason.RUN_RESTS})
        return Entry(finding=entry.finding, verdict=verdict)

    standings = dict(verdicts.standings)
    for hotkey, now in verdicts.standings.items():
        if now.banned_until < round_number:
            then = parent.standing(hotkey, now.registered)
            standings[hotkey] = now.model_copy(update={"score": then.score, "recent": then.recent})
    return replace(verdicts, entries=tuple(map(explained, verdicts.entries)), standings=standings)

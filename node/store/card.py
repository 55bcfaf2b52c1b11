"""A checkpoint's model card. What an owner wrote stays text in it, and never becomes markup."""

import re

from node.protocol.errors import printable
from node.protocol.head import Head
from node.protocol.messages import Claim, steps_in
from node.protocol.outlook import Outlook, outlook_of
from node.protocol.run import tag
from node.protocol.units import BLOCK_SECONDS, MICRO


def model_card(head: Head, claim: Claim | None) -> str:
    spec, steps = head.run.spec, steps_in(claim or ())
    outlook = outlook_of(head, head.round + 1)
    what = (
        f"One miner's weights, {steps} steps past the agreed state" if claim else "The agreed state"
    )
    facts = [
        f"Run: `{head.run.id}`",
        f"Tag: `{tag(head.run.id, head.round, steps)}`",
        f"Rounds that changed the weights: {head.progress:,} of {outlook.rounds:,}",
        f"Parameters: {spec.genesis.parameters:,}",
        f"Tokens so far: {head.tokens:,}",
        f"Learning rate: {outlook.learning_rate:.3g}",
        f"Time left: {_time_left(outlook)}",
        f"Held-out loss of the agreed state: {head.loss / MICRO:.4f}",
    ]
    lines = [
        "---",
        f"library_name: {'peft' if spec.lora else 'transformers'}",
        "pipeline_tag: text-generation",
        "tags: [muster, bittensor]",
        "---",
        "",
        f"# {_escaped(spec.name)}",
        "",
        f"{what} after round {head.shown_round} of {outlook.last_round}, "
        f"trained with muster on subnet {spec.netuid}.",
        "",
        *(f"- {fact}" for fact in facts),
        *(f"  - {_escaped(name)}: {loss / MICRO:.4f}" for name, loss in head.source_losses.items()),
    ]
    if outlook.amendments:
        lines += ["", "## Amendments"]
    for change in outlook.amendments:
        # Nothing that a line holds can end an indented block of code.
        lines += ["", f"Number {change.number}, from round {change.holds_from}:", ""]
        lines += [f"    {printable(line, 2000)}" for line in change.lines or ["no difference"]]
    return "\n".join(lines) + "\n"


def _time_left(outlook: Outlook) -> str:
    if not (rounds := outlook.rounds_left):
        return "none"
    hours = outlook.blocks_left * BLOCK_SECONDS / 3600
    return (
        f"{rounds:,} round{'s' * (rounds != 1)}, or {outlook.blocks_left:,} blocks "
        f"({hours:,.1f} hours at {BLOCK_SECONDS} s a block)"
        + ", once the run resumes"
        * outlook.resting
    )


def _escaped(name: str) -> str:
    """Of the marks that a name may hold, `_` could make emphasis, and a dot after www a link."""
    return re.sub(r"(?i)_|(?<=www)\.", r"\\\g<0>", name)

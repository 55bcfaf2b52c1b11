"""What the chain's refusals mean, and which of them only the operator can cure."""

import re

from node.protocol.errors import NeedsOperator, Pruned, Refused, Unavailable, printable
from node.protocol.subnet_fit import END_THE_BURN

UPGRADE = "Upgrade muster: the chain's runtime has changed."
_REGISTER = "Register it with `btcli subnets register`, or with `muster devnet register`."
_STAKE = "Stake more to this hotkey. Permits are given at the subnet's next epoch."
_REMEDIES = {
    "FreeCommitmentDisabled": END_THE_BURN,
    "AccountNotAllowedCommit": _REGISTER,
    "HotKeyNotRegisteredInSubNet": _REGISTER,
    "HotKeyNotRegisteredInNetwork": _REGISTER,
    "NeuronNoValidatorPermit": _STAKE,
    "NotEnoughStakeToSetWeights": _STAKE,
    "StakeAmountTooLow": _STAKE,
    "SubnetNotExists": "Check network, and the run's netuid.",
    "MechanismDoesNotExist": "Check network, and the run's netuid.",
    "IncorrectCommitRevealVersion": UPGRADE,
    "Payment": "Send the hotkey a little TAO: this chain charges a fee for the write.",
}
_PASSES_AT_THE_EPOCH = ("SpaceLimitExceeded", "TooManyUnrevealedCommits")
_NONCE_TAKEN = re.compile("Stale|Usurped|PriorityTooLow|used nonce")


class NonceTaken(Refused):
    """Another process has written with this hotkey since the nonce was read."""


def refusal(name: str | None, reason: str) -> Unavailable:
    """The error to raise, given the chain's name for its refusal and its own words."""
    told = printable(reason if name in (None, reason) else f"{name}: {reason}")
    text = f"the chain refused: {told}"
    if remedy := _REMEDIES.get(name or ""):
        return NeedsOperator(text, remedy)
    if name in _PASSES_AT_THE_EPOCH:
        return Refused(f"{text.rstrip('.')}. This hotkey's allowance is renewed at the next epoch")
    if "State already discarded" in told:
        return Pruned(f"the chain has pruned that block: {told}")
    return NonceTaken(text) if _NONCE_TAKEN.search(told) else Refused(text)

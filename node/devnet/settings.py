"""What a subnet's owner, or the chain, would have set. A devnet keeps them in its folder."""

from typing import Any

from pydantic import Field

from node.protocol.schedule import COMMITMENT_BUDGET, EPOCH_BLOCKS
from node.protocol.wire import Model

MAX_UIDS = 256
WEIGHTS_RATE_LIMIT = 100
_USUAL_CUTOFF_FACTOR = 13_889


class Settings(Model):
    """The defaults are those of a new subnet on the public chain. Lengths are in blocks."""

    tempo: int = Field(EPOCH_BLOCKS, ge=1, le=50_400)
    finality_lag: int = Field(2, ge=0, le=100)
    commit_reveal: bool = True
    max_uids: int = Field(MAX_UIDS, ge=1, le=4096)
    immunity: int = Field(5000, ge=0, lt=2**16)
    activity_cutoff: int | None = Field(None, ge=1, le=2_520_000)
    """By default it scales with the tempo, and is 5,000 at a tempo of 360."""
    least_weights: int = Field(1, ge=0, lt=2**16)
    owner: str = ""
    """The coldkey of the subnet's owner."""
    burn_commitments: bool = False
    null_consensus: bool = False
    """Only the setting is shown. Permits are given as ever."""

    @property
    def cutoff_factor(self) -> int:
        """The activity cutoff as the chain stores it: in thousandths of the tempo."""
        cutoff = self.activity_cutoff
        return -(-cutoff * 1000 // self.tempo) if cutoff else _USUAL_CUTOFF_FACTOR

    def storage(self) -> dict[str, Any]:
        """Under the names of the chain's storage items."""
        return {
            "Tempo": self.tempo,
            "PendingEpochAt": 0,
            "MaxSpace": COMMITMENT_BUDGET,
            "CommitBurnConfig": {"enabled": True} if self.burn_commitments else None,
            "ImmunityPeriod": self.immunity,
            "ActivityCutoffFactorMilli": self.cutoff_factor,
            "SubnetOwner": self.owner,
            "WeightsSetRateLimit": WEIGHTS_RATE_LIMIT,
            "WeightsVersionKey": 0,
            "MinAllowedWeights": self.least_weights,
            "CommitRevealWeightsEnabled": self.commit_reveal,
            "RevealPeriodEpochs": 1,
            "SubnetEpochConsensus": "Null" if self.null_consensus else "Yuma",
        }

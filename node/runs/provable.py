"""Whether a run's data and rounds are large enough for its proof of work."""

from collections.abc import Sequence, Sized

from node.data.pinning import PinnedSource
from node.protocol.errors import ConfigError
from node.protocol.spec import Recipe, ScoringSpec

LEAST_ROUND_SEQUENCES = 12
LEAST_DATA_SEQUENCES = 256
LEAST_ROUNDS_OF_DATA = 2
"""With less, a miner has trained on most decoys too, and its own sequences do not stand out."""


def obstacle_to_proof(recipe: Recipe, sources: Sequence[PinnedSource]) -> str | None:
    """Data that was not read, or whose size is not known, is taken to be large enough."""
    per_round = recipe.training.inner_steps * recipe.training.batch_size
    if per_round < LEAST_ROUND_SEQUENCES:
        return f"a miner's round has only {per_round} sequences"
    corpora = [source.corpus for source in sources if source.spec.weight]
    sizes = [len(corpus) for corpus in corpora if isinstance(corpus, Sized)]
    least = max(LEAST_DATA_SEQUENCES, LEAST_ROUNDS_OF_DATA * per_round)
    if 0 < len(sizes) == len(corpora) and sum(sizes) < least:
        return f"the data has only {sum(sizes):,} sequences, and a proof needs {least:,}"
    return None


def settled(scoring: ScoringSpec, obstacle: str | None, is_private: bool) -> ScoringSpec:
    """Where no proof can work, a private run trusts its partners, and a public one is refused.

    An owner who sets `scoring.test_work`, or names the hotkeys to trust, has settled it already.
    """
    if not obstacle or "test_work" in scoring.model_fields_set or scoring.trusted:
        return scoring
    if not is_private:
        raise ConfigError(
            f"{obstacle}, so pay would be a matter of chance. Add data or change the batches; or "
            "list the miners in scoring.trusted; or set scoring.test_work = false to pay all claims"
        )
    return scoring.model_copy(update={"test_work": False})


def untested_note(obstacle: str | None) -> str:
    """For an owner whose run `settled` has made a trusting one."""
    return f"Work is not tested, as {obstacle}. Each partner is paid what it claims."

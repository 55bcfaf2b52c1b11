"""Whether a run's data and rounds are large enough for its proof of work."""

from collections.abc import Sized

from node.data.pinning import Pinned
from node.protocol.errors import ConfigError
from node.protocol.spec import Recipe

LEAST_ROUND_SEQUENCES = 12
LEAST_DATA_SEQUENCES = 256
LEAST_ROUNDS_OF_DATA = 2
"""With less, a miner has trained on most decoys too, and its own sequences do not stand out."""


def obstacle_to_proof(recipe: Recipe, data: Pinned) -> str | None:
    per_round = recipe.training.inner_steps * recipe.training.batch_size
    if per_round < LEAST_ROUND_SEQUENCES:
        return f"a miner's round has only {per_round} sequences"
    corpora = [source.corpus for source in data.sources if source.spec.weight]
    sizes = [len(corpus) for corpus in corpora if isinstance(corpus, Sized)]
    least = max(LEAST_DATA_SEQUENCES, LEAST_ROUNDS_OF_DATA * per_round)
    if len(sizes) == len(corpora) and sum(sizes) < least:
        return f"the data has only {sum(sizes):,} sequences, and a proof needs {least:,}"
    return None


def with_pay_settled(recipe: Recipe, data: Pinned) -> Recipe:
    """Where no proof can work, a private run trusts its partners, and a public one is refused.

    An owner who sets `scoring.test_work`, or names the hotkeys to trust, has settled it already.
    """
    scoring = recipe.scoring
    if "test_work" in scoring.model_fields_set or scoring.trusted:
        return recipe
    if not (obstacle := obstacle_to_proof(recipe, data)):
        return recipe
    if not recipe.is_private:
        raise ConfigError(
            f"{obstacle}, so pay would be a matter of chance. Add data or change the batches; or "
            "list the miners in scoring.trusted; or set scoring.test_work = false to pay all claims"
        )
    return recipe.model_copy(update={"scoring": scoring.model_copy(update={"test_work": False})})

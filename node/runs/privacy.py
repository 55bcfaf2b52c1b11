"""Whether a run is private, and who can read it.

Local data shows in the run spec itself. Other private inputs do not, so the owner's commands look
for them here, and pin what they find as `public = false`.
"""

from pathlib import Path

from node.hub.client import HubClient
from node.protocol.errors import Unavailable
from node.protocol.spec import DataSpec, Recipe


async def pinned(recipe: Recipe, model_hub: HubClient, data_hub: HubClient) -> Recipe:
    """The recipe, made private if its starting model or one of its data sets is."""
    if recipe.public is not None or recipe.is_private:
        return recipe
    start = recipe.model.pretrained
    if await has_private_data_set(recipe.data, data_hub) or (
        start and not await _is_published(start, model_hub)
    ):
        return recipe.model_copy(update={"public": False})
    return recipe


async def has_private_data_set(data: DataSpec, hub: HubClient) -> bool:
    return any([await hub.is_private(each.repo, "dataset") for each in data.mix if each.repo])


async def _is_published(model: str, hub: HubClient) -> bool:
    """A folder is not, as it may be the export of a private run. Nor is a repo that none shows."""
    if Path(model).exists():
        return False
    try:
        private = await hub.is_private(model)
        if private is None and not hub.is_public:  # transformers will then look on huggingface.co.
            private = await HubClient(None, None).is_private(model)
    except Unavailable:
        return False
    return private is False


def readers(recipe: Recipe, devnet_is_open: bool | None) -> str:
    """One line on who can read what. `devnet_is_open` is None unless a devnet is the run's Hub."""
    kind = "private" if recipe.is_private else "public"
    if devnet_is_open is None and recipe.is_private:
        who = (
            "Hub accounts with access to its private repos, "
            "and registered hotkeys that validate or know its id,"
        )
    elif devnet_is_open is None:
        who = "anyone"
    elif devnet_is_open:
        who = "anyone on the devnet's machine, and nobody elsewhere,"
    else:
        who = "only those whom the devnet's host has invited"
    line = f"The run is {kind}: {who} can read its spec, checkpoints, updates and records"
    if recipe.data.is_local:
        return f"{line}; its local data goes only to those whom you invite or send it to."
    return f"{line}."

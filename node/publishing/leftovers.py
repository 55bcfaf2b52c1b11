"""The files that an earlier run has left at the top of a repo which a new run now uses."""

import re
from collections.abc import Collection

from node.ports import Hub
from node.protocol.errors import NeedsOperator, Refused
from node.store import checkpoint

_OF_A_CHECKPOINT = re.compile(
    r"(muster/[\w.]+|(adapter_)?model[\w.-]*\.safetensors(\.index\.json)?|chat_template\.jinja"
    r"|(adapter_config|generation_config|tokenizer|tokenizer_config)\.json)"
)


async def leftovers(
    hub: Hub, repo: str, pushed: Collection[str], always: bool = False
) -> list[str]:
    """Those that `pushed` does not replace. They stay under the earlier run's own tags.

    transformers would load them with the new run's tags: old adapters, say, in place of the model.
    A repo in which no run has been is left alone, unless `always`.
    """
    try:
        files = await hub.files(repo)
    except NeedsOperator:
        raise
    except Refused:  # The repo does not exist yet.
        return []
    earlier = files if always or checkpoint.RUN in files else []
    return [name for name in earlier if _OF_A_CHECKPOINT.fullmatch(name) and name not in pushed]

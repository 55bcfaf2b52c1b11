"""The owner's block list names hotkeys, and a swap must not take a UID off it."""

from node.protocol.head import Head
from node.protocol.spec import RunSpec


def former_hotkeys(spec: RunSpec, parent: Head, hotkey: str) -> tuple[str, ...]:
    """The last one is kept even if it is not blocked, as an amendment may be on its way."""
    known = parent.standings.get(hotkey)
    earlier = known.formerly if known else ()
    if last := [old for old, new in parent.swaps.items() if new == hotkey]:
        return tuple(dict.fromkeys([*(name for name in earlier if name in spec.blocked), *last]))
    return earlier


def is_blocked(spec: RunSpec, parent: Head, hotkey: str) -> bool:
    return any(name in spec.blocked for name in (hotkey, *former_hotkeys(spec, parent, hotkey)))

"""Tools and calls of them, in the form that chat templates expect. A bad one is a ValueError."""

from collections.abc import Mapping
from typing import Any

from node.data.cells import as_list, is_empty, unpacked


def tools_of(given: Any) -> list[Any] | None:
    """ShareGPT, and OpenAI's older `functions`, list bare functions."""
    tools = [unpacked(each) for each in as_list(given, "tools")]
    if not all(isinstance(each, Mapping) for each in tools):
        raise ValueError("one of its tools is not a JSON object")
    wrapped = (
        each if "function" in each else {"type": "function", "function": _without_type(each)}
        for each in tools
    )
    return list(wrapped) or None


def calls_of(given: Any) -> list[dict[str, Any]]:
    """One call or a list of them, each bare or under the key `function`."""
    if is_empty(given):
        return []
    calls = unpacked(given)
    return [_call(each) for each in (calls if isinstance(calls, list) else [calls])]


def _call(given: Any) -> dict[str, Any]:
    function = given.get("function", given) if isinstance(given, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(name := function.get("name"), str)):
        raise ValueError("has a tool call that is not a JSON object with a function's name")
    written = function.get("arguments", function.get("parameters"))
    if not isinstance(arguments := {} if is_empty(written) else unpacked(written), Mapping):
        raise ValueError(f"calls {name} with arguments that are not a JSON object")
    named = {"id": given["id"]} if given.get("id") else {}
    return named | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _without_type(function: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in function.items() if key != "type"}

"""`muster ledger`, which says who earned what."""

import sys
from typing import TYPE_CHECKING

from node.cli.common import Commands, Options, add, print_json, progress, run_async
from node.cli.source import (
    add_demo,
    add_source,
    is_current,
    node_folder_of,
    open_run,
    unsure,
    use_demo,
)
from node.protocol.errors import Unavailable

if TYPE_CHECKING:
    from node.results.ledger import Ledger


def add_commands(commands: Commands) -> None:
    totals = add(commands, "ledger", ledger, "total each hotkey's tokens, credit and share")
    formats = totals.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print the result as JSON")
    formats.add_argument("--csv", action="store_true", help="print the result as CSV")
    add_source(totals)
    add_demo(totals)


def ledger(options: Options) -> None:
    use_demo(options)
    found = node.ledger() if (node := node_folder_of(options)) else None
    if not (node and found and (found.head.round or found.head.carried)):
        found = run_async(_published(options))
    elif not is_current(node):
        found = _newer_if_published(options, found)
    if options.json:
        print_json(found.as_json())
    elif options.csv:
        found.write_csv(sys.stdout)
    else:
        print("\n".join(found.table()))


def _newer_if_published(options: Options, stopped: "Ledger") -> "Ledger":
    """A run may have gone on without a node that is stopped or behind."""
    try:
        return run_async(_published(options, stopped))
    except Unavailable as error:
        doubt = unsure(stopped.head.round, error)
        if options.csv:  # The other forms name their last round, and CSV has no place for it.
            raise Unavailable(f"{doubt}. Leave out --csv for the totals so far") from None
        progress(f"Note: {doubt}", 1000)
        return stopped


async def _published(options: Options, known: "Ledger | None" = None) -> "Ledger":
    from node.results.ledger import Ledger

    async with open_run(options) as (published, _):
        found = known or Ledger(published.run)
        for number in published.rounds():
            if number > found.head.round:
                found.add(await published.record(number))
        return found

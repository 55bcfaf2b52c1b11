"""The page of a run as a set of files, which a server makes on request and `--out` writes.

Data comes as scripts, since a browser lets a page that is opened from a disk read nothing else.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from importlib.resources import files
from secrets import token_hex
from typing import Any

from node.observe.chronicle import Chronicle
from node.observe.report import report_of
from node.protocol.explanation import Explanation, with_review
from node.protocol.reasons import MEANINGS
from node.protocol.record import Entry, Record
from node.protocol.wire import Signed

SHEET_ROUNDS = 32
"""The grid is loaded in sheets of this many rounds."""
ASSETS = {each.name: each for each in (files("node.observe") / "page").iterdir()}
Explain = Callable[[Signed[Record], Entry, Record | None], Explanation]


def _explain(record: Signed[Record], entry: Entry, after: Record | None) -> Explanation:
    return with_review(record.body, entry, after)


def _script(data: Any) -> bytes:
    """The data is one string literal of ASCII, so nothing in it can be taken for code."""
    text = json.dumps(data, separators=(",", ":"))
    return f"document.currentScript.data = JSON.parse({json.dumps(text)});\n".encode()


@dataclass
class Site:
    """`news` gives what changes between rounds: a node's own state, or a watcher's notes."""

    chronicle: Chronicle
    news: Callable[[], dict[str, Any]]
    explain: Explain = _explain
    _started: str = field(default_factory=lambda: token_hex(4), init=False)

    def names(self, since: int = 0) -> Iterator[str]:
        """The files that tell of the rounds from `since` on. Those that name others come last."""
        yield from ASSETS
        numbers = [each.span.round for each in self.chronicle.chapters]
        sheets = {number // SHEET_ROUNDS for number in numbers if number >= since}
        yield from (f"data/grid-{sheet}.js" for sheet in sorted(sheets))
        kept = (record.body.round for record in self.chronicle.records)
        yield from (f"data/verdicts-{number}.js" for number in kept if number >= since)
        yield from ("data/run.js", "data/news.js")

    def maker(self, name: str) -> Callable[[], bytes] | None:
        """What makes this file, if there is one. It holds all it needs, so a thread may call it."""
        if name in ASSETS:
            return ASSETS[name].read_bytes
        if name == "data/news.js":
            revision = f"{self._started}-{self.chronicle.revision}"
            return partial(bytes, _script(self.news() | {"revision": revision}))
        if name == "data/run.js":
            return partial(_script, report_of(self.chronicle) | self._keys())
        if found := re.fullmatch(r"data/(grid|verdicts)-([0-9]{1,10})\.js", name):
            return (self._sheet if found[1] == "grid" else self._verdicts)(int(found[2]))
        return None

    def _keys(self) -> dict[str, Any]:
        """What the page needs to read the grid's sheets."""
        head, records = self.chronicle.head, self.chronicle.records
        return {
            "sheet_rounds": SHEET_ROUNDS,
            "hotkeys": list(self.chronicle.totals),
            "meanings": {reason: meaning._asdict() for reason, meaning in MEANINGS.items()},
            "explained_from": records[0].body.round if records else None,
            "reviews_later": bool(head and head.run.is_current),
        }

    def _sheet(self, number: int) -> Callable[[], bytes] | None:
        chapters = [c for c in self.chronicle.chapters if c.span.round // SHEET_ROUNDS == number]

        def make() -> bytes:
            return _script({each.span.round: json.loads(each.cells) for each in chapters})

        return make if chapters else None

    def _verdicts(self, number: int) -> Callable[[], bytes] | None:
        records = self.chronicle.records
        if not (record := next((each for each in records if each.body.round == number), None)):
            return None
        after = next((each.body for each in records if each.body.parent == record.digest), None)

        def make() -> bytes:
            told = (self.explain(record, entry, after) for entry in record.body.entries)
            return _script({each.uid: asdict(each) for each in told})

        return make

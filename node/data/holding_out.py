"""Divides a source's units into the held-out and the trained, so that none is in both.

Those with the lowest keys are held out, so the choice hardly changes when a source is reordered or
grows.
"""

import heapq
import tempfile
import weakref
from array import array
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from node.data.packing import Packer
from node.data.tally import Tally
from node.data.token_file import TokenFile
from node.data.tokens import Tokens
from node.data.units import Unit, stored_units

MOST_HELD_OUT_SHARE = 10
"""At most one in so many units, tokens and sequences, unless the source names its own number."""


class TooAlike(Exception):
    """A source is a few documents, many times over. The message lacks its subject."""


@dataclass
class _Candidate:
    tokens: Tokens
    document: int
    copies: int = 1


class Division:
    """Keeps a source's units in a temporary file, from which `write` then makes its rows."""

    def __init__(
        self, units: Iterable[Unit], length: int, wanted: int, capped: bool, scratch: Path | None
    ) -> None:
        """Holds out up to `wanted` sequences and, if `capped`, up to a tenth of the source."""
        self._length, self._stored = length, tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        weakref.finalize(self, self._stored.close)
        self._candidates: dict[int, _Candidate] = {}
        self._units = self._tokens = 0
        self._enough = 2 * (wanted + 1) * length
        """The candidates' tokens: twice what can be needed, as some will not fit."""
        self._reserved = np.sort(self._store(units))
        self._capped, self._rows = capped, list[bytes]()
        self.held_out_keys: set[int] = set()
        self._held_out_documents: set[int] = set()
        self._choose(wanted)

    def _store(self, units: Iterable[Unit]) -> "array[int]":
        """Keeps those with the lowest keys as candidates. Returns the keys that are reserved."""
        reserved, highest, held = array("q"), list[int](), 0
        for unit in units:
            if unit.reserved:
                reserved.append(unit.key)
                continue
            unit.write(self._stored)
            self._units, self._tokens = self._units + 1, self._tokens + len(unit.tokens)
            if known := self._candidates.get(unit.key):
                known.copies += 1
            elif held < self._enough or unit.key < -highest[0]:
                self._candidates[unit.key] = _Candidate(unit.tokens.copy(), unit.document)
                heapq.heappush(highest, -unit.key)
                held += self._room(unit.key)
                while held - self._room(-highest[0]) >= self._enough:
                    held -= self._room(key := -heapq.heappop(highest))
                    del self._candidates[key]
        return reserved

    def _room(self, key: int) -> int:
        """No unit counts for much, since it may be too long to be held out."""
        return min(len(self._candidates[key].tokens), self._enough // 32)

    def _choose(self, wanted: int) -> None:
        share = MOST_HELD_OUT_SHARE if self._capped else 1
        units, tokens = self._units // share, self._tokens // share
        most = min(wanted, max(1, tokens // (self._length + 1))) if self._capped else wanted
        packer = Packer(self._rows.append, self._length)
        for key, each in sorted(self._candidates.items()):
            size = each.copies * len(each.tokens)
            if each.copies <= units and size <= tokens and packer.rows_with(each.tokens) <= most:
                units, tokens = units - each.copies, tokens - size
                self._hold_out(key, packer)
        if not packer.rows:
            self._hold_out(self._smallest(), packer)
        packer.finish()
        self._candidates.clear()

    def _hold_out(self, key: int, packer: Packer) -> None:
        self.held_out_keys.add(key)
        self._held_out_documents.add(self._candidates[key].document)
        packer.add(self._candidates[key].tokens)

    def _smallest(self) -> int:
        """Some loss must be measured, even if no unit fits into what may be held out."""
        sizes = {key: each.copies * len(each.tokens) for key, each in self._candidates.items()}
        key = min(sizes, key=lambda key: (sizes[key], key))
        if self._candidates[key].copies > 1 and sizes[key] * MOST_HELD_OUT_SHARE > self._tokens:
            raise TooAlike(
                f"has only {len(sizes)} different documents, and the rest are copies. None can be "
                "held out without over a tenth of the data: add other documents"
            )
        return key

    @property
    def reserved_keys(self) -> set[int]:
        return set(self._reserved.tolist())

    def among(self, keys: set[int]) -> list[int]:
        """Those of these keys that the source would otherwise train on."""
        units = stored_units(self._stored) if keys else ()
        found = {key for unit in units for key in (unit.key, unit.document) if key in keys}
        return sorted(found - self.held_out_keys)

    def write(self, out: IO[bytes], withheld: Collection[int], tally: Tally) -> TokenFile:
        """The number of held-out rows, those rows, and then the ones to train on.

        `withheld` are keys that other sources hold out.
        """
        out.write(np.array([len(self._rows)], "<u4").tobytes())
        out.writelines(self._rows)
        packer, withheld = Packer(out.write, self._length), set(withheld)
        seen, is_copy = set[int](), False
        for key, document, first, tokens, is_chat, _ in stored_units(self._stored):
            if first:
                is_copy = document in seen or document in withheld or self._is_reserved(document)
                if is_copy:
                    tally.skip_copy(is_chat)
                if document in self._held_out_documents:
                    seen.add(document)
            if not (is_copy or key in withheld):
                tally.count(tokens if first else tokens[1:])
                if key not in self.held_out_keys:
                    packer.add(tokens)
        packer.finish()
        return TokenFile.of(out)

    def _is_reserved(self, key: int) -> bool:
        if not len(self._reserved):
            return False
        at = self._reserved.searchsorted(key)
        return key in self._reserved[at : at + 1]

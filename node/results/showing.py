"""Takes what a watcher has read to the page, its static files and the trackers."""

import asyncio
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from node.observe.report import report_of, terms_for_a_newcomer
from node.observe.secrecy import masked
from node.observe.site import ASSETS, Site
from node.observe.trackers import Tracker, scalars_of
from node.old_formats import reading
from node.protocol.errors import ConfigError, Malformed, Unavailable, printable
from node.protocol.units import MICRO
from node.results.watching import Watcher
from node.store.files import write_bytes


def require_own_folder(out: Path) -> None:
    """Writing may replace an earlier page, and nothing else."""
    if out.exists() and not out.is_dir():
        raise ConfigError(f"--out {out} is not a folder")
    taken = [name for name in ASSETS if (out / name).exists()]
    if taken and not (out / "data" / "run.js").is_file():
        raise ConfigError(f"--out {out} has its own {taken[0]}: name a new or an empty folder")


class Showing:
    """`say` is given each piece of news once, as a line."""

    def __init__(
        self,
        watcher: Watcher,
        trackers: Sequence[Tracker],
        out: Path | None,
        speed: float | None,
        say: Callable[[str], None],
    ) -> None:
        self._watcher, self._trackers, self._out, self._speed = watcher, trackers, out, speed
        self._say, self._said = say, list[str]()
        self._chronicle = watcher.chronicle
        self._looked: float | None = None
        self._setback: list[str] = []
        self._written: tuple[object, int] = None, 0
        """The news that the files hold, and their newest round."""
        self.site = Site(self._chronicle, self._news, reading.explain)

    def _checks(self) -> dict[str, Any]:
        notes = [*self._watcher.notes.values(), *self._setback]
        return {"decided": self._watcher.decided, "notes": notes}

    def _news(self) -> dict[str, Any]:
        extras = {"looked": self._looked, "speed": self._speed, "static": bool(self._out)}
        news: dict[str, Any] = self._checks() | extras
        if self._out:  # A cause may name the owner's servers and folders, and the files are public.
            news["notes"] = [f"{note.partition(': ')[0]}." for note in news["notes"]]
        return {"watch": news}

    def as_json(self) -> dict[str, Any]:
        terms = terms_for_a_newcomer(self._chronicle, self._watcher.head)
        estimate = None if self._speed is None else terms.estimate(self._speed)
        return self._checks() | {"estimate": estimate} | report_of(self._chronicle)

    async def once(self) -> None:
        await self._look()
        await self._write()
        await self._track()
        self._tell()

    async def keep_current(self, until_final: bool) -> None:
        """An outage or a bad record is shown, and tried again. What was checked before stays."""
        while True:
            setbacks = []
            for step, title in ((self._look, "Reading the run"), (self._track, "Logging")):
                try:
                    await step()
                except (Unavailable, Malformed, OSError) as error:
                    setbacks.append(printable(masked(f"{title} failed: {error}"), 500))
            self._setback = setbacks
            await self._write()
            self._tell()
            if until_final and self._watcher.head.final and not setbacks:
                return
            await asyncio.sleep(self._watcher.pause_seconds)

    async def _look(self) -> None:
        await self._watcher.look()
        self._looked = time.time()

    async def _track(self) -> None:
        for tracker in self._trackers:
            rounds = scalars_of(self._chronicle, tracker.last_round)
            await tracker.log(self._watcher.head.run, rounds)

    async def _write(self) -> None:
        """The files of the last round are written again, as the next record has its pay."""
        news, (written, since) = (self._chronicle.revision, self._checks()), self._written
        if not self._out or news == written:
            return
        for name in self.site.names(since):
            if make := self.site.maker(name):
                await asyncio.to_thread(write_bytes, self._out / name, make())
        current = {self._out / name for name in self.site.names()}
        for pattern in ("grid-*.js", "verdicts-*.js"):
            for stale in set((self._out / "data").glob(pattern)) - current:
                stale.unlink()
        self._written = news, self._watcher.head.shown_round

    def _tell(self) -> None:
        head = self._watcher.head
        end = ", and the run is complete" if head.final else ""
        lines = [f"round {head.shown_round}: held-out loss {head.loss / MICRO:.4f}{end}"]
        lines += [f"Note: {note}" for note in self._checks()["notes"]]
        if not self._chronicle.is_complete:
            lines.append("Note: Some records are missing, so the totals are partial.")
        for line in lines:
            if line not in self._said:
                self._say(line)
        self._said = lines

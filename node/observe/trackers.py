"""Each round's figures to TensorBoard and to Weights & Biases, which are optional extras.

Each tracker has a thread of its own, so one that is slow or down delays nothing else.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

from node.observe.chronicle import Chapter, Chronicle
from node.protocol.errors import ConfigError, Unavailable
from node.protocol.run import Run

CLOSING_SECONDS = 20
PROJECT_PATTERN = r"^([\w.-]+/)?[\w.-][\w. -]*$"
Scalars = dict[str, float]


class _Writer(Protocol):
    def write(self, rounds: Mapping[int, Scalars]) -> None: ...

    def close(self) -> None: ...


class _TensorBoard:
    def __init__(self, folder: Path, name: str, run: Run) -> None:
        from tensorboard.summary import Writer

        self._writer = Writer(str((folder / f"{run.id[:12]}-{name}").resolve()))

    def write(self, rounds: Mapping[int, Scalars]) -> None:
        for number, scalars in rounds.items():
            for tag, value in scalars.items():
                self._writer.add_scalar(tag, value, number)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class _WeightsAndBiases:
    """Sends the figures alone: no code, command line, output, host name or error report."""

    def __init__(self, project: str, folder: Path | None, name: str, run: Run) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        entity, _, project = project.rpartition("/")
        settings = wandb.Settings(
            console="off",
            silent=True,
            host="muster",
            save_code=False,
            disable_code=True,
            disable_git=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
            finish_timeout=CLOSING_SECONDS / 2,
        )
        self._run = wandb.init(
            entity=entity or None,
            project=project,
            dir=os.environ.get("WANDB_DIR") or folder,
            id=f"{run.id[:12]}-{name}",
            name=f"{run.spec.name} {name}",
            group=run.id[:12],
            resume="allow",
            settings=settings,
        )
        self._teardown, self._first = wandb.teardown, self._run.step

    def write(self, rounds: Mapping[int, Scalars]) -> None:
        for number, scalars in rounds.items():
            if number >= self._first:  # A resumed run has the earlier ones.
                self._run.log(scalars, step=number, commit=True)

    def close(self) -> None:
        self._run.finish()
        self._teardown()


class Tracker:
    """Opens with the first round. After a failure, the next call makes up for what was missed."""

    def __init__(self, title: str, extra: str, open_writer: Callable[[Run], _Writer]) -> None:
        if not find_spec(extra):
            raise ConfigError(
                f"{title} is not installed: in muster's folder, run `.venv/bin/pip install "
                f"--no-deps -r requirements-trackers.lock`, or install muster-node[{extra}]"
            )
        self.title, self.last_round, self._open_writer = title, -1, open_writer
        self._writer: _Writer | None = None
        self._thread = ThreadPoolExecutor(1)

    async def log(self, run: Run, rounds: Mapping[int, Scalars]) -> None:
        def write() -> None:
            if new := {n: scalars for n, scalars in rounds.items() if n > self.last_round}:
                self._writer = self._writer or self._open_writer(run)
                self._writer.write(new)
                self.last_round = max(new)

        await self._in_thread(write)

    async def close(self) -> None:
        await self._in_thread(lambda: self._writer.close() if self._writer else None)
        self._thread.shutdown()

    async def _in_thread(self, work: Callable[[], object]) -> None:
        try:
            await asyncio.wrap_future(self._thread.submit(work))
        except Exception as error:  # noqa: BLE001  Neither library says what it raises.
            raise Unavailable(f"cannot log to {self.title}: {error}") from None


@dataclass(frozen=True)
class Destinations:
    """Where figures go. `name` tells this writer from the others of the same run."""

    name: str
    tensorboard: Path | None = None
    wandb: str | None = None
    """A project, or ENTITY/PROJECT."""
    wandb_folder: Path | None = None

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[list[Tracker]]:
        trackers = []
        if self.tensorboard:
            to_folder = partial(_TensorBoard, self.tensorboard, self.name)
            trackers.append(Tracker("TensorBoard", "tensorboard", to_folder))
        if self.wandb:
            to_project = partial(_WeightsAndBiases, self.wandb, self.wandb_folder, self.name)
            trackers.append(Tracker("Weights & Biases", "wandb", to_project))
        try:
            yield trackers
        finally:
            for tracker in trackers:
                with suppress(Unavailable, TimeoutError):
                    await asyncio.wait_for(tracker.close(), CLOSING_SECONDS)


def scalars_of(chronicle: Chronicle, after: int) -> dict[int, Scalars]:
    """The run's figures in each round after this one."""
    chapters: Sequence[Chapter] = chronicle.chapters
    per_block, timing = chronicle.pace.of_blocks(each.span for each in chapters)

    def scalars(chapter: Chapter) -> Scalars:
        speed = chapter.round_tokens / chronicle.pace.seconds_of(chapter.span, per_block)
        return {
            "loss/held_out": chapter.loss,
            **{f"source_loss/{name}": loss for name, loss in chapter.source_losses.items()},
            "run/tokens": chapter.tokens,
            "run/learning_rate": chapter.learning_rate,
            **({} if timing == "assumed" else {"run/tokens_per_second": speed}),
            **{f"uids/{status}": count for status, count in chapter.statuses.items()},
        }

    return {each.span.round: scalars(each) for each in chapters if each.span.round > after}

"""Scores a model with lm-evaluation-harness, and keeps the scores: repo -> tag -> `Scores`."""

import os
from importlib.util import find_spec
from math import isfinite
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from node.protocol.errors import ConfigError, Malformed, MusterError, printable
from node.protocol.spec import ModelSpec
from node.store.files import write_bytes
from node.text import decode_text, read_file


class Settings(BaseModel):
    """All that a score depends on, besides the model and the task."""

    limit: int | None = None
    shots: int | None = None
    chat: bool = False


class Scores(BaseModel):
    settings: Settings
    asked: list[str]
    """The tasks as they were named. A group of tasks gives scores under its members' names too."""
    tasks: dict[str, dict[str, float]]
    """Task -> metric -> value."""


AllScores = dict[str, dict[str, Scores]]
ALL_SCORES = TypeAdapter(AllScores)


def read_scores(path: Path) -> AllScores:
    try:
        return ALL_SCORES.validate_json(decode_text(read_file(path, "scores file"), path))
    except ValidationError:
        raise ConfigError(f"{path} does not hold scores of tasks: name another --out") from None


def write_scores(path: Path, scores: AllScores) -> None:
    write_bytes(path, ALL_SCORES.dump_json(scores, indent=4) + b"\n")


class Harness:
    """Finds the tasks once, so that a wrong name is reported before any download."""

    def __init__(self, tasks: list[str], folder: Path | None, device: str, batch: int) -> None:
        if not find_spec("lm_eval"):
            raise ConfigError(
                "--tasks needs lm-evaluation-harness: in muster's folder, run "
                "`.venv/bin/pip install --no-deps -r requirements-tasks.lock`"
            )
        if folder and not folder.is_dir():
            raise ConfigError(f"--task-path {folder} is not a folder")
        # The datasets library otherwise reports each load, even that of a local file.
        os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        from lm_eval.tasks import TaskManager

        def unknown() -> list[str]:
            return [name for name in tasks if name not in self._manager.all_tasks]

        # The harness takes many seconds to index its own tasks, so it is spared that if possible.
        self._manager = TaskManager(include_path=folder and str(folder), include_defaults=False)
        if unknown():
            self._manager = TaskManager(include_path=folder and str(folder))
        if names := unknown():
            raise ConfigError(
                f"there is no task {names[0]}: `lm_eval ls tasks` lists the harness's own, "
                "and --task-path names a folder with yours"
            )
        self._device, self._batch = device, batch

    def score(self, model: Path, tasks: list[str], settings: Settings) -> Scores:
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM

        from node.training import fresh, loading

        # Loaded by muster, which never unpickles weights or runs a repo's code.
        try:
            tokenizer = fresh.load_tokenizer(ModelSpec(pretrained=str(model)))
            stock = loading.pretrained(model).to(self._device).eval()
        except Exception as error:  # noqa: BLE001  A stranger's files can fail in any way.
            raise Malformed(printable(error)) from None
        if tokenizer.eos_token is None:  # The harness needs one to begin a text and to pad with.
            tokenizer.eos_token = tokenizer.convert_ids_to_tokens(0)
        try:
            found: Any = simple_evaluate(
                HFLM(stock, tokenizer=tokenizer, batch_size=self._batch),
                tasks=list(tasks),
                task_manager=self._manager,
                limit=settings.limit,
                num_fewshot=settings.shots,
                apply_chat_template=settings.chat,
                log_samples=False,
            )
        except Exception as error:  # A task can fail in any way, as can loading its data.
            cause = printable(f"{type(error).__name__}: {error}")
            raise MusterError(f"lm-evaluation-harness failed with {cause}") from error
        results = {task: _metrics(values) for task, values in found["results"].items()}
        return Scores(settings=settings, asked=tasks, tasks=results)


def _metrics(values: dict[str, Any]) -> dict[str, float]:
    """The harness names a metric "acc,none", after its filter, and has labels among them."""
    return {
        name.removesuffix(",none"): value
        for name, value in values.items()
        if "," in name and isinstance(value, int | float) and isfinite(value)
    }

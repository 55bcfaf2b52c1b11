"""Reads, writes and plots `muster eval`'s results.json: repo -> tag -> a list of losses."""

import json
import re
from pathlib import Path
from statistics import fmean

from pydantic import TypeAdapter, ValidationError

from node.config.files import read_at_most
from node.protocol.errors import ConfigError, printable
from node.store.files import replacing, write_bytes
from node.store.history import run_of_tag
from node.text import decode_text

MAX_BYTES = 4 << 20

Results = dict[str, dict[str, list[float]]]
RESULTS = TypeAdapter(Results)


def tag_order(tag: str) -> list[tuple[int, str]]:
    """A key that sorts tags by their numbers, so that 9 comes before 10. A run's id stays text."""
    run = re.match(r"[0-9a-f]{12}(?=\.\d+\.\d+$)", tag)
    words = re.findall(r"\d{1,18}|\D+", tag[run.end() if run else 0 :])
    return [(-1, run[0] if run else "")] + [
        (int(w), "") if w.isdecimal() else (-1, w) for w in words
    ]


def curve(losses: dict[str, list[float]]) -> list[tuple[str, float]]:
    return [(tag, fmean(losses[tag])) for tag in sorted(losses, key=tag_order) if losses[tag]]


def curves_of(results: Results) -> dict[str, list[tuple[str, float]]]:
    """By repo. A repo with the tags of several runs has a curve for each."""
    curves: dict[str, list[tuple[str, float]]] = {}
    for repo, losses in results.items():
        several = len(set(map(run_of_tag, losses)) - {None}) > 1
        for tag, loss in curve(losses):
            run = run_of_tag(tag) if several else None
            curves.setdefault(f"{repo}, run {run}" if run else repo, []).append((tag, loss))
    return curves


def read_results(path: Path) -> Results:
    raw = read_at_most(path, "results file", MAX_BYTES)
    try:
        return RESULTS.validate_json(decode_text(raw, path))
    except ValidationError as error:
        cause = printable(error.errors()[0]["msg"])
        raise ConfigError(
            f"{path} does not map repos to tags to lists of losses: {cause}"
        ) from None


def write_results(path: Path, results: Results) -> None:
    ordered = {
        repo: {tag: losses[tag] for tag in sorted(losses, key=tag_order)}
        for repo, losses in results.items()
    }
    write_bytes(path, json.dumps(ordered, indent=4).encode() + b"\n")


def _positions(tags: list[str]) -> tuple[list[int], str]:
    """The round of a tag such as RUN.ROUND.STEP, or the tag's own number, or its place."""
    found = [re.fullmatch(r"\w+\.(\d{1,18})\.\d+|\D*(\d{1,18})", tag) for tag in tags]
    numbers = [int(match[1] or match[2]) for match in found if match]
    if len(set(numbers)) < len(tags) or numbers != sorted(numbers):
        return list(range(len(tags))), "tags, in order"
    return numbers, "round" if all(match and match[1] for match in found) else "tag"


def plot(results: Results, path: Path) -> None:
    """Draw one panel a repo, side by side on one scale, with the other repos' curves behind it."""
    from matplotlib.figure import Figure

    if not (curves := curves_of(results)):
        raise ConfigError("there are no losses to plot")
    figure = Figure((1 + 4.5 * len(curves), 4), layout="constrained")
    if (kind := path.suffix[1:].lower() or "png") not in ("png", "svg", "pdf"):
        raise ConfigError(f"cannot plot to {path}: use .png, .svg or .pdf")
    panels = figure.subplots(1, len(curves), sharex=True, sharey=True, squeeze=False)[0]
    for panel, repo in zip(panels, curves, strict=True):
        for other, points in curves.items():
            positions, unit = _positions([tag for tag, _ in points])
            style = (
                {"color": "C0", "marker": "."} if other == repo else {"color": "0.8", "zorder": 1}
            )
            panel.plot(positions, [loss for _, loss in points], **style)
            if other == repo:
                panel.set_xlabel(unit)
        panel.set_title(printable(repo, 60), fontsize=10, parse_math=False)
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("held-out loss (nats)")
    with replacing(path) as partial:
        figure.savefig(partial, format=kind, dpi=130)

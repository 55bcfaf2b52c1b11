"""The board as Prometheus metrics. Every label value is a word of ours, never a peer's."""

from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from node.observe import events
from node.observe.board import Board
from node.observe.events import Phase
from node.protocol.reasons import Status


def registry_of(board: Board) -> CollectorRegistry:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_Metrics(board))
    return registry


def _family(kind: Any, name: str, text: str, values: Any, label: str = "") -> Metric:
    """A value of None is not yet known, and gives no sample."""
    family = kind(f"muster_{name}", text, labels=[label] if label else [])
    for key, value in values.items() if isinstance(values, Mapping) else [("", values)]:
        if value is not None:
            family.add_metric([str(key)] if label else [], float(value))
    metric: Metric = family
    return metric


class _Metrics(Collector):
    def __init__(self, board: Board) -> None:
        self._board = board

    def collect(self) -> Iterator[Metric]:
        status = self._board.status()
        labels = ("version", "role", "hotkey", "uid", "run")
        info = GaugeMetricFamily("muster_info", "Who this node is.", labels=labels)
        info.add_metric(["" if status[key] is None else str(status[key]) for key in labels], 1)
        yield info
        kinds = ("device", "hardware", "precision")
        device = GaugeMetricFamily("muster_device_info", "What the node computes on.", labels=kinds)
        if status["device"]:
            device.add_metric([status[key] for key in kinds], 1)
        yield device
        yield from (_family(GaugeMetricFamily, *row) for row in self._gauges(status))
        yield from (_family(CounterMetricFamily, *row) for row in self._counters())

    def _gauges(self, status: dict[str, Any]) -> list[tuple[Any, ...]]:
        board = self._board
        verdict = board.last(events.Judged, "status")
        return [
            ("healthy", "1 if the main loop makes progress.", status["healthy"]),
            ("in_sync", "1 if the node holds the newest decided state.", status["in_sync"]),
            ("paused", "1 if the operator has paused training.", status["paused"]),
            ("reachable", "1 if a validator could dial this node.", status["reachable"]),
            ("round", "The round in progress.", status["round"]),
            ("decided_round", "The newest round that was applied.", status["decided_round"]),
            ("progress_rounds", "The run's rounds that are used up.", status["progress"]),
            ("run_tokens", "In all the updates that the weights hold.", status["tokens"]),
            ("run_paused", "1 if the owner has paused the run.", status["run_paused"]),
            ("run_closing", "1 while the run's last updates are judged.", status["closing"]),
            ("run_left_seconds", "Until the run ends, by estimate.", status["seconds_left"]),
            ("learning_rate", "At the start of this round.", status["learning_rate"]),
            ("amendments", "Those that the run has adopted.", len(status["amendments"])),
            ("phase", "1 for the current phase.", {p: p is board.phase for p in Phase}, "phase"),
            ("held_out_loss", "Of the agreed state, in nats.", status["loss"]),
            ("training_loss", "Over the latest local steps, in nats.", status["training_loss"]),
            ("tokens_per_second", "Over the latest local steps.", status["tokens_per_second"]),
            ("uids", "UIDs by their status in the newest record.", board.statuses(), "status"),
            ("verdict", "1 for this node's status.", {s: s is verdict for s in Status}, "status"),
            ("weight_ratio", "This node's share of the pay.", board.last(events.Judged, "weight")),
            ("credit_tokens", "For the last judged update.", board.last(events.Judged, "credit")),
            ("published_timestamp_seconds", "The last checkpoint.", board.when(events.Published)),
            ("weights_timestamp_seconds", "The last weights set.", board.when(events.WeightsSet)),
        ]

    def _counters(self) -> list[tuple[Any, ...]]:
        board = self._board
        verdicts = {status: board.verdicts[status] for status in Status}
        return [
            ("verdicts", "This node's verdicts.", verdicts, "status"),
            ("applied_rounds", "Records applied.", board.counts[events.Applied]),
            ("void_rounds", "Rounds that decided nothing.", board.counts[events.Void]),
            ("void_causes", "Void rounds by their cause.", board.void_causes, "cause"),
            ("checkpoints", "Checkpoints pushed.", board.counts[events.Published]),
            ("weight_settings", "Times that weights were set.", board.counts[events.WeightsSet]),
            ("alerts", "Failures that need the operator.", board.counts[events.Alert]),
            ("troubles", "Failures that the node outlived.", board.trouble_counts, "task"),
            (
                "p2p_bytes",
                "Exchanged with peers, as of the last round.",
                board.traffic,
                "direction",
            ),
            ("training_seconds", "Time spent on steps, overlapped too.", board.training_seconds),
            ("phase_seconds", "Time spent in each phase.", board.phase_seconds(), "phase"),
        ]

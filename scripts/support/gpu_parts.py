"""The measurements of scripts/check-gpu. Each prints its findings as soon as it has them.

Arguments: the part's name, and the script's options as JSON.
"""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch._dynamo.utils import counters

from node.config.files import load_recipe
from node.data.corpus import Batch
from node.data.masks import FIRST
from node.exchange.exchange import Encoder, Exchange, Part
from node.exchange.layout import Layout, Vector, layer_of
from node.exchange.state import State
from node.planning.bench import device_name
from node.planning.bench_judging import LEAST_SAMPLES, time_judging
from node.planning.gpus import GPUS
from node.protocol.errors import MusterError
from node.protocol.spec import DataSpec, ExchangeSpec, TrainingSpec
from node.protocol.units import FACTOR_UNIT
from node.rehearsal.reference import MODEL
from node.training import fresh
from node.training.attention import choose_attention
from node.training.devices import has_bf16, pick_device
from node.training.encoder import DeviceEncoder
from node.training.fastest import compile_now, faster_encoder
from node.training.flops import forward_flops
from node.training.model import LanguageModel
from node.training.needs import Needs
from node.training.trainer import Trainer

SPEC = Path(__file__).parents[2] / "configs" / "runs" / "llama-1b.toml"
WARM_STEPS, TIMED_STEPS, RATE = 2, 3, 1e-4
COMPARED_WEIGHTS = 1 << 26


def say(**findings: Any) -> None:
    print(json.dumps(findings), flush=True)


class Subject:
    """The device, and the model and batches that every part uses."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.device = device = pick_device(options["device"])
        on_gpu, name = device.type == "cuda", device_name(device)
        self.bf16, self.recipe = on_gpu and has_bf16(device), load_recipe(SPEC)
        known = (gpu.peak_tflops for make, gpu in GPUS.items() if make in name)
        self.peak = options["peak_tflops"] or next(known, None)
        if options["size"] == "full" or (on_gpu and not options["size"]):
            config, rows = fresh.described(self.recipe.model), 64
            spare = torch.cuda.mem_get_info(device)[1] - 20e9 if on_gpu else 0
            fitting = max(size for size in (1, 2, 4, 8) if size == 1 or size * 4e9 < spare)
        else:
            config, rows, fitting = MODEL | {"vocab_size": 256}, 4, 2
            few = self.recipe.scoring.model_copy(update={"samples": LEAST_SAMPLES})
            short = DataSpec(sequence_length=32, held_out=8)
            self.recipe = self.recipe.model_copy(update={"data": short, "scoring": few})
            if not on_gpu:  # Compiling for a CPU takes minutes, and says nothing about a GPU.
                torch.compiler.set_stance(force_backend="eager")
        if on_gpu:
            torch.cuda.set_device(device.index or 0)
        torch.manual_seed(0)
        self.module = fresh.skeleton(config, str(device))
        self.needs = Needs(self.recipe, config, self.module.num_parameters())
        self.micro_batch = options["micro_batch"] or fitting
        self.length = self.recipe.data.sequence_length
        shape = WARM_STEPS + TIMED_STEPS, rows, self.length + 1
        self.batches = np.random.default_rng(0).integers(config["vocab_size"], size=shape)
        self.packed = _packed(self.batches, chats=False)
        self.chats = _packed(self.batches, chats=True)
        say(device=name, on_gpu=on_gpu, parameters=self.module.num_parameters())
        say(bf16=self.bf16, batch_size=rows, micro_batch=self.micro_batch)

    def _clock(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return perf_counter()

    def seconds(self, name: str, work: Callable[[], object]) -> None:
        began = self._clock()
        work()
        say(**{f"{name}_seconds": round(self._clock() - began, 3)})

    @contextmanager
    def watching_memory(self, name: str, estimate: int | None = None) -> Iterator[None]:
        if on_gpu := self.device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self.device)
        yield
        if on_gpu:
            say(**{f"{name}_peak_gb": round(torch.cuda.max_memory_allocated(self.device) / 1e9, 2)})
        if estimate:
            say(**{f"{name}_estimated_gb": round(estimate / 1e9, 2)})

    def time(
        self, name: str, step: Callable[[Batch], float | torch.Tensor], batches: Batch
    ) -> None:
        for batch in batches[:WARM_STEPS]:
            step(batch)
        with self.watching_memory(name):
            began = self._clock()
            losses = [step(batch) for batch in batches[WARM_STEPS:]]
            speed = batches[WARM_STEPS:, :, 1:].size / (self._clock() - began)
        if not np.isfinite(float(losses[-1])):
            raise MusterError(f"the {name} loop's loss is not finite")
        flops = 3 * forward_flops(self.module, self.length) * speed
        mfu = self.peak and round(flops / (self.peak * 1e12), 4)
        say(**{f"{name}_tokens_per_second": round(speed), f"{name}_mfu": mfu})


def _packed(tokens: Batch, chats: bool) -> Batch:
    """Documents that are on average as long as a row, as web text's are.

    Chats are a quarter as long, and half of their tokens are masked.
    """
    draws, length = np.random.default_rng(1), tokens.shape[-1]
    first = draws.random(tokens.shape) < (4 if chats else 1) / length
    prompts = chats & (np.arange(length) // (length // 8) % 2 == 0)
    return np.where(first, ~tokens & ~FIRST, np.where(prompts, ~tokens, tokens))


def training(subject: Subject) -> None:
    model = LanguageModel(subject.module)
    spec = TrainingSpec(batch_size=subject.batches.shape[1])
    trainer = Trainer(model, spec, subject.micro_batch, subject.bf16, False)
    before, step = _some_weights(model), partial(trainer.step, rate=RATE)
    subject.time("eager", step, subject.batches)
    change, encoder = before - _some_weights(model), DeviceEncoder(subject.device)
    same = (
        _digests(codec, before, change, encoder) == _digests(codec, before, change, None)
        for codec in ("2bit", "thin")
    )
    say(one_digest=bool(change.any()) and all(same))
    say(encodes_on_device=bool(faster_encoder(subject.device, subject.recipe.exchange)))

    subject.seconds("compile", lambda: compile_now(trainer, subject.length))
    graphs = counters["stats"]["unique_graphs"]
    subject.time("muster", step, subject.batches)
    subject.time("packed", step, subject.packed)
    subject.time("chats", step, subject.chats)
    for rows in range(1, trainer.micro_batch + 1):
        step(subject.packed[0, :rows])
    say(recompilations=counters["stats"]["unique_graphs"] - graphs)

    model.uncompile()
    del step  # With the optimizers' state.
    trainer = Trainer(model, spec, 1, subject.bf16, True)
    with subject.watching_memory("least", subject.needs.device(True, False, bf16=subject.bf16)):
        trainer.step(subject.packed[0, :2], RATE)


def _some_weights(model: LanguageModel) -> Vector:
    """From every tensor, so that changes of all sizes are among them."""
    each = COMPARED_WEIGHTS // len(model.parameters)
    parts = [parameter.detach().flatten()[:each] for parameter in model.parameters.values()]
    return torch.cat(parts).cpu().numpy()


def _digests(codec: str, weights: Vector, change: Vector, encoder: Encoder | None) -> list[str]:
    """Of the states after two rounds, of which the second has the first's error feedback."""
    exchange = Exchange(ExchangeSpec(codec=codec), len(weights))
    state = State.at_rest(Layout((("weights", (len(weights),)),)), weights)
    residual, digests = np.zeros_like(weights), []
    for _ in range(2):
        pieces, residual = exchange.encode(change, residual, encoder)
        parts = ([Part(FACTOR_UNIT, FACTOR_UNIT, piece)] for piece in pieces)
        state = exchange.step(state, [exchange.reduce(*pair) for pair in enumerate(parts)])
        digests.append(state.digest)
    return digests


def plain(subject: Subject) -> None:
    """The whole model compiled with its loss, and torch's own AdamW and Muon."""
    module, device = subject.module.train(), subject.device
    choose_attention(module)  # Compiled, transformers would pass a mask, and lose flash attention.
    named, compiled = dict(module.named_parameters()), torch.compile(module)
    matrices = [name for name, p in named.items() if p.ndim == 2 and layer_of(name) is not None]
    optimizers = [
        torch.optim.AdamW([p for n, p in named.items() if n not in matrices], RATE, fused=True),
        torch.optim.Muon([named[name] for name in matrices], RATE),
    ]

    def step(batch: Any) -> torch.Tensor:
        tokens = torch.from_numpy(batch[:, :-1].copy())
        tokens = tokens.pin_memory() if device.type == "cuda" else tokens
        parts = tokens.to(device, non_blocking=True).split(subject.micro_batch)
        for part in parts:
            with torch.autocast(device.type, torch.bfloat16, enabled=subject.bf16):
                loss = compiled(input_ids=part, labels=part, use_cache=False).loss
            (loss / len(parts)).backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    subject.time("plain", step, subject.batches)


def judging(subject: Subject) -> None:
    recipe, model, bf16 = subject.recipe, LanguageModel(subject.module), subject.bf16
    with subject.watching_memory("judge", subject.needs.device(False, True, bf16=bf16)):
        times = time_judging(model, recipe, bf16, recipe.scoring.samples)
    say(judge_seconds=times.update_seconds, judge_round_seconds=times.round_seconds)
    subject.seconds("losses", lambda: model.losses(subject.packed[0, : recipe.scoring.samples]))
    subject.seconds("download", model.weights)
    subject.seconds("upload", partial(model.set_weights, model.weights()))


if __name__ == "__main__":
    part = {"training": training, "plain": plain, "judging": judging}[sys.argv[1]]
    try:
        part(Subject(json.loads(sys.argv[2])))
    except MusterError as error:
        sys.exit(f"check-gpu: {error}")

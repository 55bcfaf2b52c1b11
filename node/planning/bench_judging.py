"""Times a validator's judge on this machine, with made-up updates and random tokens."""

from dataclasses import dataclass, replace
from time import perf_counter

import numpy as np

from node.data.local import MIN_TRAINING_SEQUENCES, LocalCorpus
from node.exchange.exchange import CODECS, exchange_for
from node.exchange.state import State
from node.proof.inputs import RoundInputs, Updates
from node.proof.judge import Judge
from node.protocol.deciding import Facts
from node.protocol.head import Head
from node.protocol.messages import Manifest, Presence, Stretch
from node.protocol.record import Finding, Panel
from node.protocol.run import Run
from node.protocol.schedule import Schedule
from node.protocol.spec import DataSpec, Genesis, ModelSpec, Recipe, RunSpec, ValidatorSpec
from node.protocol.wire import Signed, canonical, digest_of
from node.training.gradients import GradientMeter
from node.training.model import LanguageModel

LEAST_SAMPLES = 8
_HOTKEYS = "A" * 48, "B" * 48
_DIGEST = "0" * 64


@dataclass(frozen=True)
class JudgingTimes:
    """A round of n updates takes `round_seconds + n * update_seconds`."""

    update_seconds: float
    round_seconds: float


def affordable_samples(recipe: Recipe, tokens_per_second: float, seconds: float) -> int:
    """The samples with which timing takes about so long, on a device that trains at this speed."""
    samples = recipe.scoring.samples
    rows = 5 * samples + recipe.data.held_out // 3
    share = seconds * tokens_per_second / (rows * recipe.data.sequence_length)
    return min(samples, max(LEAST_SAMPLES, int(share * samples)))


def time_judging(model: LanguageModel, recipe: Recipe, bf16: bool, samples: int) -> JudgingTimes:
    """Judges two updates. The first also pays for warming up, so the second gives their cost.

    With fewer `samples` than the run's, the times are scaled up in proportion, and so err high.
    """
    scale = recipe.scoring.samples / samples
    held_out = max(1, round(recipe.data.held_out / scale))
    data = DataSpec(sequence_length=recipe.data.sequence_length, held_out=held_out)
    shape = held_out + MIN_TRAINING_SEQUENCES + 4 * samples, data.sequence_length + 1
    vocabulary = model.module.get_input_embeddings().num_embeddings
    tokens = np.random.default_rng(0).integers(vocabulary, size=shape, dtype=np.uint32)
    run = _run(recipe, data, samples, model.layout.size)
    inputs = _inputs(run, State.at_rest(model.layout, model.weights()))
    judge = Judge(
        LocalCorpus.of_rows(tokens, held_out), GradientMeter(model, bf16), lambda *_: False
    )

    began, draft = perf_counter(), judge.draft(inputs)
    drafted, trial = perf_counter(), judge.trial(draft)
    record, state = draft.conclude(replace(trial, rise=0))
    pieces = dict(zip(draft.digests, draft.pieces, strict=True))
    updates = Updates(inputs.updates.manifests, lambda d: pieces.get(d) or inputs.updates.read(d))
    prober = judge.prober(Head(run, Signed(record, _DIGEST, b"", "")), state, updates, 2)
    prober.probe_next()
    first = perf_counter()
    prober.probe_all()
    update = (drafted - began) / 2 + perf_counter() - first
    once = max(0.0, perf_counter() - began - 2 * update)
    return JudgingTimes(round(scale * update, 4), round(scale * once, 4))


def _run(recipe: Recipe, data: DataSpec, samples: int, parameters: int) -> Run:
    """A run with those of the recipe's settings that judging depends on."""
    genesis = Genesis(
        repo="bench/judging",
        state=_DIGEST,
        loss=0,
        parameters=parameters,
        buffers=(),
        buffers_digest=_DIGEST,
        config=_DIGEST,
        files={},
        byte_tokens=False,
        data=_DIGEST,
    )
    anyone = {
        "samples": samples,
        "trusted": (),
        "test_work": True,
        "min_miners": 1,
        "max_updates": len(_HOTKEYS),
    }
    spec = RunSpec(
        name="bench",
        netuid=0,
        rounds=recipe.rounds,
        model=ModelSpec(config={}),
        data=data,
        training=recipe.training,
        exchange=recipe.exchange,
        scoring=recipe.scoring.model_copy(update=anyone),
        schedule=Schedule(start_block=1),
        validators=ValidatorSpec(first=_HOTKEYS),
        genesis=genesis,
    )
    return Run.seal(spec)


def _inputs(run: Run, state: State) -> RoundInputs:
    """Each update is slight noise, which does no harm. One piece of it is repeated throughout."""
    codec, block = CODECS[run.spec.exchange.codec], run.round(1).commit
    counts = [where.stop - where.start for where in exchange_for(run, 1).ranges]
    pieces, manifests, arrivals = dict[str, bytes](), {}, []
    for uid, hotkey in enumerate(_HOTKEYS):
        noise = np.random.default_rng(uid).standard_normal(counts[0], np.float32) / np.float32(1e5)
        encoded = {count: codec.encode(noise[:count]) for count in set(counts)}
        digests = {count: digest_of(data) for count, data in encoded.items()}
        pieces |= {digests[count]: data for count, data in encoded.items()}
        manifest = Manifest(
            run=run.id,
            round=1,
            signer=hotkey,
            parent=run.id,
            claim=(Stretch(block=block, steps=run.spec.training.inner_steps),),
            pieces=tuple(digests[count] for count in counts),
        )
        manifests[digest := digest_of(canonical(manifest))] = manifest
        arrivals.append(
            Finding(
                uid=uid, hotkey=hotkey, registered=0, presence=Presence.TRAINING, manifest=digest
            )
        )
    panel = Panel(validators=_HOTKEYS, reporters=_HOTKEYS)
    facts = Facts(1, _DIGEST, panel, arrivals, ((block, _DIGEST),))
    return RoundInputs(Head(run), state, facts, Updates(manifests, pieces.__getitem__))

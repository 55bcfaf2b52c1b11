"""What a launched run takes from its owner's machine: its lengths, and whether it needs LoRA.

Its chain waits for the training, so the run is as long as the data and the machine make worthwhile.
"""

import os
from dataclasses import dataclass
from math import ceil

import torch

from node.protocol.errors import ConfigError
from node.protocol.spec import LoraSpec, Recipe, bounded_batch
from node.runs.defaults import MOST_EPOCHS, Values, multiple_of
from node.runs.surveying import ModelFacts
from node.training.devices import has_bf16, pick_device
from node.training.needs import DEVICE_OVERHEAD, HOST_OVERHEAD, Needs, host_memory

ROUNDS = 6
"""A short run has this many. Each costs a validator about 130 sequences of measuring."""
MOST_INNER_STEPS = 50
LEAST_STEPS_AN_EPOCH = 32
CPU_FLOP_A_CORE = 1.2e13
"""About four minutes' work. On a CPU, the data is repeated only as far as that allows."""
_LORA_MODULES = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Machine:
    memory: int
    """The bytes of its device that a node's models may take."""
    is_gpu: bool
    bf16: bool
    cores: int


def this_machine(device_name: str) -> Machine:
    device = pick_device(device_name)
    if is_gpu := device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory - DEVICE_OVERHEAD
    else:  # A quarter is left for the agreed state, the devnet and other programs.
        memory = host_memory()[0] * 3 // 4 - HOST_OVERHEAD
    return Machine(max(0, memory), is_gpu, has_bf16(device), len(os.sched_getaffinity(0)))


def cut(model: ModelFacts, machine: Machine, longest_chat: int, tokens: int) -> Values:
    """Long enough to keep chats whole, and short enough for little data to give many sequences."""
    for_text = min(1024 if machine.is_gpu else 128, tokens // 128)
    wanted = max(32, longest_chat, for_text if machine.is_gpu or not longest_chat else 0)
    most = 4096 if machine.is_gpu else 1024
    length = min(multiple_of(16, wanted), most, model.positions or most)
    return {"sequence_length": length, "held_out": 256 if machine.is_gpu else 32}


def lengths(
    chosen: Values, draft: Recipe, model: ModelFacts, machine: Machine, sequences: int, miners: int
) -> Values:
    """The batch, the steps of a round, and the rounds. The swarm sees the data at least once.

    `draft` is `chosen`, validated, and `sequences` the number that the data has to train on.
    """
    own, training, length = chosen.get("training", {}), draft.training, draft.data.sequence_length
    most = max(2, (16_384 if machine.is_gpu else 512) // length)
    batch = min(max(2, sequences // LEAST_STEPS_AN_EPOCH), most)
    batch = bounded_batch(batch, training.min_batch_size, training.max_batch_size)
    batch = training.batch_size if "batch_size" in own else batch
    drawn: float = MOST_EPOCHS * sequences
    if not machine.is_gpu:
        drawn = min(drawn, machine.cores * CPU_FLOP_A_CORE / (6 * model.parameters * length))
    steps = max(drawn, sequences / miners) / batch
    inner_steps = max(min(int(steps / ROUNDS), MOST_INNER_STEPS), 2, training.overlap_steps)
    inner_steps = training.inner_steps if "inner_steps" in own else inner_steps
    rounds = max(round(steps / inner_steps), ceil(sequences / miners / batch / inner_steps))
    return {"rounds": rounds, "training": {"inner_steps": inner_steps, "batch_size": batch}}


def lora_if_needed(draft: Recipe, model: ModelFacts, machine: Machine) -> LoraSpec | None:
    """For a validator that also trains, and so holds the model twice."""

    def need(trained: int, frozen: int) -> int:
        spec = draft.model_copy(update={"training": training})
        return Needs(spec, model.config, trained, frozen).device(True, True, bf16=machine.bf16)

    optimizer = "adamw" if draft.model.pretrained else "muon"
    training = draft.training.model_copy(update={"optimizer": optimizer})
    if (least := need(model.parameters, 0)) <= machine.memory:
        return None
    if draft.model.pretrained:
        lora = LoraSpec(modules=tuple(name for name in _LORA_MODULES if name in model.projections))
        if (least := need(adapter_parameters(lora, model), model.parameters)) <= machine.memory:
            return lora
    raise ConfigError(
        f"a model of {model.parameters:,} parameters needs about {least / 1e9:.1f} GB here"
        f"{', even with LoRA' * bool(draft.model.pretrained)}, and the "
        f"{'GPU' if machine.is_gpu else 'machine'} has {machine.memory / 1e9:.1f} GB to spare: "
        "take a smaller model, or a shorter data.sequence_length"
    )


def adapter_parameters(lora: LoraSpec, model: ModelFacts) -> int:
    """Where peft chooses the layers, they are taken to be a query and a value projection."""
    names = lora.modules or ("q_proj", "v_proj")
    sides = sum(model.projections.get(name.rpartition(".")[2], 0) for name in names)
    return lora.rank * (sides or model.parameters // 5000)

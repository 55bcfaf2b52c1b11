"""LoRA on Parquet from the Hub, with a sharded base, vectors on disk, and a miner on two ranks."""

import asyncio
import json

import numpy as np
import peft
import torch
import transformers

from node.data.masks import count_targets
from node.data.opening import DataAccess
from node.devnet.tokens import Tokens
from node.hub.client import HubClient
from node.hub.datasets import DataSet
from node.protocol.run import tag
from node.publishing import archive
from node.rehearsal.reference import MODEL
from node.rehearsal.swarm import Seat, Swarm
from node.store.checkpoint import METADATA_KEYS
from node.training import fresh
from node.training.losses import Scorer
from tests.support import fineweb, muster, processes_mentioning, push_data_set, torchrun

ON_DISK = {"storage": {"vector_mb": 0}}
SUMMARY_KEYS = {
    *(
        f"cuda_{p}memory_{k}_gib_by_device"
        for p in ("", "peak_")
        for k in ("allocated", "reserved")
    ),
    *("hf_device_map", "parameter_counts_by_device", "parameter_gib_by_device"),
}


class WithData(Swarm):
    async def _genesis(self, recipe, tokens):
        hub = HubClient(self.address, Tokens.in_folder(self.folder / "devnet").host)
        self.commit = await asyncio.to_thread(push_data_set, hub, "o/d", fineweb(self.folder))
        await super()._genesis(recipe, tokens)


async def test_a_lora_run_on_hub_data(tmp_path):
    torch.manual_seed(0)
    base = tmp_path / "base"
    fresh.skeleton(MODEL | {"vocab_size": 256}, "cpu").save_pretrained(base)
    seats = [
        Seat("validator", ON_DISK),
        Seat("miner", ON_DISK),
        Seat("miner", prefix=[*torchrun(2), "--no-python"]),
    ]
    swarm = WithData(tmp_path, seats, 0)
    recipe = swarm.recipe(
        tmp_path,
        3,
        model={"config": None, "pretrained": str(base), "tokenizer": "bytes"},
        lora={"rank": 4},
        data={
            "path": None,
            "repo": "o/d",
            "include": ["sample/*"],
            "group_sequences": 128,
            "held_out": 32,
            "sequence_length": 32,
        },
        training={"optimizer": "adamw", "inner_steps": 6, "warmup_steps": 0},
        exchange={"piece_size": 1024},
        shard_mb=1,
        checkpoint_every=1,
    )
    async with swarm.running(recipe):
        run, hub = swarm.run, swarm.hub
        assert run.spec.data.revision == swarm.commit and len(run.spec.genesis.base) == 5
        assert (run.spec.genesis.parameters, run.spec.genesis.frozen) == (2688, 252_384)
        await swarm.start_all()
        await swarm.play(1)
        await swarm.until(lambda: len(swarm.events(1, "committed")) == 2)
        seats[1].process.kill()  # Its work is in linked files.
        seats[1].process.wait()
        await swarm.start_all([1])
        await swarm.finish()
        assert [seat.process.wait() for seat in seats] == [0, 0, 0]
        assert not processes_mentioning(tmp_path / "nodes")

        *records, closing = decided = swarm.records()
        assert [e.verdict.review.round for e in closing.entries[1:]] == [3, 3]
        assert [len(record.accepted) for record in records] == [2, 2, 2]
        assert [set(s.values()) for s in swarm.states().values()] == [{r.state} for r in decided]
        assert records[-1].loss < run.spec.genesis.loss - 50_000
        assert len(list(swarm.home(0).glob("state-*"))) == 2 and not swarm.events(1, "restored")
        for uid in swarm.daemons:
            summary = json.loads((swarm.home(uid) / "model_device_summary.json").read_text())
            assert summary.keys() == SUMMARY_KEYS

        await archive.download_checkpoint(
            hub, swarm.repo(0), run, (3, 0), last := tmp_path / "last"
        )
        stock = peft.PeftModel.from_pretrained(
            transformers.AutoModelForCausalLM.from_pretrained(base), last
        )
        corpus = DataAccess(None, lambda *at: DataSet(hub, *at)).for_run(run, last)
        loss = Scorer(stock)(corpus.held_out).sum().item() / count_targets(corpus.held_out)
        assert abs(loss - records[-1].loss / 1e6) < 1e-4
        assert set(METADATA_KEYS) <= json.loads((last / "config.json").read_text()).keys()

        def command(*arguments):
            done = muster(*arguments, "--network", swarm.address, "--json")
            assert done.returncode == 0, done.stderr
            return json.loads(done.stdout), done.stderr

        def use_the_tools():
            found, _ = command("inspect", swarm.repo(0))
            assert (found["parameters"], found["status_counts"]["SUCCESS"]) == (255_072, 2)
            out = "--out", tmp_path / "results.json"
            command("eval", swarm.repo(0), "--every", 2, *out)
            results, progress = command("eval", swarm.repo(0), *out)
            assert progress.count("\n") == 1  # Only the tag that was left out.
            measured = [results[swarm.repo(0)][tag(run.id, r.round)][0] for r in records]
            np.testing.assert_allclose(measured, [r.loss / 1e6 for r in records], atol=1e-4)
            assert "3 of 3 rounds judge the same" in command("audit", "--repo", swarm.repo(0))[1]

        await asyncio.to_thread(use_the_tools)

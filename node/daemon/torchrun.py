"""A miner under torchrun. One rank is the node. The others need no hotkey, data or chain."""

import os
import select
import shutil
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import torch.distributed as dist
from pydantic import BaseModel

from node.config.schema import NodeConfig, TrainingConfig
from node.daemon import equipment, process
from node.daemon.assembly import Conduct
from node.miner.model_thread import on_model_thread
from node.protocol.errors import MusterError
from node.protocol.run import Run
from node.store import checkpoint
from node.training import rendezvous
from node.training.devices import uses_bf16
from node.training.ranks import ShardedTrainer
from node.training.team import Order
from node.training.trainer import Trainer

STARTING_SECONDS = 1800
"""How long a rank waits for the others while they load and compile the model."""
ORPHAN_SECONDS = 60
"""How long a rank serves on without torchrun, so that the node can save its steps."""
_CHUNK = 64 << 20
_STOP = "stop"


class _Job(BaseModel):
    """What the node tells the other ranks of a run."""

    run: str
    training: TrainingConfig
    sizes: dict[str, int]
    """Of the starting checkpoint's files."""


@contextmanager
def naming_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # gloo's errors have no class of their own.
        if isinstance(error, dist.DistError) or "/gloo/" in str(error):
            raise MusterError(
                f"another rank has failed, hangs or is out of reach: {error}"
            ) from None
        raise


class Rank:
    """This process's part in the miner."""

    def __init__(self, config: NodeConfig) -> None:
        self._config = config
        device = equipment.open_device(config)
        self.team, self._store = rendezvous.join(
            device.type == "cuda", config.wallet.keyfile.exists()
        )
        self._stop_was_asked = False

    async def lead(self, conduct: Conduct) -> None:
        """Run the node. Ending with an error has torchrun start all ranks again."""
        threading.Thread(target=self._stop_when_asked, daemon=True).start()
        equip = partial(equipment.equip, make_trainer=self._load_as_leader)
        await process.serve(self._config, False, conduct, equip, self._note_round)
        if self._stop_was_asked:
            raise MusterError("a machine of this miner was stopped")
        await on_model_thread(self.team.order, Order.LEAVE)

    def assist(self) -> None:
        """Returns when the node has no more work for this rank."""
        signals, wake = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(wake)  # Python's own handlers cannot run during a wait for an order.
        signal.signal(signal.SIGTERM, lambda *_: None)
        threading.Thread(target=self._pass_stop_on, args=(signals,), daemon=True).start()
        order, _ = self.team.next_order()
        while order is Order.LOAD_RUN:
            order = self._load(_Job.model_validate_json(self._job_begins())).obey()

    def _note_round(self, seconds: float) -> None:
        """A rank may hang for a quarter of a round, so that a restart still fits into it."""
        self.team.limit_waits(min(max(seconds / 4, 15), 600))

    def _load_as_leader(self, config: NodeConfig, run: Run) -> Trainer:
        files = checkpoint.files_in(equipment.folder_of(config).genesis)
        sizes = {name: path.stat().st_size for name, path in files.items()}
        job = _Job(run=run.id, training=config.training, sizes=sizes)
        self.team.order(Order.LOAD_RUN)
        self._job_begins(job.model_dump_json().encode())
        return self._load(job)

    def _job_begins(self, job: bytes = b"") -> bytes:
        self.team.wait_at_most(STARTING_SECONDS)
        return self.team.shared(job)

    def _load(self, job: _Job) -> ShardedTrainer:
        """Ranks must take the same passes, so the node's training settings hold for all."""
        team, genesis = self.team, self._checkpoint(job)
        precision = "bf16" if team.least(uses_bf16(job.training.precision, team.device)) else "fp32"
        training = job.training.model_copy(update={"precision": precision})
        config = self._config.model_copy(update={"training": training})
        run, allocator = checkpoint.read_run(genesis), equipment.folder_of(config).allocator
        trainer = equipment.load_trainer(config, run, team.device, genesis, allocator, team)
        assert isinstance(trainer, ShardedTrainer)
        return trainer

    def _checkpoint(self, job: _Job) -> Path:
        """The run's starting checkpoint. Each further machine gets a copy from the node, once."""
        team, own = self.team, equipment.folder_of(self._config).genesis
        copies = self._config.folder / f"machine-{team.machine}"
        place = copies / job.run[:12] if team.machine else own
        lacks = not place.exists() and team.rank % team.per_machine == 0
        if team.least(not lacks):
            return place
        if lacks:
            shutil.rmtree(copies, ignore_errors=True)
        for name, size in job.sizes.items():
            for start in range(0, size or 1, _CHUNK):
                chunk = team.shared(_read(own / name, start) if team.leads else b"")
                if lacks:
                    _append(copies / "partial" / name, chunk)
        if lacks:
            (copies / "partial").replace(place)
        team.least(0)  # The machine's other ranks wait until the copy is whole.
        return place

    def _stop_when_asked(self) -> None:
        with suppress(dist.DistError):  # Without its store, torchrun is gone.
            while not self._store.check([_STOP]):
                time.sleep(1)
        self._stop_was_asked = True
        os.kill(os.getpid(), signal.SIGTERM)

    def _pass_stop_on(self, signals: int) -> None:
        """This rank stays until the node has saved its steps, which takes every shard."""
        agent = os.getppid()
        with suppress(dist.DistError):
            while os.getppid() == agent and not select.select([signals], [], [], 1)[0]:
                self._store.check([_STOP])  # It fails if the first machine has been started anew.
            self._store.set(_STOP, "")
        time.sleep(ORPHAN_SECONDS)
        os._exit(1)


def _read(path: Path, start: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(_CHUNK)


def _append(path: Path, chunk: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(chunk)
        os.fsync(file.fileno())

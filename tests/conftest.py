import asyncio
import os
from contextlib import asynccontextmanager

import pytest
from hypothesis import HealthCheck, settings

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")
for name in [name for name in os.environ if name.startswith("MUSTER_")]:
    del os.environ[name]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def world(tmp_path):
    """Makes a simulated world from the kinds of its nodes, or from actors."""
    from node.devnet.sim.world import World, cast

    def make(*actors, seed=0, **spec):
        actors = cast(*actors) if isinstance(actors[0], str) else actors
        return World(tmp_path, seed, actors, **spec)

    return make


@pytest.fixture
def devnet(tmp_path):
    """An on-demand devnet in this process: `async with devnet() as (address, tokens)`."""
    from node.devnet import server
    from node.devnet.tokens import Tokens

    @asynccontextmanager
    async def running(**options):
        async with server.running(tmp_path / "devnet", server.Options(**options)) as (address, _):
            yield address, Tokens.in_folder(tmp_path / "devnet")

    return running


@pytest.fixture
async def silent_port():
    """A port that takes connections and never says a word."""
    writers = []
    server = await asyncio.start_server(lambda _, writer: writers.append(writer), "127.0.0.1", 0)
    yield server.sockets[0].getsockname()[1]
    server.close()
    for writer in writers:
        writer.close()


def pytest_collection_modifyitems(config, items):
    """Tests for a GPU are left out where there is none."""
    if needing := [item for item in items if item.get_closest_marker("cuda")]:
        import torch

        if not torch.cuda.is_available():
            items[:] = [item for item in items if item not in needing]
            config.hook.pytest_deselected(items=needing)

import asyncio
import os
import pwd
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager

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


_DEAD_END = socket.socket()
_DEAD_END.bind(("127.0.0.1", 0))  # It never listens, so every connection to it is refused.
_OWN_PROXIES = {name: os.environ.get(name) for name in ("https_proxy", "no_proxy")}
_NO_WAY_OUT = {
    "https_proxy": f"http://127.0.0.1:{_DEAD_END.getsockname()[1]}",
    "no_proxy": "localhost,127.0.0.1,::1",
}


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Only a test that is marked `downloads` can reach the public Hub, chain or package index.

    The libraries call those by default, all over TLS. So the other tests, and the processes that
    they start, get a proxy for TLS that leads nowhere.
    """
    wanted = _OWN_PROXIES if item.get_closest_marker("downloads") else _NO_WAY_OUT
    if os.environ.get("https_proxy") != wanted["https_proxy"] and "huggingface_hub" in sys.modules:
        sys.modules["huggingface_hub"].close_session()  # It keeps the proxy that it was made with.
    for name, value in wanted.items():
        os.environ.pop(name, None)
        os.environ.update({name: value} if value is not None else {})


@pytest.fixture(autouse=True)
def secrets_of_its_own(monkeypatch):
    """A process masks every secret that it has seen, which would garble a later test's output."""
    from node.observe import secrecy

    monkeypatch.setattr(secrecy, "_admitted", set())


@pytest.fixture
def world(tmp_path):
    """Makes a simulated world from the kinds of its nodes, or from actors."""
    from tests.sim.world import World, cast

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


@pytest.fixture
def dead_end():
    """The address of a devnet that is gone."""
    return _NO_WAY_OUT["https_proxy"]


def pytest_collection_modifyitems(config, items):
    """Tests for a GPU or a subtensor localnet are left out where there is none."""

    def has_gpu():
        import torch

        return torch.cuda.is_available()

    for marker, present in (
        ("cuda", has_gpu),
        ("localnet", lambda: os.getenv("SUBTENSOR_LOCALNET")),
    ):
        if (
            needing := [item for item in items if item.get_closest_marker(marker)]
        ) and not present():
            items[:] = [item for item in items if item not in needing]
            config.hook.pytest_deselected(items=needing)


@pytest.fixture
def mosquitto(tmp_path):
    """Runs a broker: `with mosquitto(port, *settings) as process`."""
    from tests.support import require_program

    program = require_program("mosquitto", "mosquitto")

    @contextmanager
    def running(port, *settings):
        user = pwd.getpwuid(os.getuid()).pw_name
        lines = [
            f"user {user}",
            f"listener {port} 127.0.0.1",
            *(settings or ["allow_anonymous true"]),
        ]
        (config := tmp_path / "mosquitto.conf").write_text("\n".join(lines) + "\n")
        with subprocess.Popen([program, "-c", config], stderr=subprocess.PIPE, text=True) as broker:
            try:
                assert any(line.endswith("running\n") for line in broker.stderr)
                yield broker
            finally:
                broker.kill()

    return running

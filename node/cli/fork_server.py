"""The fork server: it imports muster's heavy libraries once, and forks a process for each command.

Importing torch, transformers and hivemind costs seconds of CPU time, which a swarm on one machine
would otherwise pay for every node. A forked process runs the same `main` as the `muster` command.

`node.rehearsal.processes` starts this program, and `node.rehearsal.forking` is its client.
Forking is safe only while there is one thread, so nothing here may start one or compute with torch.
"""

import gc
import multiprocessing
import os
import sys
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NoReturn

from setproctitle import setproctitle, setthreadtitle

from node.cli.main import main
from node.rehearsal.forking import Exited, Forked, Ready, Request
from node.rehearsal.processes import command_line, end_with_parent


def import_libraries() -> None:
    """Import what `muster genesis` and the daemons would each import for the demo's model."""
    # Imports leave little garbage, and looking for it would take a good part of their time.
    gc.disable()
    import transformers.models.llama.modeling_llama  # noqa: F401

    import node.daemon.process
    import node.peers.transport
    import node.rehearsal.adversaries
    import node.runs.genesis
    import node.training.gradients
    import node.training.trainer  # noqa: F401

    # The children's collectors skip frozen objects, and so leave their memory pages shared.
    gc.freeze()
    gc.enable()


def serve(swarm: Connection) -> None:
    """Fork a child for each request and report each exit, until the connection is closed."""
    children: dict[int, BaseProcess] = {}
    swarm.send(Ready())
    while True:
        ready = wait([swarm, *children])
        for sentinel in children.keys() & ready:
            ended = children.pop(sentinel)
            ended.join()
            assert ended.pid is not None and ended.exitcode is not None
            swarm.send(Exited(ended.pid, ended.exitcode))
        if swarm in ready:
            child = multiprocessing.get_context("fork").Process(
                target=run_request, args=(swarm.recv(), swarm, os.getpid())
            )
            child.start()
            children[child.sentinel] = child
            assert child.pid is not None
            swarm.send(Forked(child.pid))


def run_request(request: Request, swarm: Connection, server_pid: int) -> NoReturn:
    """Turn a forked child into what `Children.start` would have started, and run its command."""
    swarm.close()
    os.setsid()
    end_with_parent(server_pid)
    with request.output.open("ab") as output:
        os.dup2(output.fileno(), sys.stdout.fileno())
        os.dup2(output.fileno(), sys.stderr.fileno())
    os.environ.update(request.settings)
    # `ps` and `pgrep` would otherwise show every node with the fork server's command line.
    setproctitle(" ".join(command_line(request.arguments)))
    setthreadtitle(Path(sys.executable).name)
    sys.argv[1:] = request.arguments
    main()


if __name__ == "__main__":
    import_libraries()
    try:
        serve(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        # A normal exit would wait for the children, which are told to end only once this one has.
        os._exit(0)

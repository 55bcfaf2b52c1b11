"""Child processes that do not outlive their parent."""

import asyncio
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_GRACE_SECONDS = 15


class Children:
    def __init__(self) -> None:
        self._all: list[subprocess.Popen[bytes]] = []
        self._prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None

    def start(
        self,
        arguments: Sequence[object],
        output: Path,
        environment: Mapping[str, str] | None = None,
        prefix: Sequence[str] = (),
    ) -> subprocess.Popen[bytes]:
        """Run `muster ARGUMENTS`, detached from the terminal, so that Ctrl-C reaches only us."""
        # The user's own MUSTER_* settings would point these nodes at other wallets and networks.
        inherited = {k: v for k, v in os.environ.items() if not k.upper().startswith("MUSTER_")}
        output.parent.mkdir(parents=True, exist_ok=True)
        with output.open("ab") as log:
            child = subprocess.Popen(
                [*prefix, sys.executable, "-P", "-m", "node", *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=inherited | dict(environment or {}),
                start_new_session=True,
                preexec_fn=self._end_with_parent,
            )
        self._all = [*(c for c in self._all if c.poll() is None), child]
        return child

    def _end_with_parent(self) -> None:
        if self._prctl:
            self._prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)

    async def stop(self) -> None:
        """Newest first, so that the devnet outlasts its nodes."""
        for group in (self._all[1:], self._all[:1]):
            for child in group:
                child.terminate()
                child.send_signal(signal.SIGCONT)
            for child in group:
                try:
                    await asyncio.to_thread(child.wait, _GRACE_SECONDS)
                except subprocess.TimeoutExpired:
                    child.kill()
                    child.wait()

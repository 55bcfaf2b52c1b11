"""Gets an earlier release's code out of the repository's history, for the scripts that run it."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

COMMITS = {1: "38b8d89", 2: "ae60ab5"}
ROOT = Path(__file__).resolve().parents[2]


def switch_to_release(number: int, folder: Path) -> None:
    """Unpack a release into `folder`, and make it the `node` of this process and its children.

    Call this before anything imports `node`.
    """
    command = ["git", "-C", str(ROOT), "archive", COMMITS[number], "node", "configs"]
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(command))) as archive:
        archive.extractall(folder)
    sys.path.insert(0, str(folder))
    os.environ["PYTHONPATH"] = str(folder)
    # Without this, huggingface_hub calls huggingface.co even when it is pointed at a devnet.
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

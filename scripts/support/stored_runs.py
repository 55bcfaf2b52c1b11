"""What the stored runs of all releases share: their model, and how they are packed."""

import sys
import tarfile
from pathlib import Path

from support.releases import ROOT

VALIDATOR, MINER = 0, 1
"""The UIDs whose folders are kept."""
MODEL = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 64,
    "tie_word_embeddings": True,
}
KEPT = (
    *("data.txt", "data", "run.toml", "checkpoint", "miner_checkpoint", "devnet"),
    *("owner", "owner.toml", *(f"nodes/{uid}" for uid in (VALIDATOR, MINER))),
)
LEFT_OUT = ("pid", "output.txt", "forks.txt")
"""A process id means nothing on another machine, and the output only repeats the log."""


def pack(folder: Path, target: Path) -> None:
    """Write the stored run to an archive that says nothing about this machine or its user."""
    local_paths = (folder.parent, ROOT, sys.prefix, sys.base_prefix + "/lib", f"{Path.home()}/")

    def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        if Path(member.name).name in LEFT_OUT:
            return None
        content = (folder / member.name).read_bytes() if member.isfile() else b""
        for path in local_paths:
            if str(path).encode() in content:
                sys.exit(f"{member.name} of the {folder.name} run holds the local path {path}")
        member.uid = member.gid = member.mtime = 0
        member.uname = member.gname = ""
        return member

    with tarfile.open(target, "w:xz") as archive:
        for name in KEPT:
            if (folder / name).exists():
                archive.add(folder / name, name, filter=anonymous)

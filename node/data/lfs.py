"""Git LFS pointers, which a clone holds in place of its large files until they are pulled."""

from pathlib import Path

from node.protocol.errors import ConfigError

LFS_REMEDY = "is a Git LFS pointer, and not the file itself: run `git lfs pull` in its repository"
_MAX_POINTER_BYTES = 1024


def is_lfs_pointer(start: bytes) -> bool:
    return start.startswith(b"version https://git-lfs.github.com/spec/")


def refuse_lfs_pointers(folder: Path, *patterns: str) -> None:
    for file in sorted(file for pattern in patterns for file in folder.glob(pattern)):
        small = file.is_file() and file.stat().st_size < _MAX_POINTER_BYTES
        if small and is_lfs_pointer(file.read_bytes()):
            raise ConfigError(f"{file} {LFS_REMEDY}")

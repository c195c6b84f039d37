"""File helpers: the cache directory, content hashes, atomic writes and permissions."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import xxhash

from asr_ft.errors import UserError

HASH_BLOCK_BYTES = 1 << 20


def get_cache_directory(override: str | None = None) -> Path:
    """Return `override` if it is set, or else `asr_ft` in the user's XDG cache directory."""
    if override:
        return Path(override)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "asr_ft"


def hash_file(path: Path) -> str:
    """Return the XXH3-128 hex digest of the content of `path`."""
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(HASH_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()


def hash_bytes(content: bytes) -> str:
    """Return the XXH3-128 hex digest of `content`, which equals `hash_file` of a file with that content."""
    return xxhash.xxh3_128_hexdigest(content)


def write_atomic(path: Path, content: bytes) -> None:
    """Write `content` to `path` by renaming a temporary file.

    A concurrent reader never sees a partial file, even if this process is killed.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = _get_staging_path(path, uuid.uuid4().hex)
    try:
        temporary_path.write_bytes(content)
        temporary_path.replace(path)
    except OSError as error:
        raise UserError(
            f"{path}: could not be written ({error.strerror}). Check the disk space and permissions, then rerun the "
            "command."
        ) from error
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def write_directory_atomic(directory: Path) -> Iterator[Path]:
    """Yield a staging path, and rename the directory that the caller creates there to `directory` on success.

    `directory` must be missing or empty. The parent of the staging path is locked, may contain other temporary
    directories, and is removed on exit. Its name is fixed, so that a rerun removes the files of a killed process.
    """
    from filelock import FileLock  # Imported on demand: most commands that import this module need no lock.

    staging_root = _get_staging_path(directory, directory.name)
    staging_root.mkdir(parents=True, exist_ok=True)
    with FileLock(staging_root / "lock"):
        for stale_directory in filter(Path.is_dir, staging_root.iterdir()):
            shutil.rmtree(stale_directory)
        staging_directory = staging_root / "output"
        try:
            yield staging_directory
            if directory.exists():
                directory.rmdir()
            staging_directory.rename(directory)
        finally:
            shutil.rmtree(staging_root, ignore_errors=True)


def _get_staging_path(path: Path, name: str) -> Path:
    """Return a hidden sibling of `path` that is identified by `name`. A rename within one directory is atomic."""
    return path.with_name(f".{name}.partial")


def fix_safetensors_permissions(directory: Path) -> None:
    """Copy the permissions of the JSON files in `directory` to its safetensors files.

    safetensors ignores the umask, so a server that runs as another user could not read the weights.
    """
    for weights_path in directory.glob("*.safetensors"):
        shutil.copymode(next(directory.glob("*.json")), weights_path)

"""A model's files, in a directory or on the Hugging Face hub. Metadata is fetched first, weights on demand."""

import json
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from huggingface_hub import constants

from asr_ft.errors import UserError
from asr_ft.files import get_cache_directory, hash_file, write_atomic
from asr_ft.models import hub
from asr_ft.progress import track_progress


@dataclass(frozen=True)
class WeightFormat:
    """The file names of one serialization of a model's weights."""

    unsharded_name: str
    is_shardable: bool = False

    @property
    def shard_pattern(self) -> str:
        return self.unsharded_name.replace(".", "-*-of-*.")

    @property
    def index_name(self) -> str:
        return f"{self.unsharded_name}.index.json"

    @property
    def patterns(self) -> list[str]:
        """The glob patterns that match all files of this format."""
        if self.is_shardable:
            return [self.unsharded_name, self.shard_pattern, self.index_name]
        return [self.unsharded_name]


# `tokenization_*.py` is copied into exports, and never imported.
TOKENIZER_FILES = ("tokenizer*", "*tokens*.json", "vocab.json", "merges.txt", "normalizer.json", "tokenization_*.py")
CONFIG_FILES = ("config.json", "generation_config.json", "*processor_config.json", "adapter_config.json")
METADATA_PATTERNS = (*CONFIG_FILES, *TOKENIZER_FILES, "chat_template.*")
# The formats are in order of preference. `*.safetensors` would also match the second copy of the weights, in another
# precision, that some repositories contain.
MODEL_FORMATS = (
    WeightFormat("model.safetensors", is_shardable=True),
    WeightFormat("pytorch_model.bin", is_shardable=True),
)
VAE_FORMATS = (WeightFormat("audiovae.safetensors"), WeightFormat("audiovae.pth"))
MIN_CACHED_HASH_BYTES = 50_000_000
_SHARD_COUNT_PATTERN = re.compile(r"-of-(\d+)\.")


class PretrainedFiles:
    """The files of the model `name`, which is a directory or a hub ID.

    `revision` is a hub branch, tag or commit. It is resolved once, so that all files come from `commit`.
    """

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.is_local = Path(name).is_dir()
        if self.is_local and revision:
            raise UserError(f"model.revision={revision}: {name} is a directory, which has no revisions. Unset it.")
        self.directory = Path(name) if self.is_local else hub.open_snapshot(name, revision, METADATA_PATTERNS)
        self.commit: str | None = None if self.is_local else self.directory.name

    def read_config(self) -> dict[str, Any]:
        if (self.directory / "config.json").is_file():
            return self.read_json("config.json")
        if (self.directory / "adapter_config.json").is_file():
            remedy = "It is an adapter. Specify the base model that it was trained on."
        else:
            remedy = "Specify a model directory."
        raise UserError(f"{self.name}: contains no config.json. {remedy}")

    def read_json(self, name: str) -> dict[str, Any]:
        path = self.directory / name
        try:
            return json.loads(path.read_bytes())
        except ValueError as error:
            raise UserError(f"{path}: not valid JSON ({error}).") from error

    def compute_fingerprint(self) -> str:
        """Return a hash of the weights, config and tokenizer that is independent of their path, without a download."""
        if self.commit:
            return self.commit
        paths = [*self._glob(METADATA_PATTERNS), *self._find_weights(MODEL_FORMATS), *self._find_weights(VAE_FORMATS)]
        tracked_paths = track_progress(paths, f"Hashing {self.name}", unit="files")
        hashes = {path.name: _compute_cached_hash(path) for path in tracked_paths}
        return xxhash.xxh3_128_hexdigest(json.dumps(hashes, sort_keys=True).encode())

    def fetch_weight_files(
        self, expected_bytes: int = 0, formats: Sequence[WeightFormat] = MODEL_FORMATS
    ) -> list[Path]:
        """Return the tensor files of the first available of `formats`. A download needs `expected_bytes` on disk."""
        if not self.is_local and not any(map(self._is_complete, formats)):
            cached_bytes = sum(path.stat().st_size for path in self._find_weights(formats))
            self._require_disk_space(expected_bytes - cached_bytes)
            for weight_format in formats:
                hub.download_files(self.name, self.commit, weight_format.patterns)
                if self._is_complete(weight_format):
                    break
        weight_paths = self._find_weights(formats)
        if not weight_paths:
            names = " or ".join(weight_format.unsharded_name for weight_format in formats)
            raise UserError(f"{self.name}: contains no {names}. Specify a model with its weights.")
        if not any(map(self._is_complete, formats)):
            raise UserError(f"{self.name}: a shard of its weights is missing. Download them again.")
        return weight_paths

    def _find_weights(self, formats: Sequence[WeightFormat]) -> list[Path]:
        """Return the tensor files of the first complete format, or else those of the incomplete ones."""
        complete_formats = list(filter(self._is_complete, formats))
        for weight_format in complete_formats or formats:
            if paths := self._glob([weight_format.unsharded_name]) or self._find_shards(weight_format):
                return paths
        return []

    def _is_complete(self, weight_format: WeightFormat) -> bool:
        if self._glob([weight_format.unsharded_name]):
            return True
        shard_paths = self._find_shards(weight_format)
        shard_counts = {int(match[1]) for path in shard_paths if (match := _SHARD_COUNT_PATTERN.search(path.name))}
        if shard_counts != {len(shard_paths)}:
            return False
        # A download includes the index file. In a directory it is optional, as only transformers reads it.
        return self.is_local or (self.directory / weight_format.index_name).is_file()

    def _find_shards(self, weight_format: WeightFormat) -> list[Path]:
        return self._glob([weight_format.shard_pattern]) if weight_format.is_shardable else []

    def _glob(self, patterns: Sequence[str]) -> list[Path]:
        return sorted({path for pattern in patterns for path in self.directory.glob(pattern) if path.is_file()})

    def _require_disk_space(self, required_bytes: int) -> None:
        free_bytes = shutil.disk_usage(self.directory).free
        if required_bytes > free_bytes:
            raise UserError(
                f"{self.name}: the download needs {required_bytes / 1e9:.1f} GB, and {constants.HF_HUB_CACHE} has "
                f"{free_bytes / 1e9:.1f} GB free. Free disk space, or set HF_HOME to a directory on a larger disk."
            )


def _compute_cached_hash(path: Path) -> str:
    """Return the content hash of `path`. For a large file, it is cached until the result of `stat` changes."""
    file_stat = path.stat()
    # Timestamps are too coarse to distinguish two consecutive writes of a small file.
    if file_stat.st_size < MIN_CACHED_HASH_BYTES:
        return hash_file(path)
    # Unlike the modification time, ctime cannot be preserved by a copy.
    stat_fields = [file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns]
    key = json.dumps([str(path.resolve()), *stat_fields])
    entry_path = get_cache_directory() / "file_hashes" / xxhash.xxh3_128_hexdigest(key.encode())
    with suppress(OSError):
        return entry_path.read_text()
    digest = hash_file(path)
    # With a read-only cache, the file is hashed on every run.
    with suppress(OSError, UserError):
        write_atomic(entry_path, digest.encode())
    return digest

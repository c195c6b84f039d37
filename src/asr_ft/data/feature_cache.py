"""The on-disk caches of frozen audio features and of other results, with one file for each window."""

from pathlib import Path

import xxhash
from safetensors.torch import load, save
from torch import Tensor

from asr_ft.errors import UserError
from asr_ft.files import write_atomic

type Features = dict[str, Tensor]

# An entry is its content followed by its checksum.
CHECKSUM_BYTES = 8


class ByteCache:
    """A content-addressed cache: the path of an entry covers all its inputs, so a stale entry is never read.

    `fingerprint` identifies the computation, including any weights, and a key identifies its input.
    """

    def __init__(self, root_directory: Path, fingerprint: str, suffix: str) -> None:
        self.directory = root_directory / xxhash.xxh3_128_hexdigest(fingerprint.encode())
        self._suffix = suffix

    def __contains__(self, key: str) -> bool:
        """Return whether `key` has a valid entry. A corrupt entry is reported as missing, so it is recomputed."""
        return self.read_bytes(key) is not None

    def read_bytes(self, key: str) -> bytes | None:
        """Return the content of `key`, or None if the entry is missing or its checksum is invalid."""
        try:
            entry = self._get_entry_path(key).read_bytes()
        except FileNotFoundError:
            return None
        content = entry[:-CHECKSUM_BYTES]
        return content if xxhash.xxh3_64_digest(content) == entry[-CHECKSUM_BYTES:] else None

    def write_bytes(self, key: str, content: bytes) -> None:
        write_atomic(self._get_entry_path(key), content + xxhash.xxh3_64_digest(content))

    def _get_entry_path(self, key: str) -> Path:
        return self.directory / key[:2] / f"{key}{self._suffix}"


class FeatureCache(ByteCache):
    """Stores features as safetensors. `extractor_fingerprint` identifies the preprocessing and the encoder."""

    def __init__(self, root_directory: Path, extractor_fingerprint: str) -> None:
        super().__init__(root_directory, extractor_fingerprint, ".features")

    def read(self, key: str) -> Features:
        if (content := self.read_bytes(key)) is None:
            raise UserError(
                f"Feature cache entry {self._get_entry_path(key)} was corrupted or removed during the run. "
                "Rerun the command to recompute it."
            )
        return load(content)

    def write(self, key: str, features: Features) -> None:
        self.write_bytes(key, save(features))

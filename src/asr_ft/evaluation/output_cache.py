"""The on-disk cache of a base model's outputs, with one file for each recording."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asr_ft.data.audio_metadata import AudioMetadata, probe_files
from asr_ft.data.fingerprints import Json, compute_feature_key, hash_json
from asr_ft.data.recording import Recording
from asr_ft.errors import UserError
from asr_ft.evaluation.lazy_model import LazyModel
from asr_ft.files import write_atomic
from asr_ft.runtime.distributed import get_rank, map_across_ranks

log = logging.getLogger(__name__)

# Increment when the format of an entry changes.
CACHE_VERSION = 1
SUBDIRECTORY_NAME = "base_outputs"

type Output = Mapping[str, Any]
"""What a model computes for one recording, as a JSON object."""


@dataclass(frozen=True)
class OutputJob[Item]:
    """A computation of one Output per item. Under torchrun, each rank computes a shard of `items`."""

    output_name: str
    """The plural noun for the outputs, which is part of the cache key and of the log message."""
    items: Sequence[Item]
    models: Sequence[LazyModel[Any]]
    compute_outputs: Callable[[Sequence[Item]], list[Output]]
    serialize_inputs: Callable[[], Sequence[Json]]
    """Returns, for each item, everything except `models` that determines its output. All ranks call it."""

    def run(self, cache_directory: Path | None) -> list[Output]:
        """Return the output of each item, through the cache in `cache_directory` unless that is None."""
        if cache_directory is None:
            return map_across_ranks(self.compute_outputs, self.items)
        inputs = self.serialize_inputs()

        def read_shard(indices: Sequence[int]) -> list[Output | None]:
            return list(map(_read_entry, self._list_entry_paths(cache_directory, inputs, indices)))

        def compute_shard(indices: Sequence[int]) -> list[Output]:
            outputs = self.compute_outputs([self.items[index] for index in indices])
            _write_entries(self._list_entry_paths(cache_directory, inputs, indices), outputs)
            return outputs

        # The results of the reads are gathered, so all ranks agree on the misses even if their caches differ.
        entries = map_across_ranks(read_shard, range(len(self.items)))
        outputs = {index: output for index, output in enumerate(entries) if output is not None}
        if outputs and get_rank() == 0:
            log.info("Read %d of %d %s from the cache", len(outputs), len(entries), self.output_name)
        if missing_indices := [index for index in range(len(entries)) if index not in outputs]:
            outputs.update(zip(missing_indices, map_across_ranks(compute_shard, missing_indices), strict=True))
        return [outputs[index] for index in range(len(entries))]

    def _list_entry_paths(self, cache_directory: Path, inputs: Sequence[Json], indices: Sequence[int]) -> list[Path]:
        fingerprints = [model.compute_fingerprint() for model in self.models]
        directory = cache_directory / SUBDIRECTORY_NAME / hash_json([CACHE_VERSION, self.output_name, fingerprints])
        return [directory / f"{hash_json(inputs[index])}.json" for index in indices]


def compute_audio_keys(recordings: Sequence[Recording]) -> dict[Recording, str]:
    """Return the feature cache key of each of `recordings`, which covers its audio content, time range and effects."""
    paths = list(dict.fromkeys(recording.audio_path for recording in recordings))
    metadata_by_path: dict[Path, AudioMetadata] = {}
    for path, result in zip(paths, map_across_ranks(probe_files, paths), strict=True):
        if isinstance(result, UserError):
            raise result
        metadata_by_path[path] = result
    return {recording: compute_feature_key(recording, metadata_by_path) for recording in recordings}


def _read_entry(path: Path) -> Output | None:
    """Return the output in `path`, or None if the entry is missing, unreadable or corrupt."""
    try:
        checksum, output = json.loads(path.read_bytes())
    except OSError, TypeError, ValueError:
        return None
    return output if checksum == hash_json(output) else None


def _write_entries(paths: Sequence[Path], outputs: Sequence[Output]) -> None:
    """Write each of `outputs` with its checksum. A failure is only logged, because the outputs are still valid."""
    try:
        for path, output in zip(paths, outputs, strict=True):
            write_atomic(path, json.dumps([hash_json(output), output]).encode())
    except (OSError, UserError) as error:
        log.warning("The base model's outputs are not cached. Set data.cache_dir or --cache_dir. Cause: %s", error)

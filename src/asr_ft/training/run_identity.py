"""The identity of a run: its config, and fingerprints of its model and data."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asr_ft.audio.effects import Noise
from asr_ft.config.resume import ConfigDiff, diff_configs
from asr_ft.config.serialization import load_run_config
from asr_ft.data.corpus import Corpus
from asr_ft.data.fingerprints import hash_json, hash_recordings, serialize_effects
from asr_ft.training.migration import Version1Migration


@dataclass(frozen=True)
class RunIdentity:
    config: dict[str, Any]
    """The content of config.yaml. Before the data is read, it has no fingerprint."""
    has_objective: bool
    """Whether periodic evaluation influences training."""
    migration: Version1Migration | None = None

    def load_stored_config(self, directory: Path) -> dict[str, Any]:
        """Return the config of the run in `directory` in the current format version, or {} if there is none."""
        stored_config = load_run_config(directory)
        if self.migration and stored_config.get("format_version") == 1:
            return self.migration.migrate_config(stored_config, directory, self.config)
        return stored_config

    def compare_with(self, stored_config: dict[str, Any]) -> ConfigDiff:
        return diff_configs(stored_config, self.config, self.has_objective)


def compute_run_fingerprint(
    model_fingerprint: str, corpus: Corpus, noises: Sequence[Noise], process_count: int
) -> dict[str, Any]:
    """Return the `fingerprint` entry of config.yaml. `noises` are those of the training augmentation."""
    data_hashes = {
        "train": hash_recordings(corpus.train, corpus.metadata_by_path),
        "held_out": hash_recordings(corpus.unaugmented_held_out, corpus.metadata_by_path),
        "noise": [noise.content_hash for noise in noises],
    }
    return {
        "model": model_fingerprint,
        "data": hash_json(data_hashes),
        "eval_effects": hash_json([serialize_effects(recording.effects) for recording in corpus.held_out]),
        "general_data": hash_recordings(corpus.out_of_domain, corpus.metadata_by_path),
        "processes": process_count,
    }

"""A resumable output directory. Existing transcripts are never overwritten, because they can be corrected labels."""

import ast
import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asr_ft.data.fingerprints import Json, hash_json
from asr_ft.data.recording import Recording
from asr_ft.data.writers import OutputFormat, derive_unique_names
from asr_ft.errors import UserError, format_bullet_list
from asr_ft.files import hash_bytes, hash_file, write_atomic

log = logging.getLogger(__name__)

# This subdirectory has one record per transcript, so that the output of another job does not count as finished.
METADATA_DIRECTORY = ".asr_ft"
RECORD_FORMAT_VERSION = 2


@dataclass(frozen=True)
class OutputDirectory:
    path: Path
    format: OutputFormat
    settings: Mapping[str, Json]
    """All inputs of a transcript except its audio. The keys are stored, so they must not be renamed."""

    def get_output_paths(self, audio_paths: Sequence[Path]) -> dict[Path, Path]:
        """Map each audio file to its transcript file. The directory layout mirrors that of the audio."""
        names = derive_unique_names(audio_paths)
        return {path: self.path / (name + self.format.suffix) for path, name in zip(audio_paths, names, strict=True)}

    def find_completed_transcripts(self, output_paths: Mapping[Path, Path]) -> dict[Path, Sequence[str]]:
        """Map each transcribed audio file to its quality flags. Raise UserError if another job wrote a transcript."""
        flags_by_audio_path: dict[Path, Sequence[str]] = {}
        conflicts = []
        for audio_path, output_path in output_paths.items():
            if not output_path.exists():
                continue
            record = self._read_record(output_path)
            if differences := self._list_differences(record, audio_path):
                conflicts.append(f"{output_path} ({', '.join(differences)})")
            else:
                flags_by_audio_path[audio_path] = _get_unresolved_quality_flags(record, output_path)
        if conflicts:
            raise UserError(
                "These files exist, but do not match this audio and these settings. They are not overwritten. "
                f"Choose another `output_dir`:{format_bullet_list(conflicts)}"
            )
        return flags_by_audio_path

    def write_transcript(self, output_path: Path, result: Recording) -> None:
        content = f"{self.format.serialize([result])}\n".encode(errors="replace")
        record = {
            "format_version": RECORD_FORMAT_VERSION,
            "audio": hash_file(result.audio_path),
            "settings": {key: hash_json(value) for key, value in self.settings.items()},
            "transcript": hash_bytes(content),
            "flaws": result.flaws,
        }
        write_atomic(self._get_record_path(output_path), json.dumps(record).encode())
        write_atomic(output_path, content)

    def _list_differences(self, record: dict[str, Any], audio_path: Path) -> list[str]:
        """List how `audio_path` and `settings` differ from `record`. A setting that `record` lacks is skipped."""
        if not record:
            return ["not written by this command"]
        stored_hashes = record["settings"]
        changed_keys = [
            key
            for key, value in self.settings.items()
            if key in stored_hashes and stored_hashes[key] != hash_json(value)
        ]
        is_same_audio = audio_path.is_file() and hash_file(audio_path) == record["audio"]
        return [f"{key} differs" for key in (changed_keys if is_same_audio else ["audio", *changed_keys])]

    def _read_record(self, output_path: Path) -> dict[str, Any]:
        path = self._get_record_path(output_path)
        if not path.is_file():
            return {}
        record = json.loads(path.read_bytes())
        version = record.get("format_version", 1)
        if version > RECORD_FORMAT_VERSION:
            raise UserError(f"{path}: has format version {version}, from a newer asr_ft. Upgrade to open it.")
        return _migrate_version_1_record(record) if version == 1 else record

    def _get_record_path(self, output_path: Path) -> Path:
        return self.path / METADATA_DIRECTORY / f"{output_path.relative_to(self.path)}.made"


def _get_unresolved_quality_flags(record: dict[str, Any], output_path: Path) -> Sequence[str]:
    """Return the quality flags in `record`, unless the transcript at `output_path` may have been edited since."""
    if "transcript" in record:
        return record["flaws"] if record["transcript"] == hash_file(output_path) else []
    # A version 1 record has no hash of the transcript, so a correction could never clear an error.
    if "incomplete" in record["flaws"]:
        log.warning("%s: was incomplete when it was written. Remove it to transcribe again.", output_path)
    return []


def _migrate_version_1_record(record: dict[str, Any]) -> dict[str, Any]:
    """Convert a version 1 `record`, whose `from` key has the `repr()` of the audio hash and the sorted settings."""
    audio_hash, settings = ast.literal_eval(record["from"])
    return {
        "audio": audio_hash,
        "settings": {key: hash_json(value) for key, value in settings},
        "flaws": record["flaws"],
    }


def hash_adapter_weights(lora_path: str | None) -> list[str]:
    """Hash the weight files in `lora_path`. The path is no identifier, because a run can be moved or resumed."""
    if not lora_path:
        return []
    directory = Path(lora_path).expanduser()
    paths = sorted(directory.glob("*.safetensors")) or sorted(directory.glob("*model*.bin"))
    return [hash_file(path) for path in paths]

"""Migrate the config.yaml of a run from format version 1 to version 2.

Version 1 has one data hash, over the `repr()` of the training and held-out recordings with durations summed from
packets. The migration recomputes that hash for the current data. If it matches, the run gets the current fingerprint.
"""

import copy
from collections import namedtuple
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import av
import xxhash

from asr_ft.audio.duration import AudioDuration
from asr_ft.audio.effects import Effects, Noise
from asr_ft.audio.track import METADATA_ARGUMENTS
from asr_ft.config.schema import LoraConfig
from asr_ft.config.serialization import HELD_OUT_FILE
from asr_ft.data.audio_metadata import AudioMetadata
from asr_ft.data.corpus import Corpus, ProbeFunction
from asr_ft.data.recording import Recording, Segment, include_voice_prompts
from asr_ft.errors import UserError
from asr_ft.models.base import FAMILY_SETTINGS
from asr_ft.models.registry import get_spec_class

# These type and field names reproduce the `repr()` of the dataclasses of version 1, and must not change.
_V1_SEGMENT = namedtuple("Segment", "text start_s end_s speaker")  # type: ignore[name-match]
_V1_NOISE = namedtuple("Noise", "content_hash seconds")  # type: ignore[name-match]
_V1_EFFECTS = namedtuple("Effects", "seed speed reverb_s snr_db noise gain_db muted")  # type: ignore[name-match]


@dataclass
class Version1Migration:
    corpus: Corpus
    noises: Sequence[Noise]
    prepare_corpus: Callable[[ProbeFunction], Corpus]
    """Validates and splits the labels of `corpus` again, with the durations of another probe function."""
    must_rescore: bool = False
    """Whether a finished run's scores are outdated. Version 1 scored with another normalizer and without the VAD."""

    def migrate_config(
        self, stored_config: dict[str, Any], directory: Path, current_config: dict[str, Any]
    ) -> dict[str, Any]:
        """Convert `stored_config` of `directory` to version 2. `current_config` is the config of this launch."""
        migrated_config = copy.deepcopy(stored_config) | {"format_version": 2}
        _reset_ignored_keys(migrated_config, current_config)
        stored_fingerprint = stored_config.get("fingerprint", {})
        fingerprint = current_config["fingerprint"] | {"processes": stored_fingerprint.get("processes")}
        # Version 1 identified the model by its path alone, and the out-of-domain set not at all.
        if stored_config["model"]["path"] != current_config["model"]["path"]:
            fingerprint["model"] = None
        if stored_config["eval"]["general_dir"] or self.must_rescore:
            fingerprint["general_data"] = None
        # The version 1 hash does not cover the boundary between training and held-out data.
        has_same_split = _count_held_out(directory) == len(self.corpus.unaugmented_held_out)
        if not has_same_split or stored_fingerprint.get("data") != self._data_hash:
            fingerprint["data"] = None
        return migrated_config | {"fingerprint": fingerprint}

    @cached_property
    def _data_hash(self) -> str | None:
        """The version 1 hash of the current data, or None if version 1 would have selected other recordings."""
        try:
            corpus = self.prepare_corpus(self._probe_files)
        except UserError, av.FFmpegError:
            return None
        if _list_split_members(corpus) != _list_split_members(self.corpus):
            return None
        digest = xxhash.xxh3_64(repr([_convert_noise(noise) for noise in self.noises]).encode())
        for recording in include_voice_prompts(corpus.train + corpus.held_out):
            fields = (
                corpus.metadata_by_path[recording.audio_path].content_hash,
                recording.get_file_range_s(),
                tuple(map(_convert_segment, recording.segments)),
                recording.context,
                _convert_effects(recording.effects),
                recording.language,
            )
            digest.update(repr(fields).encode())
        return digest.hexdigest()

    def _probe_files(self, paths: Sequence[Path]) -> list[AudioMetadata | UserError]:
        results: list[AudioMetadata | UserError] = []
        for path in paths:
            if metadata := self.corpus.metadata_by_path.get(path):
                duration_s = _sum_packet_durations(path)
                results.append(replace(metadata, duration=AudioDuration(duration_s, duration_s)))
            else:
                results.append(UserError(f"{path}: cannot be read as audio."))
        return results


def _reset_ignored_keys(config: dict[str, Any], current_config: dict[str, Any]) -> None:
    """Reset the keys of `config` that version 1 ignored, because validation now rejects their non-default values."""
    ignored_keys = set(FAMILY_SETTINGS) - set(get_spec_class(config["model"]["family"]).supported_settings)
    for key in ignored_keys:
        config["model"][key] = current_config["model"][key]
    if not config["lora"]["enabled"] or config["lora"]["method"] == "ia3":
        config["lora"]["final_scale"] = LoraConfig.final_scale


def _count_held_out(directory: Path) -> int:
    path = directory / HELD_OUT_FILE
    return len(path.read_bytes().splitlines()) if path.is_file() else 0


def _list_split_members(corpus: Corpus) -> list[list[tuple[Path, float | None]]]:
    splits: list[list[Recording]] = [corpus.train, corpus.unaugmented_held_out]
    return [[(recording.audio_path, recording.offset_s) for recording in split] for split in splits]


def _sum_packet_durations(path: Path) -> float:
    """Return the duration that version 1 measured. The caller has probed `path`, so it is a valid audio file."""
    with av.open(str(path.absolute()), "r", **METADATA_ARGUMENTS) as container:
        stream = container.streams.audio[0]
        return sum(packet.duration or 0 for packet in container.demux(stream)) * float(stream.time_base or 0)


def _convert_segment(segment: Segment) -> tuple[Any, ...]:
    return _V1_SEGMENT(segment.text, segment.start_s, segment.end_s, segment.speaker)


def _convert_noise(noise: Noise) -> tuple[Any, ...]:
    return _V1_NOISE(noise.content_hash, _sum_packet_durations(noise.path))


def _convert_effects(effects: Effects | None) -> tuple[Any, ...] | None:
    if effects is None:
        return None
    noise = _convert_noise(effects.noise) if effects.noise else None
    return _V1_EFFECTS(
        effects.seed, effects.speed, effects.reverb_s, effects.snr_db, noise, effects.gain_db, effects.muted
    )

"""Cache the word alignments of training clips on disk, beside their features."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

from asr_ft.data.audio_loader import load_waveforms
from asr_ft.data.audio_metadata import AudioMetadata
from asr_ft.data.feature_cache import ByteCache
from asr_ft.data.fingerprints import compute_feature_key, hash_json
from asr_ft.data.recording import Recording
from asr_ft.models.whisper.alignment import AlignedWord, ForcedAligner
from asr_ft.progress import track_progress

# Increment when `ForcedAligner.align_words` returns other words or times for the same inputs.
ALIGNMENT_VERSION = 1


@dataclass(frozen=True)
class CachedAligner:
    aligner: ForcedAligner
    cache: ByteCache
    metadata_by_path: Mapping[Path, AudioMetadata]

    @classmethod
    def from_directory(
        cls,
        cache_directory: Path,
        aligner: ForcedAligner,
        model_fingerprint: str,
        metadata_by_path: Mapping[Path, AudioMetadata],
    ) -> CachedAligner:
        """`model_fingerprint` identifies the weights of `aligner`, their precision and the feature extractor."""
        fingerprint = f"whisper word alignment {ALIGNMENT_VERSION} {astuple(aligner.subsampler)} {model_fingerprint}"
        return cls(aligner, ByteCache(cache_directory, fingerprint, ".alignment"), metadata_by_path)

    def align_clips(self, clips: Sequence[Recording]) -> list[list[AlignedWord]]:
        """Return the words of each of `clips`, and compute and store those that have no valid cache entry.

        Clips are not batched, so that an alignment depends neither on the state of the cache nor on the rank count.
        """
        keys = [self._compute_key(clip) for clip in clips]
        contents = {key: content for key in keys if (content := self.cache.read_bytes(key))}
        missing_clips = {key: clip for key, clip in zip(keys, clips, strict=True) if key not in contents}
        waveforms = load_waveforms(list(missing_clips.values()), self.aligner.window_encoder.extractor.sampling_rate)
        for key, clip in track_progress(missing_clips.items(), "Aligning words", unit="clips"):
            words = self.aligner.align_words(clip.text, next(waveforms), clip.language)
            contents[key] = json.dumps(words).encode()
            self.cache.write_bytes(key, contents[key])
        return [[AlignedWord(*fields) for fields in json.loads(contents[key])] for key in keys]

    def _compute_key(self, clip: Recording) -> str:
        # The token IDs cover `model.tokenizer`, which is not part of the model's fingerprint.
        token_ids = self.aligner.window_encoder.prompt_builder.encode_text(clip.text)
        return hash_json([compute_feature_key(clip, self.metadata_by_path), clip.text, token_ids, clip.language])

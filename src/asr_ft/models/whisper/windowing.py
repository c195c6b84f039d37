"""Split recordings into Whisper's training windows: at most 30 s, with a language and a label that fits the decoder."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from asr_ft.audio.vad import Span, detect_speech
from asr_ft.data.audio_loader import load_waveforms
from asr_ft.data.recording import Recording, Segment
from asr_ft.data.windowing import cut_into_windows, get_time_bounds, group_overlapping_segments
from asr_ft.errors import UserError, raise_if_errors
from asr_ft.models.whisper.alignment import ForcedAligner
from asr_ft.models.whisper.label_length import WINDOW_S, format_length_error
from asr_ft.models.whisper.language_detection import LanguageDetector
from asr_ft.models.whisper.mismatch import MismatchDetector
from asr_ft.models.whisper.window_encoder import WindowEncoder
from asr_ft.progress import track_progress
from asr_ft.runtime.distributed import map_across_ranks
from asr_ft.text.scripts import join_texts
from asr_ft.text.sound_tags import strip_sound_tags

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WindowBuilder:
    window_encoder: WindowEncoder
    use_vad: bool

    def build_windows(self, recordings: Sequence[Recording]) -> list[Recording]:
        """Return the windows of `recordings`. The work is distributed across ranks, so every rank must call this."""
        results = map_across_ranks(self._try_split_recordings, self._fill_missing_languages(recordings))
        raise_if_errors([str(result) for result in results if isinstance(result, UserError)])
        windows = [window for result in results if isinstance(result, list) for window in result]
        can_fit_label = self.window_encoder.prompt_builder.can_fit_label
        raise_if_errors([self._format_length_error(window) for window in windows if not can_fit_label(window.segments)])
        return self._truncate_contexts(windows)

    def _fill_missing_languages(self, recordings: Sequence[Recording]) -> list[Recording]:
        recordings_without_language = [recording for recording in recordings if recording.language is None]
        languages = iter(
            LanguageDetector(self.window_encoder, self.use_vad).detect_languages(recordings_without_language)
        )
        return [replace(recording, language=recording.language or next(languages, "en")) for recording in recordings]

    def _try_split_recordings(self, recordings: Sequence[Recording]) -> list[list[Recording] | UserError]:
        """Return the windows or the error of each of `recordings`, so that all errors can be reported together."""
        results: list[list[Recording] | UserError] = []
        for recording in track_progress(recordings, "Creating windows", unit="recordings"):
            try:
                results.append(self._split_recording(recording))
            except UserError as error:
                results.append(error)
        return results

    def _split_recording(self, recording: Recording) -> list[Recording]:
        # Sound tags such as [Silence] are part of VibeVoice's output format. Whisper's target for them is empty.
        stripped_segments = (replace(segment, text=strip_sound_tags(segment.text)) for segment in recording.segments)
        recording = replace(recording, segments=tuple(segment for segment in stripped_segments if segment.text.strip()))
        if recording.has_timestamps or recording.known_duration_s > WINDOW_S:
            # Whisper's timestamps are monotonic, so overlapping segments are merged.
            segments = [
                Segment(join_texts(segment.text for segment in group), *get_time_bounds(recording, group))
                for group in group_overlapping_segments(recording)
            ]
            if any(end_s - start_s > WINDOW_S for start_s, end_s in map(recording.get_segment_bounds, segments)):
                segments = self._split_long_segments(recording, segments)
            recording = replace(recording, segments=tuple(segments))
        return cut_into_windows(recording, WINDOW_S, self.window_encoder.prompt_builder.can_fit_label)

    def _split_long_segments(self, recording: Recording, segments: Sequence[Segment]) -> list[Segment]:
        """Split `segments` by forced alignment. They are the merged overlap groups of `recording`."""
        sample_rate = self.window_encoder.extractor.sampling_rate
        (samples,) = load_waveforms([recording], sample_rate)
        speech_activity = detect_speech(samples, sample_rate) if self.use_vad else None
        aligner = ForcedAligner(self.window_encoder)
        detector = MismatchDetector(aligner, samples, recording.language, speech_activity)
        all_chunks = []
        mismatches = []
        for segment, group in zip(segments, group_overlapping_segments(recording), strict=True):
            chunks = aligner.split_segment(segment, samples, recording.language, speech_activity)
            start_s, end_s = recording.get_segment_bounds(segment)
            # The merged text of overlapping segments is not in chronological order, so it cannot be verified.
            if end_s - start_s > WINDOW_S and len(group) == 1:
                mismatches += detector.find_mismatches(segment, chunks)
            all_chunks += chunks
        if mismatches:
            raise UserError(_format_mismatch_error(recording, mismatches))
        return all_chunks

    def _format_length_error(self, window: Recording) -> str:
        prompt_builder = self.window_encoder.prompt_builder
        token_count = prompt_builder.count_label_tokens(window.segments)
        message = format_length_error(*window.get_file_range_s(), token_count, prompt_builder.max_length)
        return f"{window.label_location}: {message}"

    def _truncate_contexts(self, windows: list[Recording]) -> list[Recording]:
        """Truncate each window's context to its prompt budget. Terms that occur in its text have priority."""
        prompt_builder = self.window_encoder.prompt_builder
        updated_windows = []
        truncated_count = 0
        for window in windows:
            context = prompt_builder.split_oversized_context(window.context)
            target_ids = prompt_builder.encode_target(window.segments, timestamps=True)
            token_budget = prompt_builder.get_context_budget(len(target_ids))
            if len(prompt_builder.truncate_context(context, token_budget)) < len(context):
                # Unlike the whole-word `contains_term`, a substring test also prioritizes a term that is inflected.
                text = window.text.casefold()
                ranked_terms = sorted(context, key=lambda term: term.casefold() not in text)
                retained_terms = set(prompt_builder.truncate_context(ranked_terms, token_budget))
                context = tuple(term for term in context if term in retained_terms)
                truncated_count += 1
            updated_windows.append(replace(window, context=context))
        if truncated_count:
            message = "The context of %d windows exceeds Whisper's prompt. Terms in the transcript are retained first."
            log.warning(message, truncated_count)
        return updated_windows


def _format_mismatch_error(recording: Recording, mismatches: Sequence[Span]) -> str:
    offset_s = recording.offset_s or 0
    ranges = ", ".join(f"{offset_s + start_s:.1f} to {offset_s + end_s:.1f} s" for start_s, end_s in mismatches)
    return (
        f"{recording.label_location or recording.audio_path}: the text does not match {recording.audio_path.name} "
        f"from {ranges}. Check for missing or extra text at the start of each range, "
        f"or provide the text as timed segments of at most {WINDOW_S:.0f} s."
    )

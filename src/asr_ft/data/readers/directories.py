"""Select the label files of a directory, and report unused labels and unlabeled audio."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from asr_ft.data.issues import SourceLocation, ValidationIssue, create_warning, filter_errors
from asr_ft.data.readers import discovery
from asr_ft.data.readers.label_reader import LabelReader, ReadResult
from asr_ft.data.readers.suffixes import SUBTITLE_SUFFIXES
from asr_ft.data.recording import Recording
from asr_ft.errors import UserError

# Text files that accompany a corpus, LibriSpeech's included, and are not labels.
_DOCUMENTATION_NAME_PATTERN = re.compile(
    r"(?i:(readme|licen[cs]e|changelog)([_.-]\w+)?\.txt)|(BOOKS|CHAPTERS|SPEAKERS)\.TXT"
)
MAX_EXAMPLE_FILES = 3


def read_directory(reader: LabelReader, directory: Path) -> None:
    """Add the recordings and issues of the labels in `directory` to `reader.result`."""
    discovered_files = discovery.scan_directory(directory)
    result = reader.result
    first_index = len(result.recordings)
    if reader.audio_resolver.label_suffix:
        discovered_files = _select_by_suffix(reader, directory, discovered_files)
    for path in discovered_files.manifests:
        reader.add_file(path)
    # Tables are the primary labels only if there are no manifests.
    secondary_manifests = discovered_files.secondary_manifests
    if discovered_files.manifests:
        secondary_manifests = [*discovered_files.tables, *secondary_manifests]
    else:
        for path in discovered_files.tables:
            result.extend(reader.read_file(path, require_header=False))
    needs_audio = bool(discovered_files.audio or discovered_files.manifests or reader.audio_resolver.audio_root)
    orphan_paths = _add_transcripts(reader, discovered_files.transcripts, needs_audio)
    _add_secondary_manifests(reader, secondary_manifests, set(discovered_files.audio))
    _merge_rttm_files(reader, discovered_files.diarizations)
    if len(result.recordings) == first_index and not filter_errors(result.issues):
        # No labels were found, so read the tables again with `require_header` to report their missing columns.
        for path in (*discovered_files.tables, *discovered_files.secondary_manifests):
            reader.add_file(path)
    _report_orphans(result, orphan_paths, discovered_files)
    if len(result.recordings) > first_index:
        _report_unlabeled_audio(reader, discovered_files)


def describe_files(directory: Path) -> str:
    """Summarize the files in `directory` by extension, as in `2 .wav (a.wav, b.wav); 1 .docx (notes.docx)`."""
    discovered_files = discovery.scan_directory(directory)
    names_by_suffix: dict[str, list[str]] = {}
    for path in (*discovered_files.list_non_audio_files(), *discovered_files.audio):
        suffix = path.suffix.lower() or "without extension"
        names_by_suffix.setdefault(suffix, []).append(str(path.relative_to(directory)))
    summaries = []
    for suffix, names in names_by_suffix.items():
        example_names = names[:MAX_EXAMPLE_FILES]
        if len(names) > MAX_EXAMPLE_FILES:
            example_names.append("...")
        summaries.append(f"{len(names)} {suffix} ({', '.join(example_names)})")
    return "; ".join(summaries) or "no files"


def _select_by_suffix(
    reader: LabelReader, directory: Path, discovered_files: discovery.DiscoveredFiles
) -> discovery.DiscoveredFiles:
    """Restrict `discovered_files` so that only files with the label suffix are matched to audio by name."""
    audio_resolver = reader.audio_resolver
    selected_paths = [path for path in discovered_files.list_non_audio_files() if audio_resolver.has_label_suffix(path)]
    manifests = [path for path in discovered_files.manifests if not _has_audio(reader, path)]
    if not selected_paths:
        # The suffix applies to all of a run's data, which may include manifests and hypotheses without audio.
        if (
            any(_has_audio(reader, path) for path in (*discovered_files.manifests, *discovered_files.transcripts))
            and discovered_files.audio
        ):
            raise UserError(
                f"{directory}: no file name ends with {audio_resolver.label_suffix}. It contains "
                f"{describe_files(directory)}. Set `label_suffix` to the part of a label's name after the audio's stem."
            )
        return discovered_files
    other_manifests = (*manifests, *discovered_files.tables, *discovered_files.secondary_manifests)
    return discovery.DiscoveredFiles(
        transcripts=selected_paths,
        secondary_manifests=[path for path in other_manifests if not _has_audio(reader, path)],
        diarizations=discovered_files.diarizations,
        audio=discovered_files.audio,
        other_files=[
            path
            for path in (*discovered_files.transcripts, *discovered_files.other_files)
            if not audio_resolver.has_label_suffix(path)
        ],
    )


def _is_documentation(path: Path) -> bool:
    return bool(_DOCUMENTATION_NAME_PATTERN.fullmatch(path.name))


def _has_audio(reader: LabelReader, label_path: Path) -> bool:
    try:
        return reader.audio_resolver.find_for_label_file(label_path) is not None
    except UserError:
        # The stem is ambiguous, which means that several audio files match.
        return True


def _add_transcripts(reader: LabelReader, paths: Iterable[Path], needs_audio: bool) -> list[Path]:
    """Read each of `paths` whose audio has no label of higher precedence, and return the paths without audio.

    Without `needs_audio`, the directory contains transcripts to score, so these paths are read too.
    """
    issues = reader.result.issues
    labeled_paths = {recording.audio_path for recording in reader.result.recordings}
    label_paths_by_audio: dict[Path, Path] = {}
    orphan_paths = []
    for path in paths:
        try:
            audio_path = reader.audio_resolver.find_for_label_file(path)
        except UserError as error:
            issues.append(ValidationIssue("label", SourceLocation(str(path)), str(error)))
            continue
        if audio_path is None and not needs_audio and not _is_documentation(path):
            audio_path = reader.audio_resolver.get_placeholder(path)
        if audio_path is None:
            orphan_paths.append(path)
            continue
        if audio_path in labeled_paths:
            continue
        selected_path = label_paths_by_audio.setdefault(audio_path, path)
        if selected_path == path:
            reader.add_file(path)
        elif selected_path.suffix.lower() == path.suffix.lower():
            message = (
                f"{selected_path.name} also labels {audio_path.name}. Remove one, or select one with `label_suffix`."
            )
            issues.append(ValidationIssue("label", SourceLocation(str(path)), message))
    return orphan_paths


def _add_secondary_manifests(reader: LabelReader, paths: list[Path], audio_paths: set[Path]) -> None:
    """Read each manifest in `paths` whose audio is not labeled yet. One with no new audio is a duplicate."""
    if not paths:
        return
    labeled_paths = {recording.audio_path for recording in reader.result.recordings}
    labeled_ranges: set[tuple[Path, float | None]] = set()
    for path in paths:
        result = reader.read_file(path, require_header=False)
        ranges = {(recording.audio_path, recording.offset_s) for recording in result.recordings}
        new_paths = [audio_path for audio_path, _ in ranges - labeled_ranges if audio_path not in labeled_paths]
        has_audio = any(audio_path in audio_paths or audio_path.is_file() for audio_path in new_paths)
        if len(new_paths) == len(ranges) and (has_audio or not labeled_paths):
            reader.result.extend(result)
            labeled_ranges |= ranges
        elif has_audio:
            message = "is skipped because other files label some of its audio. To use it instead, pass its path."
            reader.result.issues.append(create_warning("unused", SourceLocation(str(path)), message))
        elif new_paths or (result.issues and not ranges):
            cause = f"{min(new_paths).name} was not found." if new_paths else result.issues[0].message
            reader.result.issues.append(create_warning("unused", SourceLocation(str(path)), f"is skipped: {cause}"))


def _index_by_stem(paths: Iterable[Path]) -> dict[Path, list[str]]:
    """Map each of `paths`, up to the first dot of its name, to the file names with that prefix."""
    names_by_stem: dict[Path, list[str]] = {}
    for path in paths:
        names_by_stem.setdefault(_strip_suffixes(path), []).append(path.name)
    return names_by_stem


def _strip_suffixes(path: Path) -> Path:
    return path.with_name(path.name.partition(".")[0])


def _report_orphans(result: ReadResult, orphan_paths: list[Path], discovered_files: discovery.DiscoveredFiles) -> None:
    """Report `orphan_paths`: an error for subtitles, and a warning for other text, which may not be a label."""
    unknown_names_by_stem = _index_by_stem(discovered_files.other_files if orphan_paths else ())
    for path in orphan_paths:
        message = "has no audio file with the same stem"
        if names := unknown_names_by_stem.get(_strip_suffixes(path)):
            message += f" ({names[0]} has no known audio extension)"
        remedy = "Add the audio, or set `audio_root` or `label_suffix`."
        if path.suffix.lower() in SUBTITLE_SUFFIXES:
            result.issues.append(ValidationIssue("audio", SourceLocation(str(path)), f"{message}. {remedy}"))
        elif not _is_documentation(path):
            result.issues.append(
                create_warning("unused", SourceLocation(str(path)), f"{message}, so it is skipped. {remedy}")
            )


def _report_unlabeled_audio(reader: LabelReader, discovered_files: discovery.DiscoveredFiles) -> None:
    result = reader.result
    labeled_paths = {recording.audio_path for recording in result.recordings}
    invalid_stems = {
        Path(issue.location.file).with_suffix("") for issue in filter_errors(result.issues) if issue.location
    }
    # With an audio root, a label uses the file there instead of the one in its own directory.
    shadowed_stems = {path.stem for path in labeled_paths} if reader.audio_resolver.audio_root else set()
    unlabeled_paths = [
        path
        for path in discovered_files.audio
        if path not in labeled_paths and path.with_suffix("") not in invalid_stems and path.stem not in shadowed_stems
    ]
    unread_names_by_stem = _index_by_stem(discovered_files.list_non_audio_files() if unlabeled_paths else ())
    for path in unlabeled_paths:
        names = unread_names_by_stem.get(_strip_suffixes(path), [])[:MAX_EXAMPLE_FILES]
        detail = f" ({', '.join(names)} was not read as a label)" if names else ""
        message = f"has no usable label{detail}, and is skipped. Add a label to use it."
        result.issues.append(create_warning("unlabelled", SourceLocation(str(path)), message))


def _merge_rttm_files(reader: LabelReader, rttm_paths: Iterable[Path]) -> None:
    """Assign the speakers in `rttm_paths` to the timed segments that have none.

    An RTTM recording whose audio has no other label is added as a recording without text.
    """
    recordings = reader.result.recordings
    transcript_count = len(recordings)
    for rttm_path in rttm_paths:
        reader.add_file(rttm_path)
    diarizations_by_path = {recording.audio_path: recording for recording in recordings[transcript_count:]}
    if not diarizations_by_path:
        return
    transcripts = recordings[:transcript_count]
    # An RTTM file may be in another directory than the audio. It is then matched by stem, if that is unique.
    stem_counts = Counter(path.stem for path in {transcript.audio_path for transcript in transcripts})
    paths_by_stem = {path.stem: path for path in diarizations_by_path if stem_counts[path.stem] == 1}
    matched_paths = set()
    recordings.clear()
    for transcript in transcripts:
        audio_path = transcript.audio_path
        if audio_path not in diarizations_by_path:
            audio_path = paths_by_stem.get(audio_path.stem, audio_path)
        matched_paths.add(audio_path)
        recordings.append(_assign_speakers(transcript, diarizations_by_path.get(audio_path)))
    recordings += [diarizations_by_path[path] for path in sorted(diarizations_by_path.keys() - matched_paths)]


def _assign_speakers(recording: Recording, diarization: Recording | None) -> Recording:
    if diarization is None or recording.offset_s is not None or not recording.has_timestamps:
        return recording
    segments = []
    for segment in recording.segments:
        if segment.speaker is None:
            speaker = _find_dominant_speaker(diarization, *recording.get_segment_bounds(segment))
            segment = replace(segment, speaker=speaker)
        segments.append(segment)
    return replace(recording, segments=tuple(segments))


def _find_dominant_speaker(diarization: Recording, start_s: float, end_s: float) -> int | str | None:
    """Return the speaker of `diarization` with the most speech from `start_s` to `end_s`, or None if there is none."""
    overlap_by_speaker_s: dict[int | str | None, float] = {None: 0.0}
    for turn in diarization.segments:
        turn_start_s, turn_end_s = diarization.get_segment_bounds(turn)
        overlap_s = max(0, min(end_s, turn_end_s) - max(start_s, turn_start_s))
        overlap_by_speaker_s[turn.speaker] = overlap_by_speaker_s.get(turn.speaker, 0) + overlap_s
    return max(overlap_by_speaker_s, key=overlap_by_speaker_s.__getitem__)

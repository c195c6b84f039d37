"""Read the labels of a corpus into recordings. The format and the splits are detected from its files."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from asr_ft.config.data_locations import parse_hub_dataset_id
from asr_ft.data.issues import SourceLocation, create_warning, filter_errors, raise_errors
from asr_ft.data.readers import arrow
from asr_ft.data.readers.audio_resolver import AudioPathResolver
from asr_ft.data.readers.directories import describe_files, read_directory
from asr_ft.data.readers.discovery import EVAL_SPLIT_NAMES, TRAIN, find_split_paths, find_unused_paths, parse_split_name
from asr_ft.data.readers.label_reader import LabelReader, ReadResult
from asr_ft.data.recording import Recording
from asr_ft.errors import UserError, format_bullet_list, format_suggestion
from asr_ft.files import get_cache_directory
from asr_ft.progress import Progress, report_progress

__all__ = ["ReadResult", "SplitLoaders", "find_splits", "read_recordings"]

log = logging.getLogger(__name__)

type ReaderFactory = Callable[[Progress], LabelReader]
type SplitLoader = Callable[[], ReadResult]


@dataclass(frozen=True)
class SplitLoaders:
    """Functions that read the splits of a corpus on demand. Without predefined splits, all rows are training rows."""

    load_train_split: SplitLoader
    held_out_loaders: list[SplitLoader]
    """The evaluation splits, in the order of EVAL_SPLIT_NAMES: dev precedes test."""
    load_eval_split: SplitLoader
    """Reads all rows of a single label file, or else the first evaluation split, or else the training split."""


def read_recordings(
    locations: Sequence[str | Path], *, label_suffix: str | None = None, audio_root: str | Path | None = None
) -> list[Recording]:
    """Read the recordings to evaluate from `locations`. For a corpus with splits, that is its first held-out split.

    Label errors raise one `UserError` that lists them all, and warnings are logged. See `find_splits` for the options.
    """
    results = [
        find_splits(location, label_suffix=label_suffix, audio_root=audio_root).load_eval_split()
        for location in locations
    ]
    issues = [issue for result in results for issue in result.issues]
    raise_errors(issues)
    if issues:
        noun = "warning" if len(issues) == 1 else "warnings"
        log.warning("The labels have %d %s:%s", len(issues), noun, format_bullet_list([str(issue) for issue in issues]))
    return [recording for result in results for recording in result.recordings]


def find_splits(
    location: str | Path,
    source: str | None = None,
    cache_dir: str | None = None,
    *,
    label_suffix: str | None = None,
    audio_root: str | Path | None = None,
) -> SplitLoaders:
    """Find the splits at `location`: a directory, a label file, or a hub dataset as `owner/name[:config[:split]]`.

    `source` names the corpus in its recordings, and embedded audio is extracted below `cache_dir`. With
    `label_suffix`, the label of `a.wav` is `a<label_suffix>`. Relative audio paths and stems are resolved in
    `audio_root` if it is set.
    """
    path = Path(location).expanduser()
    audio_directory = Path(audio_root).expanduser() if audio_root else None
    if audio_directory and not audio_directory.is_dir():
        raise UserError(f"{audio_root}: no such directory. Set `audio_root` to the directory of the audio files.")
    extract_directory = get_cache_directory(cache_dir) / "unpacked"
    audio_resolver = AudioPathResolver(label_suffix, audio_directory)
    create_reader = partial(LabelReader, source or path.name or str(path), extract_directory, audio_resolver)
    if hub_dataset := parse_hub_dataset_id(str(location)):
        return _order_splits(_find_hub_splits(create_reader, str(location), *hub_dataset))
    if not path.exists():
        raise UserError(f"{location}: no such file or directory. Check the path.")
    if paths_by_split := find_split_paths(path):
        loaders: dict[str, SplitLoader] = {
            split: partial(_read_paths, create_reader, paths) for split, paths in paths_by_split.items()
        }
        loaders[TRAIN] = partial(_read_paths, create_reader, paths_by_split[TRAIN], find_unused_paths(paths_by_split))
        return _order_splits(loaders)
    result = _read_paths(create_reader, [path])
    if path.is_dir():
        return _order_splits(_group_by_split(result, path, audio_directory))
    splits = _order_splits(_group_by_split(result, path.parent, audio_directory))
    return replace(splits, load_eval_split=lambda: result)


def _order_splits(loaders: dict[str, SplitLoader]) -> SplitLoaders:
    held_out = [loaders[split] for split in EVAL_SPLIT_NAMES if split in loaders]
    return SplitLoaders(loaders[TRAIN], held_out, held_out[0] if held_out else loaders[TRAIN])


def _find_hub_splits(
    create_reader: ReaderFactory, location: str, name: str, config: str | None, split: str | None
) -> dict[str, SplitLoader]:
    """Return a loader for each split of a hub dataset. An explicit `split`, or the only one, is used as `train`."""
    available_splits = arrow.list_hub_splits(name, config)
    if split is None and TRAIN in available_splits:
        return {
            split_name: partial(_read_hub, create_reader, name, config, split_name) for split_name in available_splits
        }
    if split is None and len(available_splits) == 1:
        split = available_splits[0]
    if split is None or split not in available_splits:
        raise UserError(
            f"{location}: specify an existing split, as in {name}:{config or ''}:SPLIT. "
            f"{format_suggestion('', available_splits)}"
        )
    return {TRAIN: partial(_read_hub, create_reader, name, config, split)}


def _read_hub(create_reader: ReaderFactory, name: str, config: str | None, split: str) -> ReadResult:
    with report_progress(f"Reading {name}", unit="labels") as progress:
        reader = create_reader(progress)
        entries = arrow.read_hub(name, config, split, reader.extract_directory)
        reader.add_entries(entries, Path(name).absolute(), reader.result)
    return reader.result


def _read_paths(create_reader: ReaderFactory, paths: list[Path], unused_paths: Sequence[Path] = ()) -> ReadResult:
    with report_progress(f"Reading {paths[0]}", unit="labels") as progress:
        reader = create_reader(progress)
        message = "is not in any split of the corpus, and is skipped. To use it, add its path to the data locations."
        reader.result.issues += [create_warning("unused", SourceLocation(str(path)), message) for path in unused_paths]
        for path in paths:
            if path.is_dir():
                read_directory(reader, path)
            else:
                reader.add_file(path)
        reader.check_ambiguous_encodings()
    if not reader.result.recordings and not filter_errors(reader.result.issues):
        file_summary = f" It contains {describe_files(paths[0])}." if paths[0].is_dir() else ""
        raise UserError(
            f"{paths[0]}: contains no labels.{file_summary} Add a .json, .srt, .vtt or .txt file with the same stem "
            "next to each audio file, or a metadata.csv with the columns file_name,transcription. If the labels are "
            "named differently or the audio is in another directory, set `label_suffix` or `audio_root`."
        )
    return reader.result


def _group_by_split(result: ReadResult, root: Path, audio_root: Path | None) -> dict[str, SplitLoader]:
    """Group the recordings of `result` by their split column, or else by the directory of their label or audio.

    Only the path components below `root` or `audio_root` can name a split.
    """

    @cache
    def infer_split_from_path(directory: str) -> str | None:
        path = Path(directory)
        base_directory = audio_root if audio_root and path.is_relative_to(audio_root) else root
        if not path.is_relative_to(base_directory):
            return None
        return next(filter(None, map(parse_split_name, path.relative_to(base_directory).parts)), None)

    recordings_by_split: dict[str | None, list[Recording]] = {}
    for recording in result.recordings:
        label_directory = (recording.label_location.file if recording.label_location else "").rpartition(os.sep)[0]
        audio_directory = str(recording.audio_path).rpartition(os.sep)[0]
        split = parse_split_name(recording.split) if recording.split else None
        split = split or infer_split_from_path(label_directory) or infer_split_from_path(audio_directory)
        recordings_by_split.setdefault(split, []).append(recording)
    if TRAIN not in recordings_by_split or recordings_by_split.keys() <= {TRAIN, None}:
        return {TRAIN: lambda: result}
    recordings_by_split[TRAIN] += recordings_by_split.pop(None, [])
    # The split of an unreadable row is unknown, so every split reports all issues.
    return {
        str(split): partial(ReadResult, recordings, result.issues) for split, recordings in recordings_by_split.items()
    }

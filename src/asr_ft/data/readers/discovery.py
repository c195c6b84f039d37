"""Discover the label files, the audio files and the predefined splits of a corpus directory."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from asr_ft.audio.decode import AUDIO_SUFFIXES
from asr_ft.data.readers.kaldi import is_kaldi_file
from asr_ft.data.readers.suffixes import (
    ARROW_SUFFIX,
    COMPRESSED_JSON_SUFFIXES,
    JSON_SUFFIXES,
    LIBRISPEECH_SUFFIX,
    MANIFEST_SUFFIXES,
    RTTM_SUFFIX,
    TABLE_SUFFIXES,
    TEXT_SUFFIX,
    TRANSCRIPT_SUFFIXES,
    WORKBOOK_SUFFIXES,
)
from asr_ft.errors import UserError

MAX_DEPTH = 32
TRAIN = "train"
EVAL_SPLIT_NAMES = ("dev", "validation", "valid", "val", "eval", "test")
"""The names of held-out splits, in order of preference."""

_SPLIT_ALIASES = {"training": TRAIN, "testing": "test"}
_METADATA_FILE_NAME = re.compile(r"metadata\.(csv|tsv|jsonl|parquet)", re.IGNORECASE)
_SPLIT_NAMES = "|".join((TRAIN, *EVAL_SPLIT_NAMES))
_SECONDARY_SUFFIXES = (*WORKBOOK_SUFFIXES, *COMPRESSED_JSON_SUFFIXES, LIBRISPEECH_SUFFIX, "wav.scp")
_MULTI_RECORDING_SUFFIXES = (*TABLE_SUFFIXES, *MANIFEST_SUFFIXES, *WORKBOOK_SUFFIXES, *COMPRESSED_JSON_SUFFIXES)
_LABEL_SUFFIXES = (*_MULTI_RECORDING_SUFFIXES, *TRANSCRIPT_SUFFIXES)
# `save_to_disk` stores each split as a directory, so the name of an Arrow file does not define a split.
_SPLIT_SUFFIXES = "|".join(re.escape(suffix) for suffix in _MULTI_RECORDING_SUFFIXES if suffix != ARROW_SUFFIX)
_SPLIT_ENTRY_NAME = re.compile(
    rf"({_SPLIT_NAMES})(?:(?:-\d+-of-\d+.*|[_.]manifest)?(?:{_SPLIT_SUFFIXES})|_wav\.scp)?", re.IGNORECASE
)
_LIBRISPEECH_SPLIT = re.compile(r"(train|dev|test)-(?:clean|other)(?:-\d+)?")


@dataclass
class DiscoveredFiles:
    """The files below a corpus directory, by role."""

    manifests: list[Path] = field(default_factory=list)
    """Label files that can specify their audio paths."""
    transcripts: list[Path] = field(default_factory=list)
    tables: list[Path] = field(default_factory=list)
    """Delimited tables that are not named metadata.csv, so they may not contain labels."""
    secondary_manifests: list[Path] = field(default_factory=list)
    """Workbooks, compressed manifests and ID lists, which often duplicate a corpus's other labels."""
    diarizations: list[Path] = field(default_factory=list)
    audio: list[Path] = field(default_factory=list)
    other_files: list[Path] = field(default_factory=list)
    """Files of an unknown format, and files below a directory that has a directory manifest."""

    def list_non_audio_files(self) -> list[Path]:
        groups = (self.manifests, self.transcripts, self.tables, self.secondary_manifests, self.diarizations)
        return sorted(itertools.chain(*groups, self.other_files), key=str)


def scan_directory(directory: Path) -> DiscoveredFiles:
    """Classify all visible files below `directory`."""
    discovered_files = DiscoveredFiles()
    _walk_directory(directory, discovered_files, set(), 0, has_parent_manifest=False)
    discovered_files.transcripts.sort(key=lambda entry: TRANSCRIPT_SUFFIXES.index(entry.suffix.lower()))
    return discovered_files


def _walk_directory(
    directory: Path,
    discovered_files: DiscoveredFiles,
    visited_directories: set[Path],
    depth: int,
    has_parent_manifest: bool,
) -> None:
    """Add the files below `directory` to `discovered_files`. Below a directory manifest, no other file is a label."""
    if depth > MAX_DEPTH:
        raise UserError(f"{directory}: exceeds the maximum depth of {MAX_DEPTH} directories. Specify a subdirectory.")
    # Symbolic links can form a cycle.
    real_directory = directory.resolve()
    if real_directory in visited_directories:
        return
    visited_directories.add(real_directory)
    entries = _list_visible_entries(directory)
    manifests = [] if has_parent_manifest else find_directory_manifests(entries)
    discovered_files.manifests += manifests
    has_manifest = has_parent_manifest or bool(manifests)
    paths_by_suffix = {
        RTTM_SUFFIX: discovered_files.diarizations,
        **dict.fromkeys(MANIFEST_SUFFIXES, discovered_files.manifests),
        **dict.fromkeys(TRANSCRIPT_SUFFIXES, discovered_files.transcripts),
        **dict.fromkeys(TABLE_SUFFIXES, discovered_files.tables),
    }
    for entry in entries:
        suffix = entry.suffix.lower()
        if suffix in AUDIO_SUFFIXES:
            discovered_files.audio.append(entry)
        elif entry.is_dir():
            _walk_directory(entry, discovered_files, visited_directories, depth + 1, has_manifest)
        elif entry in manifests or _is_companion_file(entry):
            continue
        elif has_manifest:
            discovered_files.other_files.append(entry)
        elif entry.name.lower().endswith(_SECONDARY_SUFFIXES):
            discovered_files.secondary_manifests.append(entry)
        else:
            paths_by_suffix.get(suffix, discovered_files.other_files).append(entry)


def _is_companion_file(path: Path) -> bool:
    """Return whether `path` is read as part of another label file.

    lhotse's cuts include its supervisions, which refer to its recordings. FunASR's text is read with its wav.scp.
    """
    if path.name.endswith("text.txt"):
        return is_kaldi_file(path)
    if "recordings" not in path.name and "supervisions" not in path.name:
        return False
    role_pairs = (("recordings", "supervisions"), ("recordings", "cuts"), ("supervisions", "cuts"))
    return any(find_lhotse_manifest(path, role, other_role) for role, other_role in role_pairs)


def find_lhotse_manifest(path: Path, role: str, other_role: str) -> Path | None:
    """Find the manifest whose name has `other_role` in place of `role`, as in supervisions_dev for recordings_dev."""
    if role not in path.name or not path.name.endswith((*JSON_SUFFIXES, *COMPRESSED_JSON_SUFFIXES)):
        return None
    name = path.name.replace(role, other_role).removesuffix(".gz")
    candidates = (path.with_name(name), path.with_name(f"{name}.gz"))
    return next((candidate for candidate in candidates if candidate.is_file()), None)


def find_split_in_name(name: str) -> str:
    """Return the split in a name such as librispeech_cuts_dev-clean.jsonl.gz, or an empty string."""
    return next(filter(None, map(parse_split_name, re.split(r"[_.-]", name))), "")


def _list_visible_entries(directory: Path) -> list[Path]:
    # macOS creates `._name.json` files on non-native file systems, and Excel creates `~$name.csv` lock files.
    entries = (entry for entry in directory.iterdir() if not entry.name.startswith((".", "__MACOSX", "~$")))
    return sorted(entries, key=lambda entry: entry.name)


def find_directory_manifests(entries: list[Path]) -> list[Path]:
    """Return the `entries` that label their entire directory.

    These are a metadata.* file, the Arrow files of `save_to_disk`, Kaldi's wav.scp or Common Voice's validated.tsv.
    """
    entries_by_name = {entry.name.lower(): entry for entry in entries}
    if metadata_paths := [entry for entry in entries if _METADATA_FILE_NAME.fullmatch(entry.name)]:
        if len(metadata_paths) > 1:
            names = " and ".join(entry.name for entry in metadata_paths)
            raise UserError(f"{metadata_paths[0].parent}: contains {names}. Specify the path of one of them.")
        return metadata_paths
    if "state.json" in entries_by_name:
        return [entry for entry in entries if entry.suffix == ARROW_SUFFIX and not entry.name.startswith("cache-")]
    for name in ("wav.scp", "validated.tsv"):
        if name in entries_by_name:
            return [entries_by_name[name]]
    return []


def parse_split_name(name: str) -> str | None:
    normalized_name = _SPLIT_ALIASES.get(name.strip().lower(), name.strip().lower())
    return normalized_name if normalized_name == TRAIN or normalized_name in EVAL_SPLIT_NAMES else None


def find_unused_paths(paths_by_split: dict[str, list[Path]]) -> list[Path]:
    """Return the siblings of the split paths that may contain labels, but belong to no split."""
    train_path = paths_by_split[TRAIN][0]
    # The other tables of Common Voice overlap its splits, or are not validated.
    if (train_path.parent / "validated.tsv").exists():
        return []
    split_paths = {path for paths in paths_by_split.values() for path in paths}
    siblings = (entry for entry in _list_visible_entries(train_path.parent) if entry not in split_paths)
    # If the splits are manifests, a sibling directory contains their audio.
    return [path for path in siblings if (train_path.is_dir() if path.is_dir() else _can_contain_labels(path))]


def _can_contain_labels(path: Path) -> bool:
    """Return whether `path` has a label format. A .txt file also needs an audio file with the same stem."""
    if path.suffix.lower() == TEXT_SUFFIX:
        return any(path.with_suffix(suffix).exists() for suffix in AUDIO_SUFFIXES)
    return path.name.lower().endswith(_LABEL_SUFFIXES)


def find_split_paths(directory: Path) -> dict[str, list[Path]]:
    """Return the paths of each split in `directory`, such as train/ or train.jsonl, or {} without a train split."""
    if not directory.is_dir() or any(_METADATA_FILE_NAME.fullmatch(entry.name) for entry in directory.iterdir()):
        return {}
    paths_by_split: dict[str, list[Path]] = {}
    for name, entry in _iter_split_entries(directory):
        paths_by_split.setdefault(name, []).append(entry)
    if TRAIN not in paths_by_split:
        # Hub datasets store their splits as data/*.parquet.
        return find_split_paths(directory / "data") if any(directory.glob("data/*.parquet")) else {}
    return {name: _select_split_paths(paths) for name, paths in paths_by_split.items()}


def _select_split_paths(paths: list[Path]) -> list[Path]:
    """Select the label sources among the `paths` of one split.

    If train.csv exists, train/ contains only its audio, and train.xlsx duplicates it.
    """
    file_paths = [path for path in paths if path.is_file()]
    primary_paths = [path for path in file_paths if not path.name.lower().endswith(_SECONDARY_SUFFIXES)]
    return primary_paths or file_paths or paths


def _iter_split_entries(directory: Path) -> Iterator[tuple[str, Path]]:
    entries = _list_visible_entries(directory)
    # If train.wav exists, train.json is its label and not a split.
    audio_stems = {entry.stem for entry in entries if entry.suffix.lower() in AUDIO_SUFFIXES}
    for entry in entries:
        if (
            (match := _SPLIT_ENTRY_NAME.fullmatch(entry.name))
            and entry.stem not in audio_stems
            and (entry.suffix or entry.is_dir())
        ):
            yield match[1].lower(), entry
        elif (match := _LIBRISPEECH_SPLIT.fullmatch(entry.name)) and any(entry.glob("*/*/*.trans.t*")):
            yield match[1], entry

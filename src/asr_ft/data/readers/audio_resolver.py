"""Resolve the audio path of a label, even if the corpus was moved or was written on another machine."""

import itertools
import os
import re
import unicodedata
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

from asr_ft.audio.decode import AUDIO_SUFFIXES
from asr_ft.data.readers.discovery import scan_directory
from asr_ft.errors import UserError

AUDIO_DIRECTORIES = ("clips", "audio", "wav", "wavs")
_ABSOLUTE_PATH = re.compile(r"/|~/|[A-Za-z]:/")
# The language tag of a subtitle file, as in `talk.en.vtt` or `talk.zh-Hans.srt`.
_LANGUAGE_TAG = re.compile(r"\.[a-z]{2,3}(-\w+)?$", re.IGNORECASE)


def casefold_name(name: str) -> str:
    """Normalize the case and Unicode form of the file name `name`, as Windows and macOS do for comparison."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).lower()


class _DirectoryIndex:
    """The entries of one directory, for case-insensitive lookups. An unreadable directory is empty."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.names: set[str] = set()
        with suppress(OSError, ValueError):
            self.names = set(os.listdir(directory))  # noqa: PTH208

    def find_audio(self, name: str) -> Path | None:
        """Return the audio file called `name`, which may differ in case or omit the extension."""
        matches = self._audio_names_by_key.get(casefold_name(name), [])
        if len(matches) > 1:
            raise UserError(
                f"the audio is ambiguous: {' or '.join(matches)}. Remove one, or set audio_path in the label."
            )
        return self.directory / matches[0] if matches else None

    def find_subdirectory(self, name: str) -> Path | None:
        match = name if name == ".." or name in self.names else self._name_by_folded_name.get(casefold_name(name))
        return self.directory / match if match and (self.directory / match).is_dir() else None

    @cached_property
    def _name_by_folded_name(self) -> dict[str, str]:
        return {casefold_name(name): name for name in sorted(self.names)}

    @cached_property
    def _audio_names_by_key(self) -> dict[str, list[str]]:
        names_by_key: dict[str, list[str]] = {}
        for name in sorted(self.names):
            folded_name = casefold_name(name)
            stem, dot, extension = folded_name.rpartition(".")
            if dot + extension in AUDIO_SUFFIXES:
                names_by_key.setdefault(folded_name, []).append(name)
                names_by_key.setdefault(stem, []).append(name)
        return names_by_key


def _count_common_trailing_components(first_path: Path, second_path: Path) -> int:
    pairs = zip(reversed(first_path.absolute().parts), reversed(second_path.absolute().parts), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: casefold_name(pair[0]) == casefold_name(pair[1]), pairs))


class AudioPathResolver:
    """Finds the audio files of labels. Each directory is listed once, which is much faster than a stat for each row.

    A relative path or a stem is looked up in `audio_root` first, and then relative to its label.
    """

    def __init__(self, label_suffix: str | None = None, audio_root: Path | None = None) -> None:
        self.label_suffix = label_suffix
        self.audio_root = audio_root
        self._get_directory_index = cache(_DirectoryIndex)
        self._get_candidate_indexes = cache(self._list_candidate_indexes)

    def resolve_path(self, name: str, label_directory: Path) -> Path:
        """Resolve the path `name` of a label in `label_directory`. If no file matches, return it unresolved."""
        name = name.strip().replace("\\", "/")
        parent, slash, file_name = name.rpartition("/")
        if self.audio_root:
            if slash:
                path = self._find_file(self.audio_root, parent + slash, file_name)
            else:
                path = self._find_in_root(file_name, label_directory)
            if path:
                return path
        path = self._find_file(label_directory, parent + slash, file_name)
        return path or (self.audio_root or label_directory) / name

    def find_by_stem(self, stem: str, label_directory: Path) -> Path | None:
        """Find the audio file with `stem` in `audio_root`, `label_directory` or one of its AUDIO_DIRECTORIES."""
        if self.audio_root and (path := self._find_in_root(stem, label_directory)):
            return path
        indexes = self._get_candidate_indexes(label_directory, "")
        return next(filter(None, (index.find_audio(stem) for index in indexes)), None)

    def find_for_label_file(self, label_path: Path) -> Path | None:
        """Find `talk.mp3` for `talk.srt`, `talk.mp3.srt`, `talk.en.srt` or `talk<label_suffix>`."""
        stem = self.get_label_stem(label_path)
        path = self.find_by_stem(stem, label_path.parent)
        if path or self.has_label_suffix(label_path):
            return path
        return self.find_by_stem(_LANGUAGE_TAG.sub("", stem), label_path.parent)

    def has_label_suffix(self, label_path: Path) -> bool:
        suffix = self.label_suffix or ""
        return 0 < len(suffix) < len(label_path.name) and casefold_name(label_path.name).endswith(casefold_name(suffix))

    def get_label_stem(self, label_path: Path) -> str:
        if self.label_suffix and self.has_label_suffix(label_path):
            return label_path.name[: -len(self.label_suffix)]
        return label_path.stem

    def get_placeholder(self, label_path: Path) -> Path:
        """Return a placeholder for the missing audio of `label_path`. Scoring matches transcripts by its stem."""
        return label_path.with_name(f"{self.get_label_stem(label_path)}.*")

    def _find_file(self, base_directory: Path, parent: str, name: str) -> Path | None:
        for index in self._get_candidate_indexes(base_directory, parent):
            if name in index.names:
                return index.directory / name
            if path := index.find_audio(name):
                return path
        return None

    def _find_in_root(self, name: str, label_directory: Path) -> Path | None:
        """Find the file or stem `name` anywhere in `audio_root`, preferring a path that mirrors `label_directory`."""
        paths = self._root_index.get(casefold_name(name), [])
        if len(paths) < 2:
            return next(iter(paths), None)
        score_by_path = {
            path: (_count_common_trailing_components(path.parent, label_directory), path.parent == self.audio_root)
            for path in paths
        }
        best_score = max(score_by_path.values())
        best_paths = [path for path, score in score_by_path.items() if score == best_score]
        if len(best_paths) > 1:
            raise UserError(
                f"the audio is ambiguous: {best_paths[0]} or {best_paths[1]}. "
                "Specify its path relative to `audio_root` in the label."
            )
        return best_paths[0]

    @cached_property
    def _root_index(self) -> dict[str, list[Path]]:
        assert self.audio_root is not None
        paths_by_name: dict[str, list[Path]] = {}
        for path in scan_directory(self.audio_root).audio:
            for name in (path.name, path.stem):
                paths_by_name.setdefault(casefold_name(name), []).append(path)
        return paths_by_name

    def _list_candidate_indexes(self, base_directory: Path, parent: str) -> list[_DirectoryIndex]:
        """Return the directories to search for a file whose path in the label has the directory part `parent`."""
        if parent:
            directories = [self._resolve_parent(base_directory, parent)]
        else:
            subdirectories = [self._resolve_components(base_directory, [name]) for name in AUDIO_DIRECTORIES]
            directories = [base_directory, *subdirectories]
        return [self._get_directory_index(directory) for directory in directories if directory]

    def _resolve_parent(self, base_directory: Path, parent: str) -> Path | None:
        components = [component for component in parent.split("/") if component not in ("", ".")]
        if not _ABSOLUTE_PATH.match(parent):
            # Kaldi and NeMo paths are relative to the working directory of training, an ancestor of the manifest.
            ancestors = (base_directory, *base_directory.absolute().parents)
            candidates = (self._resolve_components(ancestor, components) for ancestor in ancestors)
            return next(filter(None, candidates), None)
        absolute_directory = Path(parent).expanduser()
        if absolute_directory.is_dir():
            return absolute_directory
        # The path is from another machine, so use its longest suffix that exists below `base_directory`.
        suffixes = (components[start:] for start in range(len(components) + 1))
        return next(filter(None, (self._resolve_components(base_directory, suffix) for suffix in suffixes)), None)

    def _resolve_components(self, directory: Path, components: list[str]) -> Path | None:
        for component in components:
            if (subdirectory := self._get_directory_index(directory).find_subdirectory(component)) is None:
                return None
            directory = subdirectory
        return directory

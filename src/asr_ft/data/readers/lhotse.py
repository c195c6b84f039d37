"""Read lhotse manifests: cuts, or supervisions with their recordings."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from asr_ft.data.issues import ValidationIssue
from asr_ft.data.readers.discovery import find_lhotse_manifest, find_split_in_name
from asr_ft.data.readers.label_schema import Entries
from asr_ft.errors import UserError

# lhotse rounds times to samples.
TOLERANCE_S = 0.01

type ManifestReader = Callable[[Path], Entries]


def convert_lhotse(path: Path, first_row: Any, entries: Entries, read_manifest: ManifestReader) -> Entries:
    """Convert the `entries` of `path` into labels if `first_row` is lhotse's. Otherwise return them unchanged."""
    keys = first_row.keys() if isinstance(first_row, dict) else set()
    if "supervisions" in keys or "tracks" in keys:
        return _convert_rows(path, entries, _LhotseConverter({}).convert_cut)
    if "sources" in keys and "sampling_rate" in keys:
        supervisions_path = find_lhotse_manifest(path, "recordings", "supervisions")
        if supervisions_path is None:
            raise UserError(
                "lists lhotse recordings, which have no text. Add the supervisions manifest to its directory."
            )
        return _convert_supervisions(supervisions_path, read_manifest(supervisions_path), entries)
    if "recording_id" in keys and (recordings_path := find_lhotse_manifest(path, "supervisions", "recordings")):
        return _convert_supervisions(path, entries, read_manifest(recordings_path))
    return entries


def _convert_supervisions(path: Path, supervisions: Entries, recordings: Entries) -> Entries:
    recordings_by_id = {}
    for entry in recordings:
        if isinstance(entry, ValidationIssue):
            yield entry
            continue
        _, recording = entry
        if isinstance(recording, dict):
            recordings_by_id[str(recording.get("id"))] = recording
    yield from _convert_rows(path, supervisions, _LhotseConverter(recordings_by_id).convert_supervision)


def _convert_rows(path: Path, entries: Entries, convert_row: Callable[[Any], dict[str, Any]]) -> Entries:
    split = find_split_in_name(path.name)
    for entry in entries:
        if isinstance(entry, ValidationIssue):
            yield entry
            continue
        location, row = entry
        try:
            yield location, convert_row(row) | {"split": split}
        except UserError as error:
            yield ValidationIssue("label", location, str(error))
        except (KeyError, TypeError, AttributeError) as error:
            yield ValidationIssue(
                "format", location, f"not a complete lhotse entry ({error!r}). Regenerate the manifest."
            )


class _LhotseConverter:
    def __init__(self, recordings_by_id: dict[str, Any]) -> None:
        self.recordings_by_id = recordings_by_id
        self.channels_by_path: dict[str, set[int]] = {}

    def convert_supervision(self, supervision: Any) -> dict[str, Any]:
        recording = self.recordings_by_id.get(str(supervision["recording_id"]))
        if recording is None:
            raise UserError(f"the recordings manifest has no id {supervision['recording_id']!r}. Add that recording.")
        label = {key: supervision.get(key) for key in ("id", "start", "duration", "text", "speaker")}
        return label | {"audio_path": self._find_audio_path(recording, supervision.get("channel", 0))}

    def convert_cut(self, cut: Any) -> dict[str, Any]:
        if "recording" not in cut:
            cut_type = cut.get("type", "cut")
            raise UserError(f"a {cut_type} without one recording has no audio file. Export it with `save_audios`.")
        label = {key: cut[key] for key in ("id", "start", "duration")}
        label["audio_path"] = self._find_audio_path(cut["recording"], cut.get("channel", 0))
        segments = list(_iter_segments(cut))
        if len(segments) == 1 and segments[0]["end"] - segments[0]["start"] > cut["duration"] - TOLERANCE_S:
            return label | {"text": segments[0]["text"], "speaker": segments[0]["speaker"]}
        return label | {"segments": segments}

    def _find_audio_path(self, recording: Any, channel: int | list[int]) -> str:
        """Return the path of the audio file that contains `channel`."""
        transforms = [transform["name"] for transform in recording.get("transforms") or ()]
        if unsupported_transforms := [name for name in transforms if name != "Resample"]:
            raise UserError(
                f"uses the unsupported {unsupported_transforms[0]} transform. Use the unaugmented manifest."
            )
        channels = set(channel) if isinstance(channel, list) else {channel}
        source = next((source for source in recording["sources"] if channels & set(source["channels"])), None)
        if source is None:
            raise UserError(f"recording {recording['id']} has no channel {channel}. Correct the manifest.")
        if source["type"] != "file":
            raise UserError(
                f"recording {recording['id']} has a source of type {source['type']!r}. Commands are never run and "
                "URLs never fetched. Use the path of an audio file."
            )
        # Decoding downmixes a file's channels, so each label would omit the words of the other channel.
        if self.channels_by_path.setdefault(source["source"], channels).isdisjoint(channels):
            raise UserError(f"labels the channels of {source['source']} separately. Save each channel as a file.")
        return str(source["source"])


def _iter_segments(cut: Any) -> Iterator[dict[str, Any]]:
    for supervision in cut["supervisions"]:
        end_s = round(supervision["start"] + supervision["duration"], 6)
        if supervision["start"] < -TOLERANCE_S or end_s > cut["duration"] + TOLERANCE_S:
            raise UserError(f"supervision {supervision['id']} extends beyond its cut. Use `trim_to_supervisions`.")
        start_s = max(supervision["start"], 0)
        yield {"start": start_s, "end": end_s, "text": supervision.get("text"), "speaker": supervision.get("speaker")}

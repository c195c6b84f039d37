"""Build recordings and audio metadata without audio files."""

from pathlib import Path

from asr_ft import Recording, Segment
from asr_ft.audio.duration import AudioDuration
from asr_ft.data.audio_metadata import AudioMetadata


def make_clip(file_name, speaker=None, offset_s=None, duration_s=10, source=""):
    segments = (Segment("text", speaker=speaker),)
    return Recording(Path(file_name), segments, duration_s=duration_s, offset_s=offset_s, source=source)


def build_metadata(recordings):
    """Map the audio path of each of `recordings` to metadata whose content hash is the file name."""
    paths = [recording.audio_path for recording in recordings]
    return {path: AudioMetadata(AudioDuration(1, 1), path.name) for path in paths}

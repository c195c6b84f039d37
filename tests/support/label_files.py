"""Write and read label files in the tests of the readers."""

from asr_ft.data.readers import find_splits, read_recordings
from asr_ft.testing import synthetic
from tests.support.audio import generate_sine

AUDIO_DURATION_S = 5
STM_LINES_WITH_IGNORED_REGION = [
    "mia 0 3 the pump is here",
    "gap 3 10 <o,,unknown> IGNORE_TIME_SEGMENT_IN_SCORING",
    "mia 10 13 and it works",
]


def write_files(directory, files):
    """Write `files`, a mapping of relative paths to text, bytes, or None for a WAV file."""
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            synthetic.write_wav(path, generate_sine(AUDIO_DURATION_S))
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return directory


def read_file(directory, name, content):
    """Write `content` to the label file `name` in `directory`, and return its only recording."""
    (recording,) = read_recordings([write_files(directory, {name: content}) / name])
    return recording


def read_stm(directory, *lines, name="ref.stm"):
    """Write `lines`, which start at the speaker field, as the STM session `talk`, and return its recordings."""
    content = "".join(f"talk 1 {line}\n" for line in lines)
    return read_recordings([write_files(directory, {name: content}) / name])


def read_directory(directory, files, **options):
    """Write `files` to `directory`, and return the `ReadResult` of its training split."""
    return find_splits(write_files(directory, files), **options).load_train_split()


def list_texts(result):
    return [recording.text for recording in result.recordings]

"""Corpus layouts, `label_suffix`, `audio_root`, and the reports of unused files."""

import gzip
import json

import pytest

from asr_ft import Segment, UserError
from asr_ft.data.readers import find_splits, read_recordings
from tests.support.label_files import list_texts, read_directory, write_files

AUDIO_FILES = {"wavs/a.wav": b"", "wavs/b.wav": b""}
QUOTED_TEXT = '"Two, 2'


def format_jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def compress_jsonl(*rows):
    return gzip.compress(format_jsonl(*rows).encode())


def create_recording(name, **source):
    source = {"type": "file", "channels": [0], "source": f"wavs/{name}.wav"} | source
    return {"id": name, "sources": [source], "sampling_rate": 16000, "num_samples": 80000, "duration": 5.0}


def create_supervision(name, text, **fields):
    return {"id": f"{name}-0", "recording_id": name, "start": 0, "duration": 5.0, "channel": 0, "text": text} | fields


def create_cut(name, *supervisions, **fields):
    cut = {"id": name, "start": 0, "duration": 5.0, "channel": 0, "supervisions": supervisions, "type": "MonoCut"}
    return cut | {"recording": create_recording(name)} | fields


def list_paths_with_texts(result, directory):
    return [(recording.audio_path.relative_to(directory).as_posix(), recording.text) for recording in result.recordings]


RECORDINGS = [create_recording("a"), create_recording("b")]
SUPERVISIONS = [create_supervision("a", "one"), create_supervision("b", QUOTED_TEXT)]
CUTS = [create_cut("a", SUPERVISIONS[0]), create_cut("b", SUPERVISIONS[1])]
LAYOUTS = {
    "lab": {"wavs/a.lab": "one\n", "wavs/b.lab": QUOTED_TEXT},
    "librispeech": {"wavs/19-198.trans.txt": f"a one\nb {QUOTED_TEXT}\n", "SPEAKERS.TXT": "19 | F"},
    "ljspeech": {"metadata.csv": f'a|one|one\nb|{QUOTED_TEXT}|"Two, two\n'},
    "ljspeech from pandas": {"metadata.csv": 'a|one\nb|"""Two, 2"\n|\n'},
    "funasr jsonl": {
        "all.jsonl": format_jsonl(
            {"key": "u", "source": "wavs/a.wav", "source_len": 500, "target": "one", "target_len": 1},
            {"key": "v", "source": "wavs/b.wav", "source_len": 500, "target": QUOTED_TEXT, "target_len": 2},
        )
    },
    "funasr scp": {"train_wav.scp": "u wavs/a.wav\nv wavs/b.wav\n", "train_text.txt": f"u one\nv {QUOTED_TEXT}\n"},
    "lhotse cuts": {"cuts.jsonl.gz": compress_jsonl(*CUTS)},
    "lhotse supervisions": {
        "recordings.jsonl": format_jsonl(*RECORDINGS),
        "supervisions.jsonl": format_jsonl(*SUPERVISIONS),
    },
    "lhotse all": {
        "manifests/x_recordings_all.jsonl.gz": compress_jsonl(*RECORDINGS),
        "manifests/x_supervisions_all.jsonl.gz": compress_jsonl(*SUPERVISIONS),
        "fbank/x_cuts_all.jsonl.gz": compress_jsonl(*CUTS),
    },
}


@pytest.mark.parametrize("files", LAYOUTS.values(), ids=LAYOUTS)
def test_layout_yields_each_clip_once(files, tmp_path):
    result = read_directory(tmp_path, files | AUDIO_FILES)
    assert list_paths_with_texts(result, tmp_path) == [("wavs/a.wav", "one"), ("wavs/b.wav", QUOTED_TEXT)]
    assert result.issues == []


@pytest.mark.parametrize(
    "files",
    [
        {
            "train-clean-100/19/198/19-198.trans.txt": "19-198-0000 one",
            "train-clean-100/19/198/19-198-0000.flac": b"",
            "dev-clean/84/121/84-121.trans.txt": "84-121-0000 two",
            "dev-clean/84/121/84-121-0000.flac": b"",
        },
        {"train_wav.scp": "u a.wav", "train_text.txt": "u one", "val_wav.scp": "v b.wav", "val_text.txt": "v two"},
        {
            "x_cuts_train-clean.jsonl.gz": compress_jsonl(CUTS[0]),
            "x_cuts_dev-clean.jsonl.gz": compress_jsonl(create_cut("b", create_supervision("b", "two"))),
        },
    ],
    ids=["librispeech", "funasr", "lhotse"],
)
def test_layout_preserves_its_splits(files, tmp_path):
    splits = find_splits(write_files(tmp_path, files))
    assert list_texts(splits.load_train_split()) == ["one"]
    assert list_texts(splits.load_eval_split()) == ["two"]


def test_source_column_is_not_audio_if_a_text_column_exists(tmp_path):
    files = {"a.jsonl": format_jsonl({"id": "a", "source": "podcast", "target": "fr", "text": "one"})}
    assert list_paths_with_texts(read_directory(tmp_path, files | AUDIO_FILES), tmp_path) == [("wavs/a.wav", "one")]


def test_lhotse_cut_times_are_relative_to_the_cut(tmp_path):
    supervisions = [create_supervision("a", "one", duration=1), create_supervision("a", "two", start=2, duration=1)]
    files = {"cuts.jsonl": format_jsonl(create_cut("a", *supervisions, start=1.5, duration=3))}
    (recording,) = read_directory(tmp_path, files).recordings
    assert recording.get_file_range_s() == (1.5, 4.5)
    assert recording.segments == (Segment("one", 0, 1), Segment("two", 2, 3))


def test_lhotse_command_source_is_not_run(tmp_path):
    recording = create_recording("a", type="command", source=f"touch {tmp_path}/marker")
    result = read_directory(tmp_path, {"cuts.jsonl": format_jsonl(CUTS[0] | {"recording": recording})})
    assert "Commands are never run" in str(*result.issues)
    assert not (tmp_path / "marker").exists()


STEREO_RECORDING = create_recording("a", channels=[0, 1])


@pytest.mark.parametrize(
    ("cuts", "message"),
    [
        ([{"id": "a", "tracks": [], "type": "MixedCut"}], "a MixedCut without one recording"),
        ([CUTS[0] | {"recording": RECORDINGS[0] | {"transforms": [{"name": "Speed"}]}}], "Speed transform"),
        ([CUTS[0] | {"duration": 2}], "extends beyond its cut"),
        (
            [CUTS[0] | {"recording": STEREO_RECORDING, "channel": channel} for channel in (0, 1)],
            "labels the channels of",
        ),
    ],
)
def test_lhotse_cut_that_differs_from_its_file_is_rejected(cuts, message, tmp_path):
    assert message in str(*read_directory(tmp_path, {"cuts.jsonl": format_jsonl(*cuts)}).issues)


@pytest.mark.parametrize("suffix", [".normalized.txt", "_transcript.txt", ".trn", ".txt"])
def test_label_suffix_selects_among_labels(suffix, tmp_path):
    files = {"a.wav": b"", "a.json": '{"text": "no"}', "a.srt": "no", "a.en.txt": "no", f"a{suffix}": "one"}
    assert list_paths_with_texts(read_directory(tmp_path, files, label_suffix=suffix), tmp_path) == [("a.wav", "one")]


def test_label_suffix_is_not_part_of_the_stem_without_audio(tmp_path):
    (recording,) = read_recordings([write_files(tmp_path, {"a_ref.txt": "one"})], label_suffix="_ref.txt")
    assert recording.audio_path.stem == "a"


def test_label_suffix_without_a_match_is_rejected(tmp_path):
    with pytest.raises(UserError, match=r"no file name ends with \.nrom\.txt.*a\.txt"):
        read_directory(tmp_path, {"a.wav": b"", "a.txt": "one"}, label_suffix=".nrom.txt")


def test_label_suffix_does_not_exclude_manifests(tmp_path):
    result = read_directory(tmp_path, {"metadata.csv": "id,text\na,one"} | AUDIO_FILES, label_suffix=".norm.txt")
    assert list_texts(result) == ["one"]


@pytest.mark.parametrize(
    "files",
    [
        {"all.csv": "path,text\nmia/a.wav,one\nb.wav,two"},
        {"mia/a.txt": "one", "wen/b.txt": "two"},
        {"mia/all.jsonl": format_jsonl({"id": "a", "text": "one"}, {"id": "b", "text": "two"})},
    ],
)
def test_audio_root_resolves_the_audio_of_labels(files, tmp_path):
    audio_root = write_files(tmp_path / "audio_root", {"mia/a.wav": b"", "wen/a.wav": b"", "wen/b.wav": b""})
    result = read_directory(tmp_path / "labels", files, audio_root=audio_root)
    assert list_paths_with_texts(result, audio_root) == [("mia/a.wav", "one"), ("wen/b.wav", "two")]


def test_audio_root_rejects_an_ambiguous_stem(tmp_path):
    audio_root = write_files(tmp_path / "audio_root", {"mia/a.wav": b"", "wen/a.wav": b""})
    assert "the audio is ambiguous" in str(
        *read_directory(tmp_path / "x", {"a.txt": "one"}, audio_root=audio_root).issues
    )


def test_audio_root_must_exist(tmp_path):
    with pytest.raises(UserError, match=r"missing: no such directory\. Set `audio_root`"):
        find_splits(tmp_path, audio_root=tmp_path / "missing")


@pytest.mark.parametrize("name", ["b.txt", "b.lab", "b.TextGrid", "b.srt"])
def test_label_without_audio_is_reported(name, tmp_path):
    files = {"a.wav": b"", "a.txt": "one", name: "two", "b.xyz": b"", "README.txt": "about"}
    (issue,) = read_directory(tmp_path, files).issues
    assert f"{name}: has no audio file with the same stem (b.xyz has no known audio extension)" in str(issue)


def test_readme_is_not_a_transcript_in_a_directory_without_audio(tmp_path):
    assert list_texts(read_directory(tmp_path, {"README.txt": "about", "a.txt": "one"})) == ["one"]


def test_read_recordings_logs_a_label_without_audio(tmp_path, caplog):
    read_recordings([write_files(tmp_path, {"a.wav": b"", "a.txt": "one", "b.txt": "two"})])
    assert "b.txt: has no audio file with the same stem" in caplog.text


def test_table_that_overlaps_other_labels_is_reported(tmp_path):
    files = {"clean.jsonl": format_jsonl({"id": "a", "text": "one"}), "raw.csv": "id,text\na,one\nb,two"}
    assert "raw.csv: is skipped" in str(read_directory(tmp_path, files | AUDIO_FILES).issues[0])


def test_directory_without_labels_is_rejected_with_a_file_summary(tmp_path):
    with pytest.raises(
        UserError, match=r"contains no labels\. It contains 1 \.docx \(a\.docx\); 1 \.txt \(a_text\.txt\); 1 \.wav"
    ):
        read_directory(tmp_path, {"a.wav": b"", "a.docx": b"", "a_text.txt": "one"})

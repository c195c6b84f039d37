"""Discovery of the files and the predefined splits of a corpus."""

import pytest

from asr_ft import UserError
from asr_ft.data.readers import find_splits, read_recordings
from tests.support.audio import generate_sine, write_labeled_audio
from tests.support.label_files import list_texts, read_directory, write_files


@pytest.mark.parametrize(
    "files",
    [
        {"train.jsonl": '{"id": "a", "text": "t"}', "test.jsonl": '{"id": "b", "text": "h"}'},
        {"train.tsv": "path\tsentence\na\tt", "dev.tsv": "path\tsentence\nb\th", "validated.tsv": "path\tsentence\n"},
        {"metadata.csv": "file_name,text\ntrain/a.wav,t\ntest/b.wav,h", "train/a.wav": None, "test/b.wav": None},
        {"metadata.csv": "file_name,text\ndata/training/a.wav,t\ndata/test/b.wav,h"},
        {"all.csv": "file_name,text,Split\na.wav,t,train\nb.wav,h,dev"},
        {"data/train/wav.scp": "a a", "data/train/text": "a t", "data/test/wav.scp": "b b", "data/test/text": "b h"},
        {"Train/a.wav": None, "Train/a.txt": "t", "Val/b.wav": None, "Val/b.txt": "h", "test/c.json": "never read"},
    ],
)
def test_find_splits_preserves_predefined_splits(files, tmp_path):
    splits = find_splits(write_files(tmp_path, files))
    assert list_texts(splits.load_train_split()) == ["t"]
    assert list_texts(splits.load_eval_split()) == ["h"]


def test_find_splits_reports_a_directory_outside_all_splits(tmp_path):
    result = read_directory(tmp_path, {"train/a.txt": "t", "extra/b.txt": "x"})
    assert "extra: is not in any split of the corpus" in str(*result.issues)


def test_find_splits_reports_an_unreadable_row_with_the_held_out_split(tmp_path):
    write_files(tmp_path, {"metadata.csv": "id,text,split\na,t,train\nb,h,test\nc"})
    with pytest.raises(UserError, match="line 4: no transcript"):
        read_recordings([tmp_path])


def test_find_splits_ignores_a_recording_named_train(tmp_path):
    for name in ("train", "test", "bus"):
        write_labeled_audio(tmp_path, name, generate_sine(1), text=name)
    assert list_texts(find_splits(tmp_path).load_train_split()) == ["bus", "test", "train"]


def test_find_splits_follows_a_symlink_cycle_once(tmp_path):
    write_labeled_audio(tmp_path / "inner", "a", generate_sine(1), text="x")
    (tmp_path / "inner/up").symlink_to(tmp_path)
    assert [recording.audio_path for recording in read_recordings([tmp_path])] == [tmp_path / "inner/a.wav"]

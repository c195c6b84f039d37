"""Time columns and optional fields of a label."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asr_ft import UserError
from asr_ft.data.readers import find_splits
from tests.support.label_files import read_file


def get_time_range(recording):
    return recording.offset_s, round(recording.offset_s + recording.duration_s, 6)


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("Start (s);End (s)", "1.5;4"),
        ("startTime;endTime", "1,5;4"),
        ("Begin Time - hh:mm:ss.ms;End Time - hh:mm:ss.ms", "00:00:01.500;00:00:04.000"),
        ("start_ms;end_ms", "1,500;4000"),
        ("Start [sec];Duration (ms)", "1.5;2500"),
        ("start;stop", "1.5 s;4000 ms"),
        ("onset;offset", "1.5;4"),
        ("开始时间（秒）;结束时间（秒）", "1.5;4"),
        ("start;end;start_sample", "1.5;4;24000"),
    ],
)
def test_table_reads_time_columns(header, cells, tmp_path):
    assert get_time_range(read_file(tmp_path, "a.csv", f"path;text;{header}\na.wav;x;{cells}")) == (1.5, 4)


@pytest.mark.parametrize("start", ["1,203.5", "1.203,5", "1\xa0203,5"])
def test_table_reads_unambiguous_thousands_separators(start, tmp_path):
    assert read_file(tmp_path, "a.csv", f"path;text;start\na.wav;x;{start}").offset_s == 1203.5


@given(st.integers(0, 10**7), st.integers(1, 10**5))
def test_millisecond_columns_equal_second_columns(tmp_path_factory, start_ms, duration_ms):
    end_ms = start_ms + duration_ms
    recording = read_file(tmp_path_factory.mktemp("ms"), "a.csv", f"id,text,start_ms,end_ms\na,x,{start_ms},{end_ms}")
    assert get_time_range(recording) == (start_ms / 1000, end_ms / 1000)


@pytest.mark.parametrize(
    "row",
    [
        {"audio": {"path": "a.wav", "start_time": 1.5, "end_time": 4}},
        {"audio": {"path": "a.wav", "offset": 1.5}, "duration": 2.5},
        {"audio": "a.wav", "timestamps": {"start_ms": 1500, "end_ms": 4000}},
    ],
)
def test_jsonl_reads_nested_times(row, tmp_path):
    assert get_time_range(read_file(tmp_path, "a.jsonl", json.dumps(row | {"text": "x"}))) == (1.5, 4)


@pytest.mark.parametrize(
    "times",
    [
        {"start_frame": 10, "end_frame": 90},
        {"from": "0:01", "to": "0:04"},
        {"timestamp": [1.5, 4]},
        {"Time": "0:01 - 0:04"},
        {"start": 1.5, "end_sample": 64000},
        {"offsets": {"from": 1500, "to": 4000}},
    ],
)
def test_unknown_time_column_is_rejected(times, tmp_path):
    with pytest.raises(UserError, match="looks like a time, but its column is not recognized"):
        read_file(tmp_path, "a.jsonl", json.dumps({"audio": "a.wav", "text": "x"} | times))


def test_columns_that_are_not_positions_are_ignored(tmp_path):
    row = {
        "start_date": "2024-05-01",
        "timestamp": 1714521600,
        "time": 3.2,
        "to": "fr",
        "duration_ms": 900,
        "segment": 4,
    }
    assert read_file(tmp_path, "a.jsonl", json.dumps({"audio": "a.wav", "text": "x"} | row)).offset_s is None


def test_embedded_audio_ignores_the_times_of_its_source_recording(tmp_path):
    row = {"audio": {"bytes": b"RIFF", "path": "a.wav"}, "text": "x", "start_ms": 900, "end_frame": 70}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    (recording,) = find_splits(tmp_path / "a.parquet", cache_dir=str(tmp_path)).load_train_split().recordings
    assert recording.offset_s is None


def test_fleurs_row_uses_raw_transcription(tmp_path):
    row = {"path": "a.wav", "transcription": "hello mia", "raw_transcription": "Hello, Mia."}
    assert read_file(tmp_path, "a.jsonl", json.dumps(row)).text == "Hello, Mia."


@pytest.mark.parametrize(("key", "expected"), [("asr_language", "yue"), ("language", None)])
def test_only_asr_language_sets_the_language(key, expected, tmp_path):
    assert read_file(tmp_path, "a.csv", f"path,text,{key}\na.wav,x,yue").language == expected


def test_transcript_json_preserves_its_quality_flags(tmp_path):
    assert read_file(tmp_path, "a.json", '{"segments": [], "flaws": ["truncated"]}').flaws == ("truncated",)

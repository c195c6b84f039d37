"""CSV, TSV, JSON and JSONL manifests."""

import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asr_ft import Recording, Segment
from asr_ft.data.audio_metadata import resolve_durations
from asr_ft.data.readers import read_recordings
from asr_ft.data.writers import format_json
from tests.support.audio import generate_sine, write_labeled_audio
from tests.support.label_files import read_directory, read_file, write_files

TABLE_ROWS = [
    ["a.wav", "今天天气很好，我们去公园。"],
    ["b.wav", "NA"],
    ["sub\\c.wav", "007"],
    ["d.wav", 'one, "two";\nthree'],
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "gbk", "utf-16"])
@pytest.mark.parametrize("delimiter", [",", ";"])
def test_table_reads_spreadsheet_exports(encoding, delimiter, tmp_path):
    with (tmp_path / "metadata.csv").open("w", encoding=encoding, newline="") as stream:
        csv.writer(stream, delimiter=delimiter).writerows(
            [["Calls"], ["File_Name", "Transcription"], *TABLE_ROWS, ["", ""]]
        )
    recordings = read_recordings([tmp_path])
    assert [recording.text for recording in recordings] == [text for _, text in TABLE_ROWS]
    assert recordings[2].audio_path == tmp_path / "sub/c.wav"


def test_table_reads_a_cell_over_the_default_csv_limit(tmp_path):
    text = "a" * 200_000
    assert read_file(tmp_path, "a.csv", f"path,text\na.wav,{text}\n").text == text


@pytest.mark.parametrize("content", ["path,text\na.wav,one\n", "name,age\n"], ids=["valid", "invalid"])
def test_table_restores_the_default_csv_limit(content, tmp_path):
    read_directory(tmp_path, {"a.csv": content})
    assert csv.field_size_limit() == 128 * 1024


UNICODE_TEXTS = st.lists(
    st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\xa0"), min_size=1)
    .map(str.strip)
    .filter(bool),
    min_size=1,
)


@given(UNICODE_TEXTS)
def test_jsonl_preserves_any_text(tmp_path_factory, texts):
    directory = tmp_path_factory.mktemp("labels")
    lines = [json.dumps({"audio": "a.wav", "text": text}, ensure_ascii=False) for text in texts]
    (directory / "a.jsonl").write_text("\n".join(lines), encoding="utf-8")
    assert [recording.text for recording in read_recordings([directory])] == texts


@given(UNICODE_TEXTS)
def test_transcript_json_round_trips_any_text(tmp_path_factory, texts):
    directory = tmp_path_factory.mktemp("labels")
    segments = tuple(Segment(text, index, index + 0.5, index % 2) for index, text in enumerate(texts))
    transcript = Recording(directory / "a.wav", segments, ("Quillon",), duration_s=99)
    recording = read_file(directory, "b.json", format_json([transcript]))
    assert recording == Recording(transcript.audio_path, segments, ("Quillon",))


def test_table_row_selects_a_time_range_of_its_audio(tmp_path):
    write_labeled_audio(tmp_path, "a", generate_sine(5), text="x")
    (tmp_path / "rows.csv").write_text("audio,start,end,text\na.wav,1,3.5,one\na.wav,4,,two\na.wav,,,all\n")
    recordings = resolve_durations(read_recordings([tmp_path / "rows.csv"]))
    assert [(recording.offset_s, recording.known_duration_s) for recording in recordings] == [
        (1, 2.5),
        (4, 1),
        (None, 5),
    ]


def test_table_parses_a_list_literal_in_a_big5_cell(tmp_path):
    table = "path,text,hotwords\na.wav,今天天氣很好，我們去公園散步。,\"['公園', 'Tea Brew']\"\n"
    (recording,) = read_recordings([write_files(tmp_path, {"a.csv": table.encode("big5")})])
    assert recording.text == "今天天氣很好，我們去公園散步。"
    assert recording.context == ("公園", "Tea Brew")

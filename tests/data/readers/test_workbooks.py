"""Excel workbooks as label files."""

import datetime

import pytest
import xlsxwriter

from asr_ft import UserError
from asr_ft.data.readers import find_splits, read_recordings
from tests.support.label_files import list_texts, read_directory, read_file, write_files


def write_workbook(path, sheets):
    with xlsxwriter.Workbook(path, {"default_date_format": "mm:ss.0"}) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for row_index, row in enumerate(rows):
                sheet.write_row(row_index, 1, row)
    return path


def test_workbook_equals_its_csv_export(tmp_path):
    rows = [["Calls"], [], ["File Name", "Start", "End", "Speaker", "Text"], ["a.wav", 0.5, 2, 1, "好的"], []]
    rows.append(["b.wav", datetime.time(0, 1, 1, 500_000), 70, 2, 42])
    write_files(tmp_path, {"a.csv": "path,start,end,speaker,text\na.wav,0.5,2,1,好的\nb.wav,61.5,70,2,42"})
    workbook_path = write_workbook(tmp_path / "a.xlsx", {"Sheet1": rows})
    assert read_recordings([workbook_path]) == read_recordings([tmp_path / "a.csv"])


def test_workbook_applies_a_merged_cell_to_its_rows(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_column(0, 1, ["text", "one", "two"])
        sheet.write(0, 0, "path")
        sheet.merge_range(1, 0, 2, 0, "a.wav")
    assert [recording.audio_path.name for recording in read_recordings([tmp_path])] == ["a.wav", "a.wav"]


def test_workbook_sheet_names_are_splits(tmp_path):
    write_workbook(
        tmp_path / "a.xlsx", {"Train": [["id", "text"], ["a", "one"]], "Test": [["id", "text"], ["b", "two"]]}
    )
    splits = find_splits(tmp_path)
    assert list_texts(splits.load_train_split()) == ["one"]
    assert list_texts(splits.load_eval_split()) == ["two"]


def test_workbook_rejects_text_that_became_a_date(tmp_path):
    write_workbook(tmp_path / "a.xlsx", {"Sheet1": [["id", "text"], ["a", datetime.date(2024, 1, 2)]]})
    with pytest.raises(UserError, match=r"line 2: text .* is a date"):
        read_recordings([tmp_path])


def test_corrupt_workbook_is_rejected(tmp_path):
    with pytest.raises(UserError, match="not a readable workbook"):
        read_file(tmp_path, "a.xlsx", "path,text")


def test_workbook_adds_to_other_labels(tmp_path):
    write_workbook(tmp_path / "more.xlsx", {"Sheet1": [["id", "text"], ["b", "two"]]})
    result = read_directory(tmp_path, {"a.wav": None, "a.json": '{"text": "one"}', "b.wav": None})
    assert list_texts(result) == ["one", "two"]
    assert result.issues == []


def test_workbook_that_duplicates_a_csv_is_skipped(tmp_path):
    write_workbook(tmp_path / "labels.xlsx", {"Sheet1": [["id", "text"], ["a", "one"]]})
    result = read_directory(tmp_path, {"a.wav": None, "labels.csv": "id,text\na,one"})
    assert list_texts(result) == ["one"]
    assert result.issues == []

"""Encoding detection and size limits of label files."""

import gzip
from unittest.mock import Mock

import chardet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asr_ft import UserError
from asr_ft.data.readers import read_recordings
from asr_ft.data.readers.text_io import MAX_DOCUMENT_BYTES, MAX_FILE_BYTES, read_text
from tests.support.label_files import list_texts, read_directory, read_file, write_files

SENTENCES = {
    "cp1251": "Завтра утром мы отправим новый клапан на склад.",
    "koi8-r": "Завтра утром мы отправим новый клапан на склад.",
    "cp949": "내일 아침에 새 밸브를 창고로 보내겠습니다.",
    "shift_jis": "明日の朝、新しいバルブを倉庫に送ります。",
    "euc-jp": "明日の朝、新しいバルブを倉庫に送ります。",
    "big5": "我們明天早上把新的閥門送到倉庫。",
    "gbk": "我们明天早上把新的阀门送到仓库。",
    "cp1250": "Zítra ráno pošleme nový ventil do skladu, protože už tam čeká řidič.",
    "cp1252": "Nous enverrons la vanne à l’entrepôt dès demain.",
    "cp1253": "Αύριο το πρωί θα στείλουμε τη νέα βαλβίδα στην αποθήκη.",
    "cp1256": "سنرسل الصمام الجديد إلى المستودع صباح الغد",
}


@pytest.mark.parametrize("encoding", SENTENCES)
def test_subtitles_decode_legacy_encoding(encoding, tmp_path):
    content = f"1\n00:00:00,000 --> 00:00:04,000\n{SENTENCES[encoding]}\n".encode(encoding)
    assert read_file(tmp_path, "a.srt", content).text == SENTENCES[encoding]


@given(st.text(st.characters(categories=["L", "Zs"]), min_size=1, max_size=5))
def test_read_text_accepts_short_utf8(tmp_path_factory, text):
    assert read_text(write_files(tmp_path_factory.mktemp("text"), {"a.txt": text}) / "a.txt") == text


@pytest.mark.parametrize("encoding", ["cp1251", "cp949", "gbk", "cp1252"])
@pytest.mark.parametrize(("utf8_count", "legacy_count"), [(30, 1), (1, 30)])
def test_table_with_mixed_encodings_is_rejected(encoding, utf8_count, legacy_count, tmp_path):
    row = f"a.wav,{SENTENCES[encoding]}\n"
    content = b"path,text\n" + row.encode() * utf8_count + row.encode(encoding) * legacy_count
    with pytest.raises(UserError, match=f"mixes encodings: line 2 has UTF-8 text, and line {utf8_count + 2} has"):
        read_file(tmp_path, "a.csv", content)


def test_table_with_a_line_that_is_utf8_by_chance_is_accepted(tmp_path):
    content = f"path,text\na.wav,{SENTENCES['gbk']}\nb.wav,谢谢\n".encode("gbk")
    assert list_texts(read_directory(tmp_path, {"a.csv": content})) == [SENTENCES["gbk"], "谢谢"]


def test_short_legacy_file_is_rejected(tmp_path):
    with pytest.raises(UserError, match="too little non-ASCII text to determine its encoding"):
        read_file(tmp_path, "a.txt", "謝謝".encode("big5"))


def test_short_legacy_file_is_confirmed_by_other_files(tmp_path):
    result = read_directory(tmp_path, {"a.txt": "안녕".encode("cp949"), "b.txt": SENTENCES["cp949"].encode("cp949")})
    assert list_texts(result) == ["안녕", SENTENCES["cp949"]]
    assert result.issues == []


def test_short_valid_utf8_alone_gets_a_warning(tmp_path):
    (issue,) = read_directory(tmp_path, {"a.txt": "谢谢".encode("gbk")}).issues
    assert issue.severity == "warning"
    assert issue.kind == "encoding"


def test_short_valid_utf8_among_gbk_files_is_skipped(tmp_path):
    result = read_directory(tmp_path, {"a.txt": "谢谢".encode("gbk"), "b.txt": SENTENCES["gbk"].encode("gbk")})
    assert list_texts(result) == [SENTENCES["gbk"]]
    assert "other label files are in gb18030" in str(*result.issues)


def test_short_file_that_longer_files_contradict_is_skipped(tmp_path):
    result = read_directory(tmp_path, {"a.txt": "おはよ".encode("cp932"), "b.txt": SENTENCES["gbk"].encode("gbk")})
    assert list_texts(result) == [SENTENCES["gbk"]]


def test_utf8_line_with_an_invalid_byte_is_rejected(tmp_path):
    with pytest.raises(UserError, match="mixes encodings: line 1"):
        read_file(tmp_path, "a.txt", SENTENCES["cp1252"].encode() + b" it\x92s")


def test_short_utf8_among_utf8_files_has_no_issues(tmp_path):
    assert read_directory(tmp_path, {"a.txt": "да", "b.txt": SENTENCES["cp1251"]}).issues == []


@pytest.mark.parametrize(
    "files", [{"a.tsv": "path\ttext\na.wav\tx\n"}, {"a.json": '{"id": "a", "text": "x"}\n{"id": "b", "text": "y"}\n'}]
)
def test_directory_detects_each_encoding_once(files, tmp_path, monkeypatch):
    detect_spy = Mock(wraps=chardet.detect)
    monkeypatch.setattr(chardet, "detect", detect_spy)
    read_directory(tmp_path, files)
    assert detect_spy.call_count == 1


@pytest.mark.parametrize(("name", "max_bytes"), [("a.json", MAX_DOCUMENT_BYTES), ("a.jsonl", MAX_FILE_BYTES)])
def test_file_over_the_size_limit_is_rejected(name, max_bytes, tmp_path):
    with (tmp_path / name).open("wb") as stream:
        stream.truncate(max_bytes + 1_000_000)
    with pytest.raises(UserError, match=f"the limit is {max_bytes // 1_000_000:,}"):
        read_recordings([tmp_path / name])


def test_truncated_gzip_is_rejected(tmp_path):
    with pytest.raises(UserError, match="not a complete gzip file"):
        read_file(tmp_path, "a.jsonl.gz", gzip.compress(b'{"id": "a", "text": "x"}')[:-9])

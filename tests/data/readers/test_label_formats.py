"""Equivalent labels yield the same recordings in every format, and invalid labels are rejected with their cause."""

import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asr_ft import Recording, Segment, UserError
from asr_ft.data.readers import read_recordings
from asr_ft.data.writers import FORMATS
from tests.support.audio import generate_sine, write_labeled_audio
from tests.support.label_files import read_file, write_files


def test_read_recordings_reports_all_label_errors_at_once(tmp_path):
    (tmp_path / "a.json").write_text('{"segments": [')
    write_labeled_audio(tmp_path, "b", generate_sine(1), segments=[{"start": 2, "end": 1, "text": "x"}])
    write_labeled_audio(tmp_path, "c", generate_sine(1), segments=[{"start": "soon", "end": 1, "text": "x"}])
    (tmp_path / "d.jsonl").write_text('{"audio": "b.wav", "text": "x"}\n{"audio": "b.wav"}')
    (tmp_path / "e.csv").write_text('path,text\nb.wav,one, two\nb.wav,"open\nc.wav,lost\n')
    with pytest.raises(UserError) as error_info:
        read_recordings([tmp_path, tmp_path / "e.csv"])
    expected_fragments = [
        "6 errors",
        "a.json: not valid JSON",
        "b.json: segments[0]: ends at 1 s",
        "segments[0]: start 'soon'",
        "d.jsonl, line 2: no transcript",
        "e.csv, line 2: 3 cells for 2 columns",
        "quotes",
    ]
    for line, expected_fragment in zip(str(error_info.value).splitlines(), expected_fragments, strict=True):
        assert expected_fragment in line


MEETING_SEGMENTS = (Segment("the valve ships", 0.5, 2, "Mia"), Segment("好的，007", 61.25, 3723.5, "Wen"))
MEETING_FILES = {
    "json": {
        "a.json": """{"Segments": [{"Speaker": "Mia", "start": "0,5", "end": "００：０２",
        "text": "the\xa0valve ships"},
        {"speaker": "Wen", "start": "1:01.25", "end": "01:02:03,500", "text": "好的，007"}]}"""
    },
    "stm": {
        "all.stm": ";; comment\na 1 Mia 0.5 2 <o,f0,female> the valve ships\n"
        "a 1 inter_segment_gap 2 61 <o,,unknown>\na\t1\tWen\t61.25\t3723.5\t好的，007\n"
    },
    "seglst": {
        "all.json": json.dumps(
            [
                {
                    "session_id": "a",
                    "speaker": segment.speaker,
                    "start_time": str(segment.start_s),
                    "end_time": segment.end_s,
                    "words": segment.text,
                }
                for segment in MEETING_SEGMENTS
            ]
        )
    },
    "vtt": {
        "a.zh-CN.vtt": "WEBVTT\n\nNOTE a note\n\nfirst\n00:00.500 --> 00:02.000 align:start\n<v Mia>the <i>valve</i>\n"
        "ships\n\nNOTE\nanother\n\nsecond\n00:01:01.250 --> 01:02:03.500\n<v.loud Wen>好的，&#48;07</v>\n",
        "a.txt": "a label with lower precedence",
    },
    "srt and rttm": {
        "a.SRT": "\ufeff1\r\n00:00:00,500 --> 00:00:02,000\r\n{\\an8}the valve ships\r\n\r\n"
        "2\r\n00:01:01,250 --> 01:02:03,500\r\n好的，007\r\n",
        "a.rttm": "SPEAKER a 1 0 1.9 <NA> <NA> Mia <NA> <NA>\nSPEAKER a 1 1.8 90 <NA> <NA> Wen <NA> <NA>\n",
    },
}


@pytest.mark.parametrize("files", MEETING_FILES.values(), ids=MEETING_FILES)
def test_meeting_is_equal_in_every_format(files, tmp_path):
    write_files(tmp_path / "nested/directory", files | {"a.WAV": None, "README.txt": "about", "._a.json": b"\0\5"})
    (recording,) = read_recordings([tmp_path])
    assert recording.audio_path == tmp_path / "nested/directory/a.WAV"
    assert recording.segments == MEETING_SEGMENTS


CLIP_FILES = {
    "text files": {"audio/a.txt": "007\n", "audio/b.wav.txt": '"NA"\nhe said'},
    "common voice": {
        "validated.tsv": 'client_id\tpath\tsentence\nx\ta.wav\t007\nx\tb.wav\t"NA" he said\n',
        "other.tsv": "",
    },
    "excel's tsv": {
        "list.tsv": 'File\tText\r\naudio\\A.WAV\t007\r\nAudio\\b.wav\t"""NA"" he said"\r\n'.encode("utf-16")
    },
    "nemo's json": {"all.json": '{"audio": "a", "text": "007"}\n{"audio": "b", "text": "\\"NA\\" he said"}\n'},
    "quoted header": {"a.csv": '"Length, s",path,text\n1,a,007\n1,b,"""NA"" he said"\n'},
    "another machine": {"metadata.csv": 'path,text\nC:\\data\\audio\\a.wav,007\n/gone/audio/b.wav,"""NA"" he said"\n'},
    "nemo": {
        "lists/all.jsonl": '{"audio_filepath": "audio/a.wav", "duration": 1000, "text": "007"}\n\n'
        '{"audio": {"path": "audio/b.wav"}, "Sentence": "\\"NA\\" he said", "speaker": NaN}'
    },
    "ids": {"labels.csv": '标题\nid;文本\na;007\nb;"""NA"" he said"\n'.encode("gbk"), "speakers.csv": "name,age\n"},
    "kaldi": {"data/all/wav.scp": "u audio/a.wav\nv\taudio/b.wav\n", "data/all/text": 'u 007\nv  "NA" he said\n'},
}


@pytest.mark.parametrize("files", CLIP_FILES.values(), ids=CLIP_FILES)
def test_clips_are_equal_in_every_format(files, tmp_path):
    recordings = read_recordings([write_files(tmp_path, files | {"audio/a.wav": None, "audio/b.wav": None})])
    expected = [(tmp_path / "audio/a.wav", "007"), (tmp_path / "audio/b.wav", '"NA" he said')]
    assert [(recording.audio_path, recording.text) for recording in recordings] == expected


@pytest.mark.slow
@given(st.lists(st.text("ab 7好，<&", min_size=1).map(str.strip).filter(bool), min_size=1, max_size=4))
def test_every_output_format_round_trips(tmp_path_factory, texts):
    directory = write_files(tmp_path_factory.mktemp("outputs"), {"a.wav": None})
    segments = tuple(Segment(text, 61 * index, 61 * index + 0.25, "0") for index, text in enumerate(texts))
    segments_without_text = tuple(replace(segment, text="") for segment in segments)
    for output_format in FORMATS.values():
        content = output_format.serialize([Recording(directory / "a.wav", segments, duration_s=999)])
        expected = segments_without_text if output_format.suffix == ".rttm" else segments
        assert read_file(directory, f"a{output_format.suffix}", content).segments == expected


def test_rttm_labels_only_the_audio_in_its_directory_if_stems_collide(tmp_path):
    for name in ("Mia", "Wen"):
        files = {"a.wav": None, "a.srt": "00:00,0 --> 00:01,0\nx", "a.rttm": f"SPEAKER a 1 0 1 <NA> <NA> {name}"}
        write_files(tmp_path / name, files)
    assert [recording.get_global_speaker_ids() for recording in read_recordings([tmp_path])] == [{"Mia"}, {"Wen"}]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.srt": "1\n00:00:01,000 -> 00:00:02,000\nlost\n"}, "line 2: a cue's times need `-->`"),
        ({"a.en.srt": "", "a.zh.srt": ""}, "a.en.srt also labels a.wav"),
        ({"b.vtt": "WEBVTT"}, "has no audio file with the same stem"),
        ({"a.txt": "x", "a.mp3": b""}, "ambiguous: a.mp3 or a.wav"),
        ({"a.stm": "a 1 Mia 0 1 valid\na 1 Mia one 2 x"}, "line 2: start 'one'"),
        ({"a.csv": "path;start;text\na.wav;1,234;x"}, "could be a thousands or a decimal separator"),
        ({"a.csv": "path,text,Text\na.wav,x,y"}, "2 columns named text"),
        ({"a.csv": "path,end,text\na.wav,2,x"}, "an end but no start"),
        ({"a.csv": 'path|text\na.wav|"Hello\nb.wav|there"'}, "an unclosed quote extends into the next row"),
        ({"a.csv": "a.wav,hello"}, "no header row"),
        ({"a.jsonl": '{"audio": "a.wav", "text": NaN}'}, "no transcript"),
        ({"a.json": "[" * 100_000}, "nested deeper than the limit"),
        ({"a.json": bytes(range(32)) * 9}, "not a text file"),
        ({"a.parquet": "PAR1"}, "cannot be read"),
        ({"x/" * 40 + "a.txt": ""}, "maximum depth of 32 directories"),
        ({}, "contains no labels"),
    ],
)
def test_invalid_label_is_rejected_with_its_cause(files, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        read_recordings([write_files(tmp_path, files | {"a.wav": None})])

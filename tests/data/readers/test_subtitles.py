"""Subtitles and plain text: times, speaker names and repeated captions are not transcript text."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asr_ft import Segment, UserError
from tests.support.label_files import AUDIO_DURATION_S, read_file, write_files

LINES = st.lists(st.sampled_from(["yes", "no", "the valve ships", "on friday", "42"]), min_size=1, max_size=8)


def format_srt(cues):
    """Format consecutive `cues`, each a duration in milliseconds and a text, as SRT."""
    blocks = []
    start_ms = 0
    for cue_number, (duration_ms, text) in enumerate(cues, 1):
        times = (f"00:00:{time_ms // 1000:02},{time_ms % 1000:03}" for time_ms in (start_ms, start_ms + duration_ms))
        blocks.append(f"{cue_number}\n{' --> '.join(times)}\n{text}\n")
        start_ms += duration_ms
    return "\n".join(blocks)


def read_cues(directory, texts):
    return read_file(directory, "a.srt", format_srt((2000, text) for text in texts))


@given(LINES, st.sampled_from(["a.srt", "a.vtt", "a.txt"]))
def test_rolling_captions_keep_each_spoken_line(tmp_path_factory, lines, name):
    cues = []
    for previous_line, line in zip([" ", *lines], lines, strict=False):
        cues += [(1990, f"{previous_line}\n{line}"), (10, f"{line}\n ")]
    recording = read_file(tmp_path_factory.mktemp("rolling"), name, format_srt(cues))
    assert [segment.text for segment in recording.segments] == lines


@given(LINES)
def test_ordinary_subtitles_keep_repeated_lines(tmp_path_factory, lines):
    assert [segment.text for segment in read_cues(tmp_path_factory.mktemp("cues"), lines).segments] == lines


@pytest.mark.parametrize(
    "texts",
    [
        ["one", "one\ntwo", "one\ntwo\nthree", "two\nthree\nfour"],
        ["one", "one two", "one two three", "one two three four"],
        ["<u>one</u> two three", "one <u>two</u> three", "one two three", "one two <u>three</u>", "<u>four</u>"],
    ],
    ids=["roll-up", "paint-on", "karaoke"],
)
def test_subtitles_drop_redisplayed_text(texts, tmp_path):
    assert read_cues(tmp_path, texts).text == "one two three four"


def test_rolling_captions_with_joined_lines_keep_each_line_once(tmp_path):
    cues = [(1990, "one"), (10, "one"), (1990, "one two"), (10, "two"), (1990, "two three")]
    assert read_file(tmp_path, "a.srt", format_srt(cues)).text == "one two three"


def test_vtt_line_may_start_with_a_word_time(tmp_path):
    content = "WEBVTT\n\n00:01.000 --> 00:03.000\n<00:00:01.000>one <00:00:02.000>two\n"
    assert read_file(tmp_path, "a.vtt", content).text == "one two"


def test_single_line_clip_keeps_a_title(tmp_path):
    assert read_file(tmp_path, "a.txt", "Star Wars: A New Hope").text == "Star Wars: A New Hope"


def test_subtitles_keep_a_line_that_is_repeated_once(tmp_path):
    assert read_cues(tmp_path, ["ready\nno", "no\nnot yet", "fine"]).text == "ready no no not yet fine"


FIRST_CUE = "1\n00:00:00,000 --> 00:00:02,000\none\n\n"
THIRD_CUE = "3\n00:00:04,000 --> 00:00:05,000\nthree\n"


@pytest.mark.parametrize("name", ["a.srt", "a.vtt"])
@pytest.mark.parametrize(
    ("content", "line_number"),
    [
        (f"{FIRST_CUE}2\ntwo\n\n{THIRD_CUE}", 5),
        (f"{FIRST_CUE}two\n\n{THIRD_CUE}", 5),
        (f"{FIRST_CUE}2\ntwo\n", 5),
        (f"2\ntwo\n\n{THIRD_CUE}", 1),
        (f"{FIRST_CUE}2\n00:00:02,000\ntwo\n\n{THIRD_CUE}", 6),
    ],
)
def test_cue_without_times_is_rejected_with_its_line(name, content, line_number, tmp_path):
    with pytest.raises(UserError, match=f"line {line_number}: a cue"):
        read_file(tmp_path, name, content)


def test_srt_cue_may_contain_a_blank_line(tmp_path):
    assert read_cues(tmp_path, ["one\n\ntwo", "three"]).text == "one two three"


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["Mia Chen: one", "Wen Li: two"], [("Mia Chen", "one"), ("Wen Li", "two")]),
        (["- MIA: one\n- WEN: two", "three"], [("MIA", "one"), ("WEN", "two"), (None, "three")]),
        (["[SPEAKER_00]: one"], [("SPEAKER_00", "one")]),
        (["张伟：好的", "李娜：谢谢"], [("张伟", "好的"), ("李娜", "谢谢")]),
        (["iPhone: one", "mia c: two", "iPhone: three"], [("iPhone", "one"), ("mia c", "two"), ("iPhone", "three")]),
        (["Mia: Note: one", "Wen: at 10:30"], [("Mia", "Note: one"), ("Wen", "at 10:30")]),
    ],
)
def test_name_prefix_becomes_the_speaker(texts, expected, tmp_path):
    assert [(segment.speaker, segment.text) for segment in read_cues(tmp_path, texts).segments] == expected


SPEECH_WITH_COLONS_OR_NUMBERS = [
    ["Note: the valve ships"],
    ["Note: one", "Warning: two", "Note: three"],
    ["Step 1: open it", "Step 2: close it"],
    ["we saw one film", "Star Wars: A New Hope"],
    ["He said: go", "She said: stay", "He said: go"],
    ["他说：好的", "注意：阀门"],
    ["at 10:30 we met"],
    ["We met at 10:30", "and left at 11:15"],
    ["10:30 works for me", "11:00 does not"],
    ["John 3:16", "is the verse"],
    ["he ran 3:59.4 and won 2:1"],
    ["1 2 3 go", "4 5 6 stop"],
    ["1.5 2.5 are the sizes"],
]


@pytest.mark.parametrize("lines", SPEECH_WITH_COLONS_OR_NUMBERS, ids=" / ".join)
def test_subtitles_keep_speech_that_resembles_markup(lines, tmp_path):
    assert [segment.text for segment in read_cues(tmp_path, lines).segments] == lines


@pytest.mark.parametrize("lines", SPEECH_WITH_COLONS_OR_NUMBERS, ids=" / ".join)
def test_plain_text_keeps_speech_that_resembles_markup(lines, tmp_path):
    (segment,) = read_file(tmp_path, "a.txt", "\n".join(lines)).segments
    assert segment.text.replace(" ", "") == "".join(lines).replace(" ", "")


@pytest.mark.parametrize(
    "content",
    [
        "0.400000\t2.600000\tthe valve ships\n\\\t100.0\t800.0\n3\t5\ton friday\n",
        "0,400000\t2,600000\tthe valve ships\n3,000000\t5,000000\ton friday\n",
        "[00:00:00.400 --> 00:00:02.600]  the valve ships\n[00:00:03.000 --> 00:00:05.000]  on friday\n",
        "[00:00.400 --> 00:02.600]  \x1b[38;5;71mthe\xa0valve\x1b[0m ships\n[00:03.000 --> 00:05.000]  on friday\n",
        "[0.40s -> 2.60s] the valve ships\n[3.00s -> 5.00s] on friday\n",
        "0.4 2.6 the valve ships\n3.0 5.0 on friday\n",
        "00:00.4 - 00:02.6\nthe valve\nships\n\n00:03 - 00:05\non friday\n",
    ],
)
def test_plain_text_reads_time_ranges(content, tmp_path):
    expected = (Segment("the valve ships", 0.4, 2.6), Segment("on friday", 3, 5))
    assert read_file(tmp_path, "a.txt", content).segments == expected


@pytest.mark.parametrize(
    ("content", "speakers"),
    [
        ("Speaker 1  0:00\nthe valve\nships\n\nSpeaker 2  0:03\non friday\n", ["1", "2"]),
        ("Mia Chen   0:00\nthe valve ships\nwen   0:03\non friday\n", ["Mia Chen", "wen"]),
        ("Mia (00:00):\nthe valve ships\nWen (00:03):\non friday\n", ["Mia", "Wen"]),
        ("[00:00:00] Mia: the valve ships\n[00:00:03] Wen: on friday\n", ["Mia", "Wen"]),
        ("00:00:00 Mia\nthe valve ships\n00:00:03 Wen\non friday\n", ["Mia", "Wen"]),
        ("说话人1 00:00\nthe valve ships\n说话人2 00:03\non friday\n", ["说话人1", "说话人2"]),
        ("0:00\nthe valve ships\n0:03\non friday\n", [None, None]),
    ],
)
def test_plain_text_infers_missing_end_times(content, speakers, tmp_path):
    expected = (Segment("the valve ships", 0, 3, speakers[0]), Segment("on friday", 3, AUDIO_DURATION_S, speakers[1]))
    assert read_file(write_files(tmp_path, {"a.wav": None}), "a.txt", content).segments == expected


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Mia  0:00\nwhen\nWen  0:03\nAt 10:30", "when At 10:30"),
        ("0:00\nwhen\n0:03\n10:30 works", "when 10:30 works"),
        ("Mia (00:00):\nthe [inaudible 00:00:02] ships", "the [inaudible] ships"),
    ],
)
def test_timed_text_separates_spoken_times_from_timestamps(content, expected, tmp_path):
    assert read_file(tmp_path, "a.txt", content).text == expected


def test_untimed_dialogue_excludes_speaker_names_from_its_text(tmp_path):
    assert read_file(tmp_path, "a.txt", "Mia: one\nWen: two\nthree\nMia: four").text == "one two three four"


@pytest.mark.parametrize(
    "content",
    [
        "the valve ships [00:00:03] on friday",
        "<|0.00|> the valve ships<|2.60|>",
        "a 1 0.40 0.30 the\na 1 0.70 0.50 valve",
        "[0.4,2.6]\tG001\tfemale\tthe valve ships",
        "0.4\t2.6\tMia\tthe valve ships",
        "0 46797 the valve ships",
        "0 2500000 sil\n2500000 3100000 dh",
    ],
)
def test_plain_text_rejects_unknown_time_layout(content, tmp_path):
    with pytest.raises(UserError, match=r"line 1: .* has times in an unknown layout"):
        read_file(tmp_path, "a.txt", content)


FUZZ_TOKENS = [
    "\n",
    "\n\n",
    " ",
    "\t",
    "1",
    "2",
    "0:03",
    "00:00:01,000",
    " --> ",
    "[",
    "]",
    "Mia",
    ": ",
    "<v A>",
    "<u>",
    "x",
]


@given(st.lists(st.sampled_from(FUZZ_TOKENS), max_size=20), st.sampled_from(["a.txt", "a.srt", "a.vtt"]))
def test_transcript_readers_raise_only_user_errors(tmp_path_factory, tokens, name):
    with suppress(UserError):
        read_file(tmp_path_factory.mktemp("tokens"), name, "".join(tokens))


def test_rolling_captions_with_word_times_keep_each_line_once(tmp_path):
    cues = [" \nthe<00:00:00.500><c> valve</c>", "the valve\n ", "the valve\nships<00:00:02.500><c> today</c>"]
    vtt = "WEBVTT\n\n" + "".join(
        f"00:0{index}.000 --> 00:0{index + 1}.000\n{cue}\n\n" for index, cue in enumerate(cues)
    )
    assert read_file(tmp_path, "a.en.vtt", vtt).text == "the valve ships today"

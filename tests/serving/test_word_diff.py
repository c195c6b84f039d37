"""The words that the web UI marks as different between two transcripts."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asr_ft.serving.word_diff import diff_words


def format_spans(transcript):
    return ["".join(f"[{span.text}]" if span.is_different else span.text for span in spans) for spans in transcript]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (["[Kill on] ships it."], ["[Quillon] ships it."]),
        (["我们去[美容]开会。"], ["我们去[梅陇]开会"]),
        (["用[Python]写"], ["用[Rust]写"]),
        (["[We're] here"], ["[Were] here"]),
        (["Don’t stop, please.", "Thanks"], ["don't", "stop please thanks!"]),
        (["one", "[two]"], ["one"]),
        ([], ["[one], [two]"]),
    ],
)
def test_diff_words_marks_the_words_in_brackets(first, second):
    texts = [[text.replace("[", "").replace("]", "") for text in transcript] for transcript in (first, second)]
    assert [format_spans(transcript) for transcript in diff_words(*texts)] == [first, second]


@given(st.lists(st.text()), st.lists(st.text()))
def test_diff_words_preserves_every_character(first, second):
    texts = [["".join(span.text for span in spans) for spans in transcript] for transcript in diff_words(first, second)]
    assert texts == [first, second]

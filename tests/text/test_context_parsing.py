"""Parsing of user-supplied context: lines of text, JSON arrays and Python lists."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asr_ft import UserError
from asr_ft.text.context import parse_context


@pytest.mark.parametrize("text", ["[Music] intro", '["Intro"] by Oskavo', "a, b", " padded ", "[1]"])
def test_parse_context_keeps_a_line_that_is_not_an_array(text):
    assert parse_context(text) == (text,)


@pytest.mark.parametrize("text", ['```json\n["a b"]\n```', '// terms\n["a b",]', "[“a b”]", "a\xa0b\0"])
def test_parse_context_accepts_pasted_text(text):
    assert parse_context(text) == ("a b",)


@pytest.mark.parametrize("text", ['["a", "b"', '["a", b]', '[{"term": "a"}]', '[["a"]]'])
def test_parse_context_rejects_a_malformed_array(text):
    with pytest.raises(UserError, match="not an array of strings"):
        parse_context(text)


@given(
    st.lists(st.text(st.characters(exclude_characters="\xa0")).filter(str.strip)),
    st.sampled_from([None, 2]),
    st.booleans(),
)
def test_parse_context_round_trips_json_arrays(terms, indent, ensure_ascii):
    assert parse_context(json.dumps(terms, indent=indent, ensure_ascii=ensure_ascii) + "\n") == tuple(terms)

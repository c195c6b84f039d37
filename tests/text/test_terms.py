"""Splitting a context into hotword terms and background sentences, and matching terms in text."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asr_ft.text.context import parse_context
from asr_ft.text.terms import contains_term, split_context

LONG_NAME = "National Institute of Standards and Technology"
LONG_TERM = "chronic obstructive pulmonary disease with acute exacerbation"
LONG_CHINESE_NAME = "中国科学院上海微系统与信息技术研究所"


@pytest.mark.parametrize(
    "terms",
    [
        ["Oskavo", LONG_NAME, "Tea Brew"],
        ["Oskavo", LONG_NAME],
        [LONG_NAME],
        ["Oskavo", f"{LONG_NAME} 北京"],
        ["metformin", LONG_TERM],
        ["Metformin", LONG_TERM.capitalize(), "Insulin", "Aspirin"],
        ["浦东", LONG_CHINESE_NAME, "张江"],
        ["iPhone 手机", "卡拉 OK", "Johnson and Johnson Inc."],
    ],
)
@pytest.mark.parametrize("serialize", [", ".join, "; ".join, "\n".join, json.dumps, repr])
def test_split_context_keeps_a_list_with_a_long_term(terms, serialize):
    assert split_context(parse_context(serialize(terms))) == (terms, [])


@pytest.mark.parametrize(
    "terms",
    [
        ["浦东", "张江"],
        ["浦东", "张江", "陆家嘴", "五角场", "外滩", "静安寺"],
        ["美的", "成都", "格力"],
        ["浦东", "Tea Brew", "张江", "PyTorch"],
        ["浦东", LONG_CHINESE_NAME, "张江"],
    ],
)
@pytest.mark.parametrize("space", [" ", "  ", "\u3000"])
def test_split_context_splits_chinese_terms_at_spaces(terms, space):
    assert split_context([space.join(terms)]) == (terms, [])


@pytest.mark.parametrize(
    "sentence",
    [
        "The depot is in Marrowgate, by the river.",
        "Well, yes, we are going to discuss next year's budget",
        "Quarterly review of shipping costs at several depots, with two guests",
        "THIS IS A TALK ABOUT VALVES AND PUMPS",
        "Meet Anna Smith.",
        "Heute sprechen wir über das neue Budget",
        "今天会议讨论明年预算和人员安排，请准时参加",
        "我们 今天 讨论 明年 的 预算 和 人员 安排",
        "今天我们讨论 PyTorch 的训练方法和部署",
        "仓库 位于 浦东 附近。",
    ],
)
@pytest.mark.parametrize("terms", [[], ["Oskavo", "Tea Brew", "浦东"]])
def test_split_context_keeps_prose_as_background(sentence, terms):
    assert split_context([*terms, sentence]) == (terms, [sentence])


def test_split_context_drops_the_period_that_ends_a_list():
    assert split_context([f"Oskavo, {LONG_NAME}, Fenwyck."]) == (["Oskavo", LONG_NAME, "Fenwyck"], [])


@given(st.lists(st.text("aB 浦东的,、。.\u3000", max_size=30), max_size=4))
def test_split_context_loses_no_letter(lines):
    terms, sentences = split_context(lines)
    assert all(term == term.strip() != "" for term in terms)
    assert set(filter(str.isalpha, "".join(terms + sentences))) == set(filter(str.isalpha, "".join(lines)))


def test_split_context_separates_terms_from_sentences():
    sentences = ["The depot is in Marrowgate, by the river.", "我们的仓库在梅陇路附近。"]
    context = ["a, b c；梅陇、St. Ives", *sentences, "Acme Inc."]
    assert split_context(context) == (["a", "b c", "梅陇", "St. Ives", "Acme Inc."], sentences)


@pytest.mark.parametrize(
    ("term", "expected"), [("pytorch", True), ("C++", True), ("写", True), ("art", False), ("he", False)]
)
def test_contains_term_matches_at_word_boundaries(term, expected):
    assert contains_term(term, "用PyTorch写 the C++ art's") == expected

"""Optional normalization of label text."""

import pytest

from asr_ft.config.schema import TextNormalizationConfig
from asr_ft.data.text_normalization import normalize_label


@pytest.mark.parametrize(
    ("config_fields", "expected"),
    [
        ({}, "ＡＢ１，後面\u200b\x07 ก่อน\n"),
        ({"width": True, "control": True}, "AB1，後面 ก่อน"),
        ({"script": "simplified", "case": "lower"}, "ａｂ１，后面\u200b\x07 ก่อน\n"),
    ],
)
def test_normalize_label_applies_only_enabled_rules(config_fields, expected):
    assert normalize_label("ＡＢ１，後面\u200b\x07 ก่อน\n", TextNormalizationConfig(**config_fields)) == expected

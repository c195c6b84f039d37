"""Detection of repetition loops in generated tokens."""

import pytest

from asr_ft.text.repetition import count_repeated_suffix


def test_count_repeated_suffix_excludes_the_first_cycle():
    assert count_repeated_suffix([7, 8, *[1, 2, 3, 4] * 8]) == 28


@pytest.mark.parametrize("token_ids", [[7, *[1] * 12], list(range(100))], ids=["repeated-word", "distinct"])
def test_count_repeated_suffix_is_zero_without_a_loop(token_ids):
    assert count_repeated_suffix(token_ids) == 0

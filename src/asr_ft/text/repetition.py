"""Detect repetition loops in generated text."""

from collections.abc import Sequence

# A repetition loop is a suffix of at least MIN_REPEATED_TOKENS that repeats one n-gram at least MIN_REPETITIONS times.
MIN_REPETITIONS = 4
MIN_REPEATED_TOKENS = 32
# The length of the longest n-gram that is tested.
MAX_PERIOD = 400


def count_repeated_suffix(tokens: Sequence[object], min_length: int = MIN_REPEATED_TOKENS) -> int:
    """Return the number of trailing `tokens` that follow the first occurrence of a looping n-gram.

    Returns 0 if `tokens` do not end in a repetition loop of at least `min_length` tokens.
    """
    for period in range(1, min(len(tokens) // MIN_REPETITIONS, MAX_PERIOD) + 1):
        loop_length = max(MIN_REPETITIONS * period, min_length)
        if loop_length > len(tokens) or tokens[-1] != tokens[-1 - period]:
            continue
        if tokens[-loop_length:-period] == tokens[period - loop_length :]:
            while loop_length < len(tokens) and tokens[-loop_length - 1] == tokens[period - loop_length - 1]:
                loop_length += 1
            return loop_length - period
    return 0

"""The timestamp rules, compared with the upstream logits processor."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import GenerationConfig, WhisperTimeStampLogitsProcessor

from asr_ft.models.whisper.timestamp_rules import TimestampRules

# IDs 0 to 5 are text, 6 is the end of text, and 8 to 19 are timestamps.
CONFIG = GenerationConfig(eos_token_id=6, no_timestamps_token_id=7, max_initial_timestamp_index=3)
VOCABULARY_SIZE = 20
SEQUENCES = st.lists(st.integers(0, 5) | st.integers(8, VOCABULARY_SIZE - 1), max_size=6)


@given(st.lists(SEQUENCES, min_size=1, max_size=4), st.integers(0, 99))
def test_ragged_batch_matches_upstream_processor(sequences, seed):
    logits = 2 * torch.randn(len(sequences), VOCABULARY_SIZE, generator=torch.Generator().manual_seed(seed))
    processor = WhisperTimeStampLogitsProcessor(CONFIG, begin_index=0)
    pairs = zip(sequences, logits, strict=True)
    expected = torch.cat(
        [processor(torch.tensor([token_ids], dtype=torch.long), row[None]) for token_ids, row in pairs]
    )
    TimestampRules(CONFIG, CONFIG.eos_token_id).apply(logits, sequences, [False] * len(sequences))
    torch.testing.assert_close(logits, expected)


def test_beam_row_gives_all_timestamp_probability_to_the_best_timestamp():
    logits = torch.zeros(1, VOCABULARY_SIZE)
    logits[0, 15] = 0.1
    expected_total = logits[0, 9:].logsumexp(dim=0)
    TimestampRules(CONFIG, CONFIG.eos_token_id).apply(logits, [[8, 0]], [True])
    assert logits[0].isfinite().nonzero().flatten().tolist() == [0, 1, 2, 3, 4, 5, 6, 15]
    assert logits[0, 15] == expected_total

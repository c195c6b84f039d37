"""A hotword list that exceeds Whisper's prompt budget is truncated between terms."""

import pytest
from transformers import AutoTokenizer, GenerationConfig

from asr_ft.models.whisper.prompt import WhisperPromptBuilder


@pytest.mark.slow
def test_prompt_builder_keeps_the_leading_terms_of_a_long_chinese_list(whisper):
    builder = WhisperPromptBuilder(AutoTokenizer.from_pretrained(whisper), GenerationConfig(), max_length=448)
    terms = [f"{chr(0x6C00 + index)}江" for index in range(300)]
    context = builder.split_oversized_context((" ".join(terms),))
    retained_terms = builder.truncate_context(context, builder.max_context_tokens)
    assert list(retained_terms[:10]) == terms[:10]

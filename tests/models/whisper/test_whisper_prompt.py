"""Whisper's token sequences, for multilingual and English-only checkpoints."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asr_ft import Segment, Transcriber, UserError
from tests.support.audio import generate_sine, write_labeled_audio

WORDS = st.sampled_from(["valve", "今天", "é", "<|endoftext|>", "<|1.00|>", "<|zh|>", "?"])
TEXTS = st.lists(st.lists(WORDS, min_size=1, max_size=5).map(" ".join), min_size=1, max_size=5)


def make_segments(texts):
    return [Segment(text, 2.0 * index, 2 * index + 1.5) for index, text in enumerate(texts)]


@pytest.fixture(scope="module")
def english_only_directory(whisper, tmp_path_factory):
    directory = shutil.copytree(whisper, tmp_path_factory.mktemp("english_only") / "whisper")
    (directory / "generation_config.json").write_text(json.dumps({"is_multilingual": False}))
    return directory


@pytest.fixture(scope="module")
def english_only_transcriber(english_only_directory):
    return Transcriber(english_only_directory)


@given(TEXTS)
def test_parse_segments_inverts_encode_target(prompt_builder, texts):
    segments = make_segments(texts)
    token_ids = prompt_builder.encode_target(segments, timestamps=True)
    actual = [(segment, token_ids[span]) for segment, span in prompt_builder.parse_segments(token_ids)]
    assert actual == [(segment, prompt_builder.encode_target([segment], timestamps=True)[:-1]) for segment in segments]


@given(TEXTS)
def test_encode_target_treats_special_token_spellings_as_text(prompt_builder, texts):
    target_ids = prompt_builder.encode_target(make_segments(texts), timestamps=True)
    assert sum(token_id >= prompt_builder.eot_id for token_id in target_ids) == 2 * len(texts) + 1


@given(TEXTS)
def test_count_label_tokens_equals_the_encoded_length(prompt_builder, texts):
    segments = make_segments(texts)
    prompt_ids = prompt_builder.encode_prompt((), "en", timestamps=True)
    target_ids = prompt_builder.encode_target(segments, timestamps=True)
    assert prompt_builder.count_label_tokens(segments) == len(prompt_ids + target_ids)


def test_english_only_prompt_has_no_language_token(english_only_transcriber):
    prompt_builder = english_only_transcriber.model.spec.prompt_builder
    assert prompt_builder.encode_prompt((), "en", timestamps=True) == [prompt_builder.sot_id]


def test_english_only_model_reports_no_language(english_only_transcriber, tmp_path):
    audio_path = write_labeled_audio(tmp_path, "a", generate_sine(1))
    assert english_only_transcriber.transcribe(audio_path).language is None


def test_english_only_model_rejects_another_language(english_only_directory):
    with pytest.raises(UserError, match="language zh"):
        Transcriber(english_only_directory, language="zh")

"""VibeVoice's prompt, target and output parser."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asr_ft import Recording, Segment
from asr_ft.config.schema import ModelConfig
from asr_ft.models.registry import create_spec
from asr_ft.models.vibevoice.prompt import SAMPLE_RATE, SPECIAL_TOKENS, format_target_json, parse_segments
from tests.support.audio import generate_sine

TEXTS = st.lists(st.text(st.characters(exclude_categories=["Cs"])) | st.sampled_from(SPECIAL_TOKENS)).map("".join)
RESPONSE_HEADER = "assistant\n"


@pytest.fixture(scope="module")
def spec(vibevoice):
    return create_spec(ModelConfig(path=str(vibevoice)))


def make_recording(*segments):
    return Recording(Path("a.wav"), segments, duration_s=9.876)


def make_segments(texts):
    return [Segment(text, float(index), index + 0.5, 0) for index, text in enumerate(texts)]


def format_output(segments):
    return RESPONSE_HEADER + format_target_json(make_recording(*segments))


def select_special_tokens(spec, token_ids):
    return [token_id for token_id in token_ids if token_id in spec.prompt_builder.special_token_ids.values()]


def test_encode_target_appends_eos_token_to_microsoft_format(spec):
    window = make_recording(Segment("好", 0, 2.209, "Mia"), Segment("[Silence]", 2.5, 3.0), Segment('"x"', 3.0, 4, 0))
    assert spec.processor.tokenizer.decode(spec.prompt_builder.encode_target(window)) == (
        '<|im_start|>assistant\n[{"Start":0,"End":2.21,"Speaker":0,"Content":"好"},'
        '{"Start":2.5,"End":3.0,"Content":"[Silence]"},{"Start":3.0,"End":4,"Speaker":1,"Content":"\\"x\\""}]'
        "<|im_end|>\n<|endoftext|>"
    )


def test_format_target_json_extends_untimed_segment_over_recording():
    assert format_target_json(make_recording(Segment("hi"))) == '[{"Start":0.0,"End":9.88,"Speaker":0,"Content":"hi"}]'


@pytest.mark.parametrize("context", [(), (" ",), ("Quillon", "梅陇 {{x}} ")])
def test_chat_template_matches_encode_prompt(spec, context):
    waveform = generate_sine(1.01, sample_rate=SAMPLE_RATE)
    inputs = spec.processor.apply_transcription_request(waveform, prompt="\n".join(context) or None)
    assert inputs.input_ids[0].tolist() == spec.prompt_builder.encode_prompt(len(waveform), context)


@given(TEXTS)
def test_encode_prompt_produces_no_special_token_from_context(spec, text):
    expected = select_special_tokens(spec, spec.prompt_builder.encode_prompt(9000, []))
    assert select_special_tokens(spec, spec.prompt_builder.encode_prompt(9000, [text])) == expected


@given(TEXTS)
def test_encode_target_produces_no_special_token_from_label(spec, text):
    expected = select_special_tokens(spec, spec.prompt_builder.encode_target(make_recording()))
    assert select_special_tokens(spec, spec.prompt_builder.encode_target(make_recording(Segment(text)))) == expected


@given(st.lists(TEXTS, max_size=4))
def test_parse_segments_inverts_format_target_json(texts):
    segments = make_segments(texts)
    assert parse_segments(format_output(segments) + "\n") == (segments, True)


@given(st.lists(TEXTS, max_size=4), st.integers(0, 400))
def test_parse_segments_returns_complete_segments_of_truncated_output(texts, truncated_length):
    segments = make_segments(texts)
    expected = [
        segment
        for index, segment in enumerate(segments)
        if len(format_output(segments[: index + 1]).removesuffix("]")) <= truncated_length
    ]
    actual, _ = parse_segments(format_output(segments)[:truncated_length])
    assert actual == expected


@pytest.mark.parametrize("text", ["[Music]", "hello"])
def test_parse_segments_reports_plain_text_as_incomplete(text):
    assert parse_segments(RESPONSE_HEADER + text) == ([], False)


def test_parse_segments_accepts_fenced_json_with_instruction_keys():
    output = 'assistant\n```json\n[{"Start time": 1, "End time": "2.5", "Speaker ID": 0, "Content": "a ] {\\"b"}]\n```'
    assert parse_segments(output) == ([Segment('a ] {"b', 1, 2.5, 0)], True)

"""VibeVoice's drafter, with a tokenizer that merges punctuation as Qwen's does, and its replay benchmark."""

import base64
import json
import random
import sys
from argparse import Namespace
from pathlib import Path

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from tokenizers.pre_tokenizers import ByteLevel
from transformers import Qwen2Tokenizer

from asr_ft import Recording, Segment
from asr_ft.models.vibevoice import prompt
from asr_ft.models.vibevoice.drafter import VibeVoiceDrafter
from asr_ft.models.vibevoice.generation import build_response_prefix
from bench import draft_replay
from tests.support.constants import TOY_DATASET

DURATION_S = 60.0
SENTENCE = "The pump in the east wing failed at noon, so we closed the main valve and called the office."
CHINESE_SENTENCE = "我们今天下午在东边的会议室讨论这个问题。"
FIRST_HEADER = '[{"Start":0.0,"End":12.5,"Speaker":0,"Content":"'
FRAGMENTS = [
    *['[{"Start":', '"},{"Start":', ',"End":', ',"Speaker":', ',"Content":"', '"Content":"', '"}]', "assistant\n"],
    *["0", "7", "00", ".", "99999999", "12.5", "-1", "1e999", "٣", "²", "\\", '"', " ", "İ", "ß", "’", "\n", "x" * 50],
    *SENTENCE.split(),
    *CHINESE_SENTENCE,
]


@pytest.fixture(scope="module")
def prompt_builder():
    """A BPE vocabulary of the JSON syntax and SENTENCE. Each Chinese character is three byte tokens."""
    segments = [Segment(text, 0.0, 1.0, 0) for text in (SENTENCE, "Yes", SENTENCE)]
    texts = ["assistant\n" + prompt.serialize_segments(segments), SENTENCE.lower()]
    tokenizer = Qwen2Tokenizer().train_new_from_iterator(
        texts, vocab_size=500, initial_alphabet=ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.add_special_tokens({"extra_special_tokens": list(prompt.SPECIAL_TOKENS)})
    return prompt.PromptBuilder(tokenizer)


def encode_output(prompt_builder, text):
    return [prompt_builder.special_token_ids[prompt.TURN_START], *prompt_builder.tokenizer.encode(f"assistant\n{text}")]


def propose_text(prompt_builder, output, draft_text="", context=(), duration_s=DURATION_S):
    """Return the decoded draft after `output`. `draft_text` is the draft transcript of the first 12.5 seconds."""
    drafter = VibeVoiceDrafter(prompt_builder, [], duration_s, context, [Segment(draft_text, 0, 12.5)])
    return prompt_builder.tokenizer.decode(drafter.propose_tokens(encode_output(prompt_builder, output), 16))


def make_recording(*segments, duration_s=DURATION_S):
    return Recording(Path("a.wav"), segments, duration_s=duration_s)


def test_first_draft_is_the_header_and_the_times_of_a_short_clip(prompt_builder):
    drafter = VibeVoiceDrafter(prompt_builder, [], 4.82, (), ())
    expected_ids = encode_output(prompt_builder, '[{"Start":0.0,"End":4.82,"Speaker":0,"Content":"')
    assert drafter.propose_tokens([], 16) == expected_ids[:16]


@pytest.mark.parametrize("max_count", [0, 1, 5])
def test_draft_has_at_most_max_count_tokens(prompt_builder, max_count):
    assert len(VibeVoiceDrafter(prompt_builder, [], 5, (), ()).propose_tokens([], max_count)) == max_count


def test_start_equals_the_previous_end(prompt_builder):
    assert propose_text(prompt_builder, FIRST_HEADER + 'Yes"},{"').startswith('Start":12.5,"End":')


def test_start_after_a_gap_shares_its_leading_digits_with_the_previous_end(prompt_builder):
    output = '[{"Start":1040.1,"End":1043.5,"Speaker":0,"Content":"Yes"},{"Start":'
    assert propose_text(prompt_builder, output, duration_s=3600).startswith("104")


def test_speakers_are_predicted_to_alternate(prompt_builder):
    segments = [Segment("Yes", float(index), index + 1.0, index % 2) for index in range(4)]
    output = prompt.serialize_segments(segments).removesuffix('1,"Content":"Yes"}]')
    assert propose_text(prompt_builder, output).startswith('1,"Content":"')


def test_segment_without_a_speaker_continues_with_its_content(prompt_builder):
    assert propose_text(prompt_builder, '[{"Start":0,"End":2.37,"Content', "The pump").startswith('":"The')


def test_response_closes_after_the_segment_that_ends_the_audio(prompt_builder):
    draft_text = propose_text(prompt_builder, FIRST_HEADER + SENTENCE.removesuffix(" office."), SENTENCE, (), 12.5)
    assert draft_text == ' office."}]'


def test_nothing_is_drafted_after_the_stop_token(prompt_builder):
    output_ids = prompt_builder.encode_response(FIRST_HEADER + 'Yes"}]')[:-1]
    assert VibeVoiceDrafter(prompt_builder, [], DURATION_S, (), ()).propose_tokens(output_ids, 16) == []


@pytest.mark.parametrize("text", [SENTENCE, CHINESE_SENTENCE, 'The "main" valve \\ pump.'])
def test_drafts_from_an_exact_transcript_are_canonical_tokens(prompt_builder, text):
    segment = Segment(text, 0.0, 8.0, 0)
    passes = draft_replay.replay_recording(prompt_builder, make_recording(segment, duration_s=8.0), [segment])
    summary = draft_replay.summarize_passes(passes)
    assert summary["acceptance_rate"] == 1
    assert summary["tokens_per_pass"] > 8


def test_drafts_continue_a_forced_prefix(prompt_builder):
    prefix_segment = Segment("Yes", 0.0, 20.25, 0)
    prefix_ids = build_response_prefix(prompt_builder, [prefix_segment])
    output_ids = encode_output(prompt_builder, prompt.serialize_segments([prefix_segment])[:-1] + ',{"')
    drafter = VibeVoiceDrafter(prompt_builder, prefix_ids, DURATION_S, (), ())
    draft_ids = drafter.propose_tokens(output_ids[len(prefix_ids) :], 16)
    assert prompt_builder.tokenizer.decode(draft_ids).startswith('Start":20.25,"End":')


@pytest.mark.parametrize(
    ("generated_text", "expected"),
    [
        pytest.param("The pump in um", " the east wing", id="insertion"),
        pytest.param("The pump east wing", " failed at noon", id="deletion"),
        pytest.param("The pumps", " in the east", id="substitution"),
        pytest.param("the PUMP,", " in the east", id="case and punctuation"),
        pytest.param("The pump in the east wing failed.", " At noon", id="sentence boundary"),
        pytest.param("The pump in the pump in", " the east wing", id="repetition"),
        pytest.param("The pump closed the main", " valve and", id="long deletion"),
    ],
)
def test_transcript_resynchronizes_after_a_mismatch(prompt_builder, generated_text, expected):
    assert propose_text(prompt_builder, FIRST_HEADER + generated_text, SENTENCE).startswith(expected)


@pytest.mark.parametrize(
    ("generated_text", "draft_text", "expected"),
    [
        pytest.param("我们金", CHINESE_SENTENCE, "天下午", id="homophone"),
        pytest.param("我们嗯嗯今天", CHINESE_SENTENCE, "下午在", id="insertion"),
        pytest.param("我们在", "我們在東邊的會議室", "东边的", id="simplified output"),
        pytest.param("我們在", "我們在東邊的會議室", "東邊的", id="traditional output"),
    ],
)
def test_chinese_transcript_is_aligned_by_character(prompt_builder, generated_text, draft_text, expected):
    assert propose_text(prompt_builder, FIRST_HEADER + generated_text, draft_text).startswith(expected)


def test_draft_completes_a_character_after_its_first_byte(prompt_builder):
    output_ids = encode_output(prompt_builder, FIRST_HEADER + "我们今")
    drafter = VibeVoiceDrafter(prompt_builder, [], DURATION_S, (), [Segment(CHINESE_SENTENCE, 0, 12.5)])
    assert drafter.propose_tokens(output_ids[:-2], 2) == output_ids[-2:]


def test_segment_start_skips_earlier_transcript_segments(prompt_builder):
    draft_segments = [Segment("Thanks for watching.", 0, 5), Segment(SENTENCE, 30, 36)]
    drafter = VibeVoiceDrafter(prompt_builder, [], DURATION_S, (), draft_segments)
    output_ids = encode_output(prompt_builder, '[{"Start":30.1,"End":36.0,"Speaker":0,"Content":"')
    assert prompt_builder.tokenizer.decode(drafter.propose_tokens(output_ids, 2)) == "The pump"


@pytest.mark.parametrize(("generated_text", "expected"), [("The Z", "yxel Kbq"), ("Z", "yxel Kbq"), ("The 琴", "台路")])
def test_hotword_is_completed_after_its_first_token(prompt_builder, generated_text, expected):
    context = ["Zyxel Kbq", "琴台路"]
    assert propose_text(prompt_builder, FIRST_HEADER + generated_text, context=context) == expected


def test_ngram_of_the_earlier_output_is_continued(prompt_builder):
    assert propose_text(prompt_builder, f"{FIRST_HEADER}{SENTENCE} We closed the main").startswith(" valve")


def test_short_segment_is_predicted_to_end_after_one_word(prompt_builder):
    output = '[{"Start":0.0,"End":0.3,"Speaker":0,"Content":"Yes'
    assert propose_text(prompt_builder, output).startswith('."},{"Start":')


def test_unpredictable_text_gets_no_draft(prompt_builder):
    assert propose_text(prompt_builder, FIRST_HEADER + "The pump") == ""


@seed(0)
@settings(max_examples=150, deadline=None)
@given(
    chunks=st.lists(st.sampled_from(FRAGMENTS) | st.just(FIRST_HEADER) | st.integers(0, 600), max_size=30),
    draft_texts=st.lists(st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join), max_size=3),
    duration_s=st.sampled_from([0, 0.01, 12.5, 3600]),
)
def test_drafter_accepts_any_output(prompt_builder, chunks, draft_texts, duration_s):
    draft_segments = [Segment(text, 5.0 * index, 5.0 * index + 4) for index, text in enumerate(draft_texts)]
    drafter = VibeVoiceDrafter(prompt_builder, [], duration_s, draft_texts, [*draft_segments, Segment("untimed")])
    generated_ids = []
    for chunk in chunks:
        for token_id in prompt_builder.tokenizer.encode(chunk) if isinstance(chunk, str) else [chunk]:
            generated_ids.append(token_id)
            assert len(drafter.propose_tokens(generated_ids, 16)) <= 16


def count_function_calls(function):
    events = []
    sys.setprofile(lambda _frame, event, _argument: events.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
    return events.count("call") + events.count("c_call")


def test_work_per_token_does_not_grow_with_the_output(prompt_builder):
    def count_calls_per_segment(segment_count):
        generator = random.Random(0)
        texts = [" ".join(generator.choices(SENTENCE.split(), k=10)) for _ in range(segment_count)]
        segments = [Segment(text, 4.0 * index, 4.0 * index + 3, 0) for index, text in enumerate(texts)]
        drafter = VibeVoiceDrafter(prompt_builder, [], 4.0 * segment_count, (), segments[::2])
        target_ids = prompt_builder.encode_response(prompt.serialize_segments(segments))
        return count_function_calls(lambda: draft_replay.replay_drafts(drafter, target_ids)) / segment_count

    assert count_calls_per_segment(200) < 1.5 * count_calls_per_segment(20)


def test_replay_accepts_the_agreeing_prefix_and_one_more_token():
    class ConstantDrafter:
        def propose_tokens(self, generated_ids, max_count):
            return [1, 2, 3][:max_count]

    passes = draft_replay.replay_drafts(ConstantDrafter(), [1, 2, 9, 8, 1, 2, 3, 7, 1])
    assert [(replayed.draft_count, replayed.accepted_count) for replayed in passes] == [(3, 2), (3, 0), (3, 3), (3, 0)]


def test_benchmark_replays_labels_with_a_tiktoken_vocabulary(tmp_path):
    tokens = [*(bytes([value]) for value in range(256)), b'":', b'":"']
    vocabulary_path = tmp_path / "bytes.tiktoken"
    vocabulary_path.write_text(
        "\n".join(f"{base64.b64encode(token).decode()} {rank}" for rank, token in enumerate(tokens))
    )
    assert draft_replay.load_prompt_builder(vocabulary_path).tokenizer.encode('a":"') == [ord("a"), 257]
    options = Namespace(vocabulary=vocabulary_path, test=TOY_DATASET / "test", passes=[], draft_model=None)
    (row,) = draft_replay.benchmark_vibevoice_drafts(tmp_path, options)
    assert row["tokens"] > row["passes"] > 0


def test_benchmark_rejects_a_vocabulary_in_another_format(tmp_path):
    vocabulary_path = tmp_path / "vocab.json"
    vocabulary_path.write_text(json.dumps({"a": 0}))
    with pytest.raises(SystemExit, match=r"--vocabulary .*vocab\.json"):
        draft_replay.load_prompt_builder(vocabulary_path)

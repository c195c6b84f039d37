"""VibeVoice's prompt and target format, identical to that of Microsoft's code, and the parser of its JSON output."""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from transformers import PreTrainedTokenizerBase

from asr_ft.data.recording import Recording, Segment
from asr_ft.models.tokenization import PlainTextTokenizer

SAMPLE_RATE = 24_000
FRAME_SAMPLES = 3200

TURN_START = "<|im_start|>"
TURN_END = "<|im_end|>"
EOS_TOKEN = "<|endoftext|>"
AUDIO_START = "<|object_ref_start|>"
AUDIO_FRAME = "<|box_start|>"
AUDIO_END = "<|object_ref_end|>"
SPECIAL_TOKENS = (TURN_START, TURN_END, EOS_TOKEN, AUDIO_START, AUDIO_FRAME, AUDIO_END)

SYSTEM_PROMPT = "You are a helpful assistant that transcribes audio input into text output in JSON format."
OUTPUT_KEYS = "Start time, End time, Speaker ID, Content"

# The model may generate raw control characters inside strings.
_JSON_DECODER = json.JSONDecoder(strict=False)
_JSON_OBJECT_START = re.compile(r'\{\s*"')
_JINJA_CONTENT_LOOP = re.compile(r"for \w+ in \w+(\[.content.]|\.content)")


def format_instruction(duration: str, context: str) -> str:
    """Return the text of the user's turn, for a `duration` in seconds and a `context` that may be empty."""
    if context:
        return (
            f"This is a {duration} seconds audio, with extra info: {context}\n\n"
            f"Please transcribe it with these keys: {OUTPUT_KEYS}"
        )
    return f"This is a {duration} seconds audio, please transcribe it with these keys: {OUTPUT_KEYS}"


# The template of exported models. The processor substitutes the duration and repeats AUDIO_FRAME.
# vLLM passes the content as a list only if a `for` loop iterates over message['content'], and otherwise as a string.
CHAT_TEMPLATE = (
    TURN_START + "system\n" + SYSTEM_PROMPT + TURN_END + "{{ '\\n' }}"
    "{% for message in messages if message['role'] == 'user' %}"
    "{% set context %}"
    "{% for item in message['content'] if item['type'] == 'text' %}{{ item['text'] }}{{ '\\n' }}{% endfor %}"
    "{% endset %}"
    f"{TURN_START}user\n{AUDIO_START}{AUDIO_FRAME}{AUDIO_END}\n"
    "{% if context | trim %}" + format_instruction("<|AUDIO_DURATION|>", "{{ context | trim }}")
    + "{% else %}" + format_instruction("<|AUDIO_DURATION|>", "")
    + "{% endif %}" + TURN_END + "{{ '\\n' }}{% endfor %}"
)  # fmt: skip


def select_chat_template(checkpoint_template: object) -> str:
    """Return `checkpoint_template` if it iterates over the content, as vLLM needs for hotwords, or CHAT_TEMPLATE."""
    if isinstance(checkpoint_template, str) and _JINJA_CONTENT_LOOP.search(checkpoint_template):
        return checkpoint_template
    return CHAT_TEMPLATE


def count_frames(sample_count: int) -> int:
    return math.ceil(sample_count / FRAME_SAMPLES)


class PromptBuilder:
    """Encodes prompts and responses. Text from users is never tokenized to a special token."""

    sample_rate = SAMPLE_RATE

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = PlainTextTokenizer(tokenizer)
        self.special_token_ids = dict(zip(SPECIAL_TOKENS, tokenizer.convert_tokens_to_ids(SPECIAL_TOKENS), strict=True))

    def encode_prompt(self, sample_count: int, context: Sequence[str]) -> list[int]:
        """Return the system turn and the user turn. No assistant header follows, because the model generates it."""
        frame_ids = [self.special_token_ids[AUDIO_FRAME]] * count_frames(sample_count)
        audio_ids = [self.special_token_ids[AUDIO_START], *frame_ids, self.special_token_ids[AUDIO_END]]
        instruction = format_instruction(f"{sample_count / SAMPLE_RATE:.2f}", "\n".join(context).strip())
        system_ids = self.tokenizer.encode(f"system\n{SYSTEM_PROMPT}")
        user_ids = self.tokenizer.encode("user\n") + audio_ids + self.tokenizer.encode(f"\n{instruction}")
        return self._encode_turn(system_ids) + self._encode_turn(user_ids)

    def encode_target(self, window: Recording) -> list[int]:
        """Return the target of `window` plus EOS_TOKEN, the only stop token. Microsoft's targets omit it."""
        return [*self.encode_response(format_target_json(window)), self.special_token_ids[EOS_TOKEN]]

    def encode_response(self, text: str) -> list[int]:
        return self._encode_turn(self.tokenizer.encode(f"assistant\n{text}"))

    def _encode_turn(self, content_ids: list[int]) -> list[int]:
        return [
            self.special_token_ids[TURN_START],
            *content_ids,
            self.special_token_ids[TURN_END],
            *self.tokenizer.encode("\n"),
        ]


def format_target_json(window: Recording) -> str:
    """Serialize the labels of `window`. The model cannot identify speakers, so their IDs follow first appearance."""
    speaker_ids: dict[str, int] = {}
    segments = []
    for segment in sorted(window.segments, key=lambda segment: segment.start_s or 0):
        # A timed segment without a speaker is a non-speech event.
        is_speech = segment.speaker is not None or segment.start_s is None
        speaker_id = speaker_ids.setdefault(str(segment.speaker), len(speaker_ids)) if is_speech else None
        segments.append(Segment(segment.text, *window.get_segment_bounds(segment), speaker_id))
    return serialize_segments(segments)


def serialize_segments(segments: Sequence[Segment]) -> str:
    """Return the timed `segments` as the compact JSON array that the model generates."""
    entries = []
    for segment in segments:
        assert segment.start_s is not None and segment.end_s is not None
        entry: dict[str, object] = {"Start": round(segment.start_s, 2), "End": round(segment.end_s, 2)}
        if segment.speaker is not None:
            entry["Speaker"] = segment.speaker
        entry["Content"] = segment.text
        entries.append(entry)
    return json.dumps(entries, ensure_ascii=False, separators=(",", ":"))


def parse_segments(output: str) -> tuple[list[Segment], bool]:
    """Return the complete segments in `output`, and whether `output` is a JSON array of exactly those segments."""
    segments, _ = parse_complete_segments(output)
    json_text = output.strip().removeprefix("assistant").strip().removeprefix("```json").strip("`").strip()
    try:
        entries = _JSON_DECODER.decode(json_text)
    except ValueError, RecursionError:
        return segments, False
    return segments, isinstance(entries, list) and len(entries) == len(segments)


def parse_complete_segments(text: str) -> tuple[list[Segment], int]:
    """Return the segments of all valid JSON objects in `text`, and the character index after the last of them."""
    segments = []
    end_index = 0
    for match in _JSON_OBJECT_START.finditer(text):
        if match.start() < end_index:
            continue
        with suppress(ValueError, KeyError, TypeError, OverflowError, RecursionError):
            entry, entry_end_index = _JSON_DECODER.raw_decode(text, match.start())
            segments.append(_parse_entry(entry))
            end_index = entry_end_index
    return segments, end_index


def _parse_entry(entry: dict[str, Any]) -> Segment:
    """Convert a JSON object with either the keys of the training targets or those of OUTPUT_KEYS."""
    start_s = float(entry["Start"] if "Start" in entry else entry["Start time"])
    end_s = float(entry["End"] if "End" in entry else entry["End time"])
    speaker = entry.get("Speaker", entry.get("Speaker ID"))
    if not math.isfinite(start_s + end_s) or not isinstance(speaker, int | str | None):
        raise ValueError(f"Expected finite times and an integer or string speaker, got {entry}.")
    return Segment(str(entry["Content"]), start_s, end_s, speaker)

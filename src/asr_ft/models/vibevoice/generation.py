"""One generation request to VibeVoice: its response prefix, its stop rules, and the streaming parser of its output."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from asr_ft.audio.decode import Samples
from asr_ft.config.schema import Decoding
from asr_ft.data.recording import Segment
from asr_ft.generation.request import Hypothesis
from asr_ft.models.speech_llm.runner import SpeechLLMRequest
from asr_ft.models.task import describe_tokens
from asr_ft.models.vibevoice import prompt
from asr_ft.models.vibevoice.drafter import VibeVoiceDrafter
from asr_ft.text.repetition import count_repeated_suffix

# Speech takes about 5 tokens per second. The budget is far above that, so it ends only runaway generation.
NEW_TOKENS_PER_S = 30
BASE_TOKEN_BUDGET = 256
# A repetition loop spans at least this many characters within a segment, or this many complete segments.
MIN_LOOP_CHARACTERS = 200
MIN_LOOP_SEGMENTS = 6
# Loop detection reads this many trailing characters or tokens, once per interval.
LOOP_SEARCH_LENGTH = 8 * MIN_LOOP_CHARACTERS
LOOP_CHECK_INTERVAL_TOKENS = 16
# Text that the model appends to the last prefix segment becomes a segment of this duration.
APPENDED_SEGMENT_DURATION_S = 0.1
_JSON_NUMBER_VALUE = re.compile(r'":[\d.]+')


@dataclass(frozen=True)
class RequestInput:
    """The input of one request. Times are relative to `samples`."""

    samples: Samples
    context: Sequence[str] = ()
    prefix_segments: Sequence[Segment] = ()
    """Already transcribed segments, forced as the response prefix so that generation reuses their speaker IDs."""
    draft_segments: Sequence[Segment] = ()


class VibeVoiceRequest(SpeechLLMRequest):
    def __init__(self, runner: Any, decoding: Decoding, request_input: RequestInput) -> None:
        self.input = request_input
        prompt_builder: prompt.PromptBuilder = runner.model.spec.prompt_builder
        self.prompt_builder = prompt_builder
        self.prefix_ids = build_response_prefix(prompt_builder, request_input.prefix_segments)
        samples = request_input.samples
        prompt_ids = prompt_builder.encode_prompt(len(samples), request_input.context) + self.prefix_ids
        super().__init__(runner, decoding, samples, prompt_ids)
        duration_s = len(samples) / prompt.SAMPLE_RATE
        self.token_budget = BASE_TOKEN_BUDGET + NEW_TOKENS_PER_S * duration_s
        # Microsoft's training script omits EOS_TOKEN, so its adapters may continue to generate after TURN_END.
        self.stop_token_ids = {prompt_builder.special_token_ids[token] for token in (prompt.EOS_TOKEN, prompt.TURN_END)}
        self.drafter = VibeVoiceDrafter(
            prompt_builder, self.prefix_ids, duration_s, request_input.context, request_input.draft_segments
        )

    def propose_tokens(self, max_count: int) -> list[int]:
        return self.drafter.propose_tokens(self.hypotheses[0].tokens, max_count)

    def is_finished(self, hypothesis: Hypothesis) -> bool:
        tokens = hypothesis.tokens
        if tokens[-1] in self.stop_token_ids or len(tokens) >= self.token_budget:
            return True
        # The parser detects the loops of a single hypothesis, but sees a beam only when the search is done.
        is_check_due = self.beam_count > 1 and len(tokens) % LOOP_CHECK_INTERVAL_TOKENS == 0
        return is_check_due and has_repetition_loop(self.prompt_builder.tokenizer.decode(tokens[-LOOP_SEARCH_LENGTH:]))


class SegmentStreamParser:
    """Parses the output of `request` token by token, so that the result does not depend on the size of a step.

    A segment that repeats a previous text is buffered until a new text rules out a repetition loop.
    """

    def __init__(self, request: VibeVoiceRequest) -> None:
        self.request = request
        self.tokenizer = request.prompt_builder.tokenizer
        self.tokens: list[int] = []
        """The output tokens that are parsed so far."""
        self.has_loop = False
        self._segments: list[Segment] = []
        self._emitted_count = 0
        self._token_offset = 0
        prefix_text = self._decode_response()
        closed_segments, end_index = prompt.parse_complete_segments(prefix_text)
        # The prefix can end inside its last segment, whose JSON object the model then has to close.
        self._open_prefix_count = len(request.input.prefix_segments) - len(closed_segments)
        self._unparsed_text = prefix_text[end_index:]
        self._segment_start_index = 0

    @property
    def raw_text(self) -> str:
        return self._decode_response().strip().removeprefix("assistant").strip()

    def feed_token(self, token_id: int) -> list[Segment]:
        """Parse the next output token, and return the segments that it makes final. It may set `has_loop`."""
        self.tokens.append(token_id)
        may_close_segment = "}" in self.tokenizer.decode([token_id])
        if not may_close_segment and len(self.tokens) % LOOP_CHECK_INTERVAL_TOKENS:
            return []
        text = self._unparsed_text + self.tokenizer.decode(self.tokens[self._token_offset :])
        final_segments = []
        if may_close_segment:
            segments, end_index = prompt.parse_complete_segments(text)
            self._token_offset = len(self.tokens)
            self._unparsed_text = text[end_index:]
            for segment in segments:
                final_segments += self._add_segment(segment)
            if segments:
                self._segment_start_index = len(self.tokens)
        self.has_loop |= has_repetition_loop(text)
        return final_segments

    def flush_segments(self) -> list[Segment]:
        """Return the buffered segments."""
        segments = self._segments[self._emitted_count :]
        self._emitted_count = len(self._segments)
        return segments

    def _decode_response(self) -> str:
        """Return the text of the response prefix, without its TURN_START token, followed by `tokens`."""
        return self.tokenizer.decode(self.request.prefix_ids[1:] + self.tokens)

    def _add_segment(self, segment: Segment) -> list[Segment]:
        """Buffer `segment`, and return the segments that are now final."""
        if self._open_prefix_count:
            self._open_prefix_count -= 1
            appended_segment = _extract_appended_segment(segment, self.request.input.prefix_segments[-1])
            if appended_segment is None:
                return []
            segment = appended_segment
        previous_texts = [previous_segment.text for previous_segment in self._segments]
        details = describe_tokens(self.request, slice(self._segment_start_index, len(self.tokens)))
        self._segments.append(replace(segment, generation=details))
        self.has_loop |= count_repeated_suffix([*previous_texts, segment.text], MIN_LOOP_SEGMENTS) > 0
        return [] if self.has_loop or segment.text in previous_texts else self.flush_segments()


def _extract_appended_segment(closed_segment: Segment, prefix_segment: Segment) -> Segment | None:
    """Return the words that the model appended to `prefix_segment` before it closed it as `closed_segment`, if any."""
    if not closed_segment.text.startswith(prefix_segment.text):
        return None
    appended_text = closed_segment.text.removeprefix(prefix_segment.text).strip()
    if not any(map(str.isalnum, appended_text)):
        return None
    start_s = prefix_segment.end_s or 0
    return Segment(appended_text, start_s, start_s + APPENDED_SEGMENT_DURATION_S, prefix_segment.speaker)


def has_repetition_loop(text: str) -> bool:
    """Return whether `text` ends in a repetition loop. JSON numbers are ignored, since timestamps advance in a loop."""
    return count_repeated_suffix(_JSON_NUMBER_VALUE.sub("", text[-LOOP_SEARCH_LENGTH:]), MIN_LOOP_CHARACTERS) > 0


def build_response_prefix(prompt_builder: prompt.PromptBuilder, segments: Sequence[Segment]) -> list[int]:
    """Return the common token prefix of a response that ends after `segments` and a response that continues."""
    if not segments:
        return []
    ending_ids = prompt_builder.encode_response(prompt.serialize_segments(segments))
    continuing_ids = prompt_builder.encode_response(prompt.serialize_segments([*segments, segments[-1]]))
    common_length = next(index for index, token_id in enumerate(ending_ids) if token_id != continuing_ids[index])
    return ending_ids[:common_length]

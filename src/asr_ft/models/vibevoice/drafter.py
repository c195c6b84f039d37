"""Draft VibeVoice's JSON output for speculative decoding: its syntax, timestamps, speakers and text."""

import math
import re
import statistics
from collections import deque
from collections.abc import Generator, Iterator, Sequence

from asr_ft.data.recording import Segment
from asr_ft.models.speech_llm.draft_tokens import DraftTokenizer, HitRate, Prediction
from asr_ft.models.speech_llm.text_drafter import TextDrafter
from asr_ft.models.vibevoice.prompt import TURN_END, TURN_START, PromptBuilder

# The syntax is the text between the Content strings of two segments. These are its constant parts.
RESPONSE_OPENING = 'assistant\n[{"Start":'
SEGMENT_OPENING = '"},{"Start":'
RESPONSE_CLOSING = '"}]'
END_KEY = ',"End":'
SPEAKER_KEY = ',"Speaker":'
CONTENT_KEY = ',"Content":"'
MAX_SYNTAX_LENGTH = 120
_CONTENT_START = re.compile(r'"Content": ?"')
_TIME = re.compile(r"\d{1,6}(?:\.\d{0,6})?", re.ASCII)
_SPEAKER = re.compile(r"\d{1,3}", re.ASCII)
_FIELDS = re.compile(rf"({_TIME.pattern})\D+({_TIME.pattern})(?:\D+({_SPEAKER.pattern}))?", re.ASCII)
_CONTENT_CHUNK = re.compile(r'(?:[^"\\]|\\.)*', re.DOTALL)
_ESCAPE_SEQUENCE = re.compile(r"\\(.)", re.DOTALL)
_ESCAPES = str.maketrans({'"': '\\"', "\\": "\\\\"})

TIME_RESOLUTION_S = 0.01
# Medians of gaps, durations and errors are taken over this many recent segments.
HISTORY_LENGTH = 9
PRIOR_GAP_S = 0.3
PRIOR_DURATION_S = 3.0
PRIOR_ERROR_S = 1.0
# A segment that ends this close to the end of the audio is predicted to be the last.
END_OF_AUDIO_TOLERANCE_S = 1.0
# A segment that starts this close to the end of the audio is predicted to end exactly there.
MAX_LAST_SEGMENT_DURATION_S = 10.0


class _TimePredictor:
    """Predicts the digits of Start or End as an offset from the previous timestamp.

    The distribution is a point mass at one exact value, plus a Cauchy distribution around an estimate.
    """

    def __init__(self, prior_offset_s: float, duration_s: float) -> None:
        self._duration_s = duration_s
        self._offsets_s = deque([prior_offset_s], HISTORY_LENGTH)
        self._errors_s = deque([PRIOR_ERROR_S], HISTORY_LENGTH)
        self._offset_s = prior_offset_s
        self._scale_s = PRIOR_ERROR_S

    def record_time(self, previous_s: float, actual_s: float) -> None:
        self._errors_s.append(abs(actual_s - self._estimate_time(previous_s)))
        self._offsets_s.append(actual_s - previous_s)
        self._offset_s = statistics.median_low(self._offsets_s)
        self._scale_s = max(statistics.median_low(self._errors_s), TIME_RESOLUTION_S)

    def predict_digits(
        self, generated: str, previous_s: float, exact_s: float, exact_probability: float
    ) -> Generator[Prediction, None, float]:
        """Yield the characters that complete the number `generated`, and return its value."""
        if len(generated.partition(".")[2]) >= 2:
            return float(generated)
        estimate_s = self._estimate_time(previous_s)
        is_exact = exact_probability >= 0.5 and f"{exact_s:.2f}".startswith(generated)
        text = f"{exact_s:.2f}" if is_exact else _complete_number(generated, estimate_s)

        def compute_mass(length: int) -> float:
            low_s, high_s = _get_prefix_range(text, length)
            angle = math.atan((high_s - estimate_s) / self._scale_s) - math.atan((low_s - estimate_s) / self._scale_s)
            return (1 - exact_probability) * angle / math.pi + exact_probability * (low_s <= exact_s < high_s)

        mass = compute_mass(len(generated)) if generated else 1
        for index in range(len(generated), len(text)):
            next_mass = compute_mass(index + 1)
            # The model omits a zero in the second decimal place.
            is_omitted = index == len(text) - 1 and text[index] == "0"
            yield Prediction("" if is_omitted else text[index], next_mass / mass if mass else 0)
            mass = next_mass
        return float(text)

    def _estimate_time(self, previous_s: float) -> float:
        return max(min(previous_s + self._offset_s, self._duration_s), 0)


def _complete_number(prefix: str, estimate_s: float) -> str:
    """Return the number with two decimals that starts with `prefix` and is closest to `estimate_s`."""
    text = f"{estimate_s:.2f}"
    if text.startswith(prefix):
        return text
    integer, point, decimals = prefix.partition(".")
    if point:
        completions = [f"{integer}.{decimals.ljust(2, digit)}" for digit in "09"]
    else:
        estimated_length = text.index(".")
        lengths = [1] if integer == "0" else range(estimated_length - 1, estimated_length + 2)
        completions = [f"{integer.ljust(length, digit)}.{digit * 2}" for length in lengths for digit in "09"]
    return min(completions, key=lambda completion: abs(float(completion) - estimate_s))


def _get_prefix_range(number: str, length: int) -> tuple[float, float]:
    """Return the range of the values that are formatted like `number` and share its first `length` characters."""
    integer_length = number.index(".")
    digit_count = length - (length > integer_length)
    width_s = 10.0 ** (integer_length - digit_count)
    low_s = int(number.replace(".", "")[:digit_count]) * width_s - TIME_RESOLUTION_S / 2
    return low_s, low_s + width_s


class _SpeakerPredictor:
    """Predicts the last speaker, the one before, or a new one, whichever rule has been correct most often."""

    def __init__(self) -> None:
        self._hit_rates = (HitRate(0.4), HitRate(0.45), HitRate(0.15))
        self._candidates = (0, 1, 1)
        self._is_first = True

    def record_speaker(self, speaker: int) -> None:
        last_speaker, other_speaker, new_speaker = self._candidates
        if not self._is_first:
            for candidate, hit_rate in zip(self._candidates, self._hit_rates, strict=True):
                hit_rate.record_outcome(candidate == speaker)
        other_speaker = other_speaker if speaker == last_speaker else last_speaker
        self._candidates = (speaker, other_speaker, max(new_speaker, speaker + 1))
        self._is_first = False

    def predict_speaker(self) -> Prediction:
        if self._is_first:
            return Prediction("0", 1)
        probability, speaker = max(zip((rate.probability for rate in self._hit_rates), self._candidates, strict=True))
        return Prediction(str(speaker), probability)


class VibeVoiceDrafter:
    """Proposes the next tokens of one response, in amortized constant time per call.

    `prefix_ids` is the forced response prefix. `draft_segments` is a small recognizer's transcript, which may be
    empty. Its times are relative to the request's audio, which lasts `duration_s`.
    """

    def __init__(
        self,
        prompt_builder: PromptBuilder,
        prefix_ids: Sequence[int],
        duration_s: float,
        context: Sequence[str],
        draft_segments: Sequence[Segment],
    ) -> None:
        self._duration_s = round(duration_s, 2)
        self._turn_start_id = prompt_builder.special_token_ids[TURN_START]
        self._turn_end_id = prompt_builder.special_token_ids[TURN_END]
        self._tokenizer = DraftTokenizer(prompt_builder.tokenizer)
        self._text_drafter = TextDrafter(prompt_builder.tokenizer, context, draft_segments)
        self._start_predictor = _TimePredictor(PRIOR_GAP_S, duration_s)
        self._end_predictor = _TimePredictor(PRIOR_DURATION_S, duration_s)
        self._speaker_predictor = _SpeakerPredictor()
        # The released model starts each segment at the previous End, whereas most labels have gaps.
        self._contiguous_rate = HitRate(0.6, weight=1)
        self._last_end_s = 0.0
        self._last_id: int | None = None
        self._consumed_count = 0
        self._has_segment = False
        self._is_in_content = False
        # The current syntax, or a backslash that starts an escape sequence inside Content.
        self._buffer = ""
        self._consume_tokens(prefix_ids)

    def propose_tokens(self, generated_ids: Sequence[int], max_count: int) -> list[int]:
        """Return up to `max_count` tokens that probably follow `generated_ids`, which may only grow between calls.

        The stop token is never drafted, because the pass that accepts the closing bracket outputs it anyway.
        """
        self._consume_tokens(generated_ids[self._consumed_count :])
        self._consumed_count = len(generated_ids)
        if max_count < 1 or self._last_id == self._turn_end_id:
            return []
        token_ids = [self._turn_start_id] if self._last_id is None else []
        if self._is_in_content:
            continuations = list(map(self._format_content, self._text_drafter.predict_continuations()))
        else:
            continuations = [self._predict_syntax(self._buffer)]
        drafts = (self._tokenizer.encode_predictions(continuation, max_count) for continuation in continuations)
        token_ids += next(filter(None, drafts), [])
        return token_ids[:max_count]

    def _consume_tokens(self, token_ids: Sequence[int]) -> None:
        for token_id in token_ids:
            self._last_id = token_id
            text = self._tokenizer.decode_token(token_id)
            while text:
                text = self._consume_content(text) if self._is_in_content else self._consume_syntax(text)

    def _consume_syntax(self, text: str) -> str:
        """Append `text` to the syntax, and return its part that belongs to the next Content string."""
        syntax = self._buffer + text
        content_start = _CONTENT_START.search(syntax)
        if content_start is None:
            self._buffer = syntax[-MAX_SYNTAX_LENGTH:]
            return ""
        self._buffer = ""
        self._has_segment = True
        self._is_in_content = True
        start_s = self._last_end_s
        if fields := _FIELDS.search(syntax, 0, content_start.start()):
            start_s = float(fields[1])
            self._record_times(start_s, float(fields[2]))
            if fields[3]:
                self._speaker_predictor.record_speaker(int(fields[3]))
        self._text_drafter.start_segment(start_s, self._last_end_s)
        return syntax[content_start.end() :]

    def _record_times(self, start_s: float, end_s: float) -> None:
        self._contiguous_rate.record_outcome(start_s == self._last_end_s)
        if start_s != self._last_end_s:
            self._start_predictor.record_time(self._last_end_s, start_s)
        self._end_predictor.record_time(start_s, end_s)
        self._last_end_s = end_s

    def _consume_content(self, text: str) -> str:
        """Pass the unescaped `text` to the text drafter, and return its part from the closing quote onward."""
        text = self._buffer + text
        chunk = _CONTENT_CHUNK.match(text)
        assert chunk is not None
        if chunk[0]:
            self._text_drafter.append_text(_ESCAPE_SEQUENCE.sub(r"\1", chunk[0]) if "\\" in text else chunk[0])
        remainder = text[chunk.end() :]
        if not remainder.startswith('"'):
            self._buffer = remainder
            return ""
        self._buffer = ""
        self._is_in_content = False
        self._text_drafter.end_segment()
        return remainder

    def _format_content(self, predictions: Iterator[Prediction]) -> Iterator[Prediction]:
        """Escape `predictions` for a JSON string, and continue with the syntax after the segment's end."""
        for text, probability, is_segment_end in predictions:
            yield Prediction(text.translate(_ESCAPES), probability)
            if is_segment_end:
                yield from self._predict_syntax("")

    def _predict_syntax(self, generated: str) -> Iterator[Prediction]:
        """Predict the remainder of the syntax that starts with `generated`, and the Content after it."""
        opening = SEGMENT_OPENING if self._has_segment else RESPONSE_OPENING
        is_last = self._has_segment and self._last_end_s >= self._duration_s - END_OF_AUDIO_TOLERANCE_S
        if RESPONSE_CLOSING.startswith(generated) and (is_last or generated == RESPONSE_CLOSING):
            yield Prediction(RESPONSE_CLOSING[len(generated) :], 1)
            return
        remainder = yield from _complete_literal(generated, opening)
        start_text, remainder = _split_field(_TIME, remainder)
        start_s = float(start_text or 0)
        if remainder == "":
            start_s = yield from self._start_predictor.predict_digits(
                start_text, self._last_end_s, self._last_end_s, self._contiguous_rate.probability
            )
        remainder = yield from _complete_literal(remainder, END_KEY)
        end_text, remainder = _split_field(_TIME, remainder)
        end_s = float(end_text or 0)
        if remainder == "":
            end_s = yield from self._end_predictor.predict_digits(
                end_text, start_s, self._duration_s, self._estimate_last_probability(start_s)
            )
        # A non-speech segment has no Speaker.
        if remainder is None or not remainder.startswith(CONTENT_KEY[:3]):
            remainder = yield from _complete_literal(remainder, SPEAKER_KEY)
            speaker_text, remainder = _split_field(_SPEAKER, remainder)
            if remainder == "" and not speaker_text:
                yield self._speaker_predictor.predict_speaker()
        remainder = yield from _complete_literal(remainder, CONTENT_KEY)
        # The text drafter can predict the next segment only after the current one has ended.
        if remainder == "" and not self._is_in_content:
            yield from self._format_content(self._text_drafter.predict_segment(start_s, end_s))

    def _estimate_last_probability(self, start_s: float) -> float:
        """Return the probability that the segment at `start_s` ends exactly at the end of the audio."""
        is_near_end = self._duration_s - start_s <= MAX_LAST_SEGMENT_DURATION_S
        return self._contiguous_rate.probability * is_near_end


def _complete_literal(generated: str | None, literal: str) -> Generator[Prediction, None, str | None]:
    """Yield the part of `literal` after `generated`, and return the part of `generated` after `literal`.

    Return None if the two conflict or `generated` is None, which means that the output has left the schema.
    """
    if generated is None or not literal.startswith(generated[: len(literal)]):
        return None
    if len(generated) < len(literal):
        yield Prediction(literal[len(generated) :], 1)
    return generated[len(literal) :]


def _split_field(pattern: re.Pattern[str], generated: str | None) -> tuple[str, str | None]:
    """Return the match of `pattern` at the start of `generated`, which may be empty, and the text after it."""
    match = pattern.match(generated or "")
    return (match[0], match.string[match.end() :]) if match else ("", generated)

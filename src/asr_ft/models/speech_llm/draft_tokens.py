"""Convert generated tokens to text, and predicted text to draft tokens for speculative decoding."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from asr_ft.models.tokenization import PlainTextTokenizer

# A token is drafted only if the estimated probability that it and all earlier draft tokens are accepted is this high.
MIN_ACCEPTANCE_PROBABILITY = 0.1
# The number of characters to tokenize for each requested draft token. Longer tokens only shorten the draft.
CHARACTERS_PER_TOKEN = 5
# A prediction is tokenized together with the text of this many generated tokens.
CONTEXT_TOKEN_COUNT = 3
# A UTF-8 character has up to four bytes, and each byte can be a token.
MAX_TOKENS_PER_CHARACTER = 4
# The prior of a HitRate has the weight of this many observations.
PRIOR_WEIGHT = 4
# A HitRate approximates the mean of this many recent observations.
MAX_OBSERVATION_WEIGHT = 64


class Prediction(NamedTuple):
    """A chunk of predicted text, with its probability given that the earlier chunks are correct."""

    text: str
    probability: float
    is_segment_end: bool = False


@dataclass(slots=True)
class HitRate:
    """An online estimate of the probability that a prediction rule is correct. The initial value is the prior."""

    probability: float
    weight: int = PRIOR_WEIGHT

    def record_outcome(self, is_hit: bool) -> None:
        self.weight = min(self.weight + 1, MAX_OBSERVATION_WEIGHT)
        self.probability += (is_hit - self.probability) / self.weight


class DraftTokenizer:
    """Decodes the output incrementally, and tokenizes predictions as a continuation of that output."""

    def __init__(self, tokenizer: PlainTextTokenizer) -> None:
        self._tokenizer = tokenizer
        self._recent_texts: deque[str] = deque(maxlen=CONTEXT_TOKEN_COUNT)
        self._incomplete_ids: list[int] = []

    def decode_token(self, token_id: int) -> str:
        """Return the text that `token_id` adds, which is empty for a special token or an incomplete character."""
        self._incomplete_ids.append(token_id)
        text = self._tokenizer.decode(self._incomplete_ids)
        if text.endswith("\ufffd") and len(self._incomplete_ids) < MAX_TOKENS_PER_CHARACTER:
            return ""
        self._incomplete_ids.clear()
        self._recent_texts.append(text)
        return text

    def encode_predictions(self, predictions: Iterable[Prediction], max_count: int) -> list[int]:
        """Return up to `max_count` tokens for the probable part of `predictions`.

        The result is empty if the prediction would have merged with the last token, as `"` does with `.`: a model
        that was trained on canonical tokenization has then already ruled that prediction out.
        """
        text = "".join(self._recent_texts)
        draft_start = len(text)
        draft_end = draft_start
        max_length = draft_start + max_count * CHARACTERS_PER_TOKEN
        probability = 1.0
        for prediction in predictions:
            # The first excluded prediction is tokenized too, because it can merge with the text before it.
            text += prediction.text
            probability *= prediction.probability
            if probability < MIN_ACCEPTANCE_PROBABILITY or draft_end >= max_length:
                break
            draft_end = len(text)
        if draft_end == draft_start:
            return []
        encoding = self._tokenizer.tokenizer.encode(text)
        token_ids = []
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if start < draft_start < end:
                return []
            if draft_start <= start < draft_end:
                token_ids.append(token_id)
        return _remove_prefix(token_ids, self._incomplete_ids)[:max_count]


def _remove_prefix(token_ids: list[int], prefix_ids: Sequence[int]) -> list[int]:
    """Return the part of `token_ids` after `prefix_ids`, or an empty list if it does not start with them."""
    return token_ids[len(prefix_ids) :] if token_ids[: len(prefix_ids)] == prefix_ids else []

"""Contextual biasing: rescore the hypotheses of a beam search for hotwords.

A model that is prompted with a hotword list tends to insert its terms. Each token's score is therefore interpolated
with that of the unbiased model, which is the same model without the list. The resulting penalty is capped, because the
unbiased model cannot predict the spelling of a new name. A bonus per term sets the trade-off between recall and false
alarms. It is added at the term's first token, which keeps the hypothesis in the beam, and is subtracted again if the
match fails.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from asr_ft.generation.request import BeamCandidate
from asr_ft.models.whisper.prompt import WhisperPromptBuilder
from asr_ft.text.term_matching import MatchState, TermMatcher

# The interpolation weight of the unbiased model in a token's score.
UNBIASED_MODEL_WEIGHT = 0.4
# The upper bounds of the unbiased model's penalty, in nats.
MAX_TOKEN_PENALTY = 2.0
MAX_TERM_PENALTY = 6.0
# A UTF-8 character has up to four bytes, and a token may be a single byte.
MAX_TOKENS_PER_CHARACTER = 4


@dataclass(frozen=True)
class BiasingState:
    match_state: MatchState = field(default_factory=MatchState)
    pending_token_ids: tuple[int, ...] = ()
    """The last tokens, if they end with an incomplete UTF-8 character."""
    term_penalty: float = 0.0
    """The penalty accumulated by the partially matched term."""


@dataclass(frozen=True)
class HotwordRescorer:
    prompt_builder: WhisperPromptBuilder
    matcher: TermMatcher
    bonus: float

    def __call__(self, candidates: Sequence[BeamCandidate[BiasingState]], unbiased_logits: Tensor) -> None:
        """Rescore `candidates`. `unbiased_logits` are those of their parents under the prompt without hotwords."""
        unbiased_log_probs = self._compute_unbiased_log_probs(candidates, unbiased_logits)
        for (_, hypothesis), unbiased_log_prob in zip(candidates, unbiased_log_probs, strict=True):
            previous_state = hypothesis.scorer_state or BiasingState()
            state, is_continuation = self._advance_state(previous_state, hypothesis.tokens[-1])
            term_penalty = previous_state.term_penalty if is_continuation else 0.0
            uncapped_penalty = UNBIASED_MODEL_WEIGHT * (hypothesis.token_log_probs[-1] - unbiased_log_prob)
            penalty = min(uncapped_penalty, MAX_TOKEN_PENALTY, MAX_TERM_PENALTY - term_penalty)
            match_count_delta = state.match_state.match_count - previous_state.match_state.match_count
            hypothesis.scorer_state = replace(state, term_penalty=term_penalty + penalty)
            hypothesis.bias_score += self.bonus * match_count_delta - penalty

    def _compute_unbiased_log_probs(self, candidates: Sequence[BeamCandidate], logits: Tensor) -> list[float]:
        """Return the log probability of each candidate's last token under the prompt without hotwords.

        A timestamp gets the total probability of all timestamps, as it does in `TimestampRules.apply`.
        """
        timestamp_begin = self.prompt_builder.timestamp_begin
        log_probs = logits.log_softmax(dim=-1)
        log_probs[:, timestamp_begin] = log_probs[:, timestamp_begin:].logsumexp(dim=1)
        row_indices = torch.tensor([candidate.parent_index for candidate in candidates])
        token_ids = torch.tensor([min(candidate.hypothesis.tokens[-1], timestamp_begin) for candidate in candidates])
        return log_probs[row_indices, token_ids].tolist()

    def _advance_state(self, state: BiasingState, token_id: int) -> tuple[BiasingState, bool]:
        """Return the state after `token_id`, and whether that token continues a partial term or character."""
        prompt_builder = self.prompt_builder
        token_ids = [*state.pending_token_ids, token_id]
        # A special token or a timestamp acts as a word boundary.
        text = prompt_builder.tokenizer.decode(token_ids) if token_id < prompt_builder.eot_id else "\n"
        continues_character = bool(state.pending_token_ids)
        if text.endswith("\N{REPLACEMENT CHARACTER}") and len(token_ids) < MAX_TOKENS_PER_CHARACTER:
            has_partial_match = bool(state.match_state.partial_matches)
            return BiasingState(state.match_state, tuple(token_ids)), continues_character or has_partial_match
        match_state = self.matcher.advance(state.match_state, text)
        continues_term = any(len(prefix) > len(text) for prefix in match_state.partial_matches)
        return BiasingState(match_state), continues_character or continues_term

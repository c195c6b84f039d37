"""Select the next tokens of each request from the logits of one step, with that request's own options."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor, TopPLogitsWarper

from asr_ft.generation.beam_search import advance_beams
from asr_ft.generation.request import GenerationRequest

# A lower temperature would overflow float32. Sampling at this one already selects the most probable token.
MIN_TEMPERATURE = 1e-6


def advance_requests(requests: Sequence[GenerationRequest], logits: Tensor) -> None:
    """Extend the hypotheses of `requests`. `logits` has `logit_row_count` rows for each, and is modified."""
    row_counts = [request.logit_row_count for request in requests]
    for request, request_logits in zip(requests, logits.split(row_counts), strict=True):
        _apply_repetition_penalty(request, request_logits)
    log_probs = logits.log_softmax(dim=-1)
    best_log_probs, best_ids = log_probs.max(dim=-1)
    # Stacking needs only one device-to-host transfer. Token IDs are exact in float32.
    best_tokens = [(round(token_id), value) for token_id, value in torch.stack([best_ids, best_log_probs], 1).tolist()]
    start = 0
    for request, row_count in zip(requests, row_counts, strict=True):
        rows = slice(start, start + row_count)
        if request.beam_count > 1:
            advance_beams(request, log_probs[rows])
        elif request.decoding.temperature:
            _append_tokens(request, [_sample_token(request, log_probs[start])])
        else:
            _append_tokens(request, best_tokens[rows])
        start += row_count


def _apply_repetition_penalty(request: GenerationRequest, logits: Tensor) -> None:
    """Penalize only the generated tokens, in place. Including the prompt would penalize its hotwords."""
    penalty = request.decoding.repetition_penalty
    if penalty == 1 or not request.hypotheses[0].tokens:
        return
    generated_ids = torch.tensor([hypothesis.tokens for hypothesis in request.hypotheses], device=logits.device)
    penalized_logits = RepetitionPenaltyLogitsProcessor(float(penalty))(generated_ids, logits)
    # A penalty near 0 overflows.
    logits.copy_(penalized_logits.nan_to_num(nan=0.0, neginf=-torch.inf))


def _sample_token(request: GenerationRequest, log_probs: Tensor) -> tuple[int, float]:
    """Return a top-p sample from `log_probs`, and its log probability."""
    decoding = request.decoding
    scaled_logits = (log_probs - log_probs.max()) / max(decoding.temperature, MIN_TEMPERATURE)
    if decoding.top_p < 1:
        scaled_logits = TopPLogitsWarper(decoding.top_p)(None, scaled_logits[None])[0]
    cdf = scaled_logits.softmax(dim=-1).cumsum(dim=-1)
    uniform_sample = torch.rand(1, generator=request.generator).to(cdf)
    token_id = int(torch.searchsorted(cdf, (1 - uniform_sample) * cdf[-1]))
    return token_id, float(log_probs[token_id])


def _append_tokens(request: GenerationRequest, selected_tokens: Sequence[tuple[int, float]]) -> None:
    """Append the token IDs and log probabilities in `selected_tokens`, up to the first that differs from the draft.

    The logits after a drafted token are valid only if that token was selected, so drafts never change the output.
    """
    (hypothesis,) = request.hypotheses
    for (token_id, log_prob), draft_id in zip(selected_tokens, [*request.draft_ids, None], strict=True):
        hypothesis.append_token(token_id, log_prob)
        if request.should_stop(hypothesis):
            request.stop()
        if request.is_done or token_id != draft_id:
            break
    request.draft_ids = []

"""One step of a request's beam search: expansion, rescoring and pruning."""

from collections.abc import Sequence

from torch import Tensor

from asr_ft.generation.request import LENGTH_PENALTY_OFFSET, BeamCandidate, GenerationRequest, Hypothesis

# A beam whose score is more than this many nats below the best is pruned.
BEAM_PRUNING_THRESHOLD = 6.0
# The threshold for the tokens that extend one beam. It is wider, because rescoring can still raise a candidate's score.
EXPANSION_THRESHOLD = 1.5 * BEAM_PRUNING_THRESHOLD


def advance_beams(request: GenerationRequest, log_probs: Tensor) -> None:
    """Replace the active hypotheses of `request` with their best extensions. `log_probs` has one row for each."""
    candidates = _expand_beams(log_probs, request.hypotheses, 2 * request.beam_count)
    request.rescore(candidates)
    surviving_candidates = _prune_beams(candidates, request.finished_hypotheses, request.beam_count)
    request.hypotheses = []
    request.parent_indices = []
    for parent_index, hypothesis in surviving_candidates:
        if request.should_stop(hypothesis):
            request.finished_hypotheses.append(hypothesis)
        else:
            request.hypotheses.append(hypothesis)
            request.parent_indices.append(parent_index)


def _expand_beams(log_probs: Tensor, hypotheses: Sequence[Hypothesis], top_k: int) -> list[BeamCandidate]:
    """Return the extensions of each of `hypotheses` by those of its `top_k` tokens within EXPANSION_THRESHOLD."""
    top_tokens = log_probs.topk(min(top_k, log_probs.shape[1]))
    rows = zip(hypotheses, top_tokens.indices.tolist(), top_tokens.values.tolist(), strict=True)
    candidates = []
    for parent_index, (parent, token_ids, top_log_probs) in enumerate(rows):
        for token_id, log_prob in zip(token_ids, top_log_probs, strict=True):
            if log_prob > top_log_probs[0] - EXPANSION_THRESHOLD:
                hypothesis = parent.fork()
                hypothesis.append_token(token_id, log_prob)
                candidates.append(BeamCandidate(parent_index, hypothesis))
    return candidates


def _prune_beams(
    candidates: Sequence[BeamCandidate], finished_hypotheses: Sequence[Hypothesis], beam_count: int
) -> list[BeamCandidate]:
    """Return the surviving `candidates` by descending score. `finished_hypotheses` count toward `beam_count`."""
    ranked_candidates = sorted(candidates, key=lambda candidate: -candidate.hypothesis.normalized_score)
    ranked_candidates = ranked_candidates[: beam_count - len(finished_hypotheses)]
    best_hypothesis = ranked_candidates[0].hypothesis
    best_score = max(hypothesis.normalized_score for hypothesis in (best_hypothesis, *finished_hypotheses))
    length_penalty = len(best_hypothesis.tokens) + LENGTH_PENALTY_OFFSET
    return [
        candidate
        for candidate in ranked_candidates
        if (best_score - candidate.hypothesis.normalized_score) * length_penalty <= BEAM_PRUNING_THRESHOLD
    ]

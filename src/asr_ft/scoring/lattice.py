"""Select the reference alternatives that fit a hypothesis best, and the hypothesis tokens in ignored regions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# The weights of SCTK's sclite.
GAP_COST = 3
SUBSTITUTION_COST = 4
_UNREACHABLE_COST = 2**29

type Costs = NDArray[np.int32]
"""Element `n` is the minimum cost of an alignment that consumes `n` hypothesis tokens."""


class IgnoredSpan(NamedTuple):
    """A position in the reference that absorbs, at no cost, any run of the hypothesis tokens `start:end`."""

    start: int
    end: int


type Slot = list[list[str]] | IgnoredSpan
"""A position in the reference lattice: the tokens of each alternative, or an ignored span."""


def find_best_path(slots: Sequence[Slot], hypothesis: Sequence[str]) -> tuple[list[int], set[int]]:
    """Return the index of the best alternative of each list in `slots`, and the indices of the ignored tokens."""
    token_ids = {token: index for index, token in enumerate(dict.fromkeys(hypothesis))}
    hypothesis_ids = np.array([token_ids[token] for token in hypothesis], np.int32)
    insertion_costs = GAP_COST * np.arange(len(hypothesis) + 1, dtype=np.int32)

    def allow_insertions(costs: Costs) -> Costs:
        return np.minimum.accumulate(costs - insertion_costs) + insertion_costs

    def consume_tokens(costs: Costs, tokens: Sequence[str], target_ids: NDArray[np.int32]) -> Costs:
        for token in tokens:
            substitution_costs = costs[:-1] + np.int32(SUBSTITUTION_COST) * (target_ids != token_ids.get(token, -1))
            costs = costs + GAP_COST
            np.minimum(costs[1:], substitution_costs, out=costs[1:])
            costs = allow_insertions(costs)
        return costs

    prefix_costs = [insertion_costs]
    for slot in slots[:-1]:
        costs = prefix_costs[-1].copy()
        if isinstance(slot, IgnoredSpan):
            costs[slot.start : slot.end + 1] = np.minimum.accumulate(costs[slot.start : slot.end + 1])
            prefix_costs.append(allow_insertions(costs))
        else:
            prefix_costs.append(np.min([consume_tokens(costs, tokens, hypothesis_ids) for tokens in slot], axis=0))

    # The backward pass fixes one slot at a time, so it needs no table of back pointers.
    suffix_costs = insertion_costs
    alternative_indices: list[int] = []
    ignored_indices: set[int] = set()
    for slot, costs in zip(reversed(slots), reversed(prefix_costs), strict=False):
        if isinstance(slot, IgnoredSpan):
            start, end = _select_ignored_run(slot, costs, suffix_costs[::-1])
            ignored_indices.update(range(start, end))
            # The slots before it may end anywhere if the run is empty, and otherwise only at its start.
            if end > start:
                suffix_costs = np.full_like(suffix_costs, _UNREACHABLE_COST)
                suffix_costs[len(hypothesis) - start] = 0
                suffix_costs = allow_insertions(suffix_costs)
        else:
            alternative_costs = [consume_tokens(suffix_costs, tokens[::-1], hypothesis_ids[::-1]) for tokens in slot]
            alternative_indices.append(
                int(np.argmin([(costs + candidate_costs[::-1]).min() for candidate_costs in alternative_costs]))
            )
            suffix_costs = alternative_costs[alternative_indices[-1]]
    return alternative_indices[::-1], ignored_indices


def _select_ignored_run(span: IgnoredSpan, prefix_costs: Costs, suffix_costs: Costs) -> tuple[int, int]:
    """Return the bounds of the token run in `span` that minimizes the cost, or (0, 0) if no run lowers it."""
    window = slice(span.start, span.end + 1)
    total_costs = np.minimum.accumulate(prefix_costs[window]) + suffix_costs[window]
    if total_costs.min() >= (prefix_costs + suffix_costs).min():
        return 0, 0
    end = span.start + int(total_costs.argmin())
    return span.start + int(prefix_costs[span.start : end + 1].argmin()), end

"""Collective operations across the ranks of a torchrun launch. Without a process group, they run locally."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from asr_ft.errors import UserError


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def run_and_all_gather[Result](function: Callable[[], Result]) -> list[Result]:
    """Call `function` on every rank, and return the results in rank order.

    A UserError on any rank is raised on every rank, so that no rank blocks in a later collective.
    """
    if get_world_size() == 1:
        return [function()]
    local_result: Result | UserError
    try:
        local_result = function()
    except UserError as error:
        local_result = error
    results: list[Any] = [None] * get_world_size()
    dist.all_gather_object(results, local_result)
    for result in results:
        if isinstance(result, UserError):
            raise result
    return results


def run_on_rank_zero[Result](function: Callable[[], Result]) -> Result:
    """Call `function` on rank 0 only, and return its result on every rank."""
    results: list[Any] = run_and_all_gather(lambda: function() if get_rank() == 0 else None)
    return results[0]


def map_across_ranks[Item, Result](
    function: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item]
) -> list[Result]:
    """Call `function` on `items[rank::world_size]`, and all-gather the results in the order of `items`.

    `function` must return one result per item.
    """
    world_size = get_world_size()
    results_by_rank = run_and_all_gather(lambda: function(items[get_rank() :: world_size]))
    return [results_by_rank[index % world_size][index // world_size] for index in range(len(items))]

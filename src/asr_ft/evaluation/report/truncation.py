"""A list that the report shortens, together with its original length, which the report then states."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class TruncatedList[Item]:
    items: Sequence[Item]
    total_count: int

    @property
    def is_truncated(self) -> bool:
        return len(self.items) < self.total_count


def truncate_list[Item](items: Sequence[Item], max_count: int) -> TruncatedList[Item]:
    return TruncatedList(items[:max_count], len(items))

"""Verify a fused kernel or a CUDA graph against its eager reference on first use, and disable it if it is wrong."""

import logging
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

log = logging.getLogger(__name__)

# The largest relative error of an output row. A wrong kernel gives an error near 1. The float32 bound allows for TF32.
FLOAT32_TOLERANCE = 0.01
HALF_PRECISION_TOLERANCE = 0.1


class FastPathGuard:
    """Tracks whether the fast path `name`, which computes in `dtype`, may be used."""

    def __init__(self, name: str, dtype: torch.dtype, is_enabled: bool = True) -> None:
        self.name = name
        self.tolerance = FLOAT32_TOLERANCE if dtype == torch.float32 else HALF_PRECISION_TOLERANCE
        self.is_enabled = is_enabled
        self._verified_keys: set[Hashable] = set()

    def verify(self, key: Hashable, run_fast: Callable[[], Tensor], run_reference: Callable[[], Tensor]) -> bool:
        """Return whether the fast path may be used. The first call for each `key`, such as a shape, compares the two.

        `run_fast` runs first, so that it cannot read state that only `run_reference` writes correctly. An exception
        or a mismatch disables the fast path for all keys, with one log line. If the reference is not finite, as for
        audio with NaN samples, this returns False, and the next call compares again.
        """
        if not self.is_enabled or key in self._verified_keys:
            return self.is_enabled
        try:
            actual = run_fast().to(torch.float32, copy=True)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._disable(f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")
            return False
        expected = run_reference().float()
        if not expected.isfinite().all():
            return False
        relative_error = float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
        if relative_error <= self.tolerance:
            self._verified_keys.add(key)
            return True
        self._disable(f"its relative error of {relative_error:.2g} against the eager result exceeds {self.tolerance}.")
        return False

    def _disable(self, reason: str) -> None:
        log.warning("Disabled %s and fell back to a slower path: %s", self.name, reason)
        self.is_enabled = False

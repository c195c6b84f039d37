"""The comparison of a fast path with its reference."""

import torch

from asr_ft.runtime.fast_path import FastPathGuard

FINITE_OUTPUT = torch.ones(2, 3)
NAN_OUTPUT = torch.tensor([[1.0, 1.0, 1.0], [torch.nan] * 3])


def test_nan_reference_does_not_disable_the_fast_path():
    guard = FastPathGuard("the kernel", torch.float32)
    assert not guard.verify("shape", NAN_OUTPUT.clone, NAN_OUTPUT.clone)
    assert guard.verify("shape", FINITE_OUTPUT.clone, FINITE_OUTPUT.clone)


def test_nan_reference_does_not_count_as_a_verification():
    guard = FastPathGuard("the kernel", torch.float32)
    guard.verify("shape", NAN_OUTPUT.clone, NAN_OUTPUT.clone)
    assert not guard.verify("shape", FINITE_OUTPUT.neg, FINITE_OUTPUT.clone)
    assert not guard.is_enabled

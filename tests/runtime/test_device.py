"""The detection of FlashAttention 2, with a mock GPU and a mock package."""

import sys
from types import ModuleType

import pytest
import torch
import transformers.utils

from asr_ft.runtime.device import Placement


@pytest.mark.parametrize(
    ("capability", "is_supported_version", "is_importable", "expected"),
    [
        ((8, 0), True, True, True),
        ((7, 5), True, True, False),
        ((9, 0), False, True, False),
        ((9, 0), True, False, False),
    ],
    ids=["supported", "turing", "other-version", "broken-build"],
)
def test_has_flash_attn_requires_a_compatible_environment(
    monkeypatch, capability, is_supported_version, is_importable, expected
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(transformers.utils, "is_flash_attn_2_available", lambda: is_supported_version)
    monkeypatch.setitem(sys.modules, "flash_attn", ModuleType("flash_attn") if is_importable else None)
    assert Placement(torch.device("cuda"), torch.float16).has_flash_attn == expected

"""Derived values and validation of the config schema."""

import pytest

from asr_ft.config.compose import compose_config
from asr_ft.errors import UserError


@pytest.mark.parametrize(
    ("overrides", "component", "expected"),
    [
        (["lora.r=4"], "language_model", (4, 8)),
        (["lora.r=4", "lora.alpha=4"], "language_model", (4, 4)),
        (["model=whisper", "lora.parts.encoder.r=2"], "encoder", (2, 4)),
        (["model=whisper", "lora.parts.encoder.r=2", "lora.parts.decoder.alpha=5"], "decoder", (32, 5)),
    ],
)
def test_lora_alpha_defaults_to_twice_the_rank(overrides, component, expected):
    assert compose_config(overrides).lora.get_rank_and_alpha(component) == expected


@pytest.mark.parametrize("override", ["lora=ia3", "lora=none"])
def test_final_scale_is_rejected_without_low_rank_updates(override):
    with pytest.raises(UserError, match=r"lora\.final_scale=0\.5"):
        compose_config([override, "lora.final_scale=0.5"])

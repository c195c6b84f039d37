"""Paths, devices and environments that many tests use."""

from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TOY_DATASET = ROOT / "toy_dataset"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
WANDB_OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}

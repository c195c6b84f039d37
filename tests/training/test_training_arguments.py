"""The translation of `trainer.*` keys, and the Trainer methods that training overrides."""

import pytest
from transformers import Trainer

from asr_ft.config.compose import compose_config
from asr_ft.runtime.compat import OVERRIDDEN_TRAINER_METHODS
from asr_ft.training.arguments import ALL_LAYERS, build_training_setup
from asr_ft.training.trainer import SpeechTrainer
from tests.training.helpers import load_history_values


def test_gradient_checkpointing_is_delegated_to_the_memory_planner():
    setup = build_training_setup(compose_config(["trainer.gradient_checkpointing=true", "trainer.use_cpu=true"]))
    assert setup.memory_config.checkpoint_layers == ALL_LAYERS
    assert not setup.args.gradient_checkpointing


@pytest.mark.slow
def test_input_token_counting_reads_the_typed_batch(cli, vibevoice, corpus, tmp_path):
    overrides = ["trainer.include_num_input_tokens_seen=all", "trainer.max_steps=1", "trainer.logging_steps=1"]
    cli("train", f"model.path={vibevoice}", f"data.dir={corpus}", f"output_dir={tmp_path}", *overrides)
    assert load_history_values(tmp_path, "num_input_tokens_seen")[0] > 0


def test_compat_lists_exactly_the_overridden_private_methods():
    private_names = {name for name in vars(SpeechTrainer) if name.startswith("_") and not name.startswith("__")}
    assert {name for name in private_names if hasattr(Trainer, name)} == set(OVERRIDDEN_TRAINER_METHODS)

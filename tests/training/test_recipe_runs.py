"""Every ASR recipe trains a tiny model."""

import pytest

from tests.support.constants import ROOT
from tests.training.helpers import load_metrics, load_weights

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("recipe-runs")]
ASR_RECIPES = sorted(path.stem for path in ROOT.glob("recipes/*_*.yaml") if "voxcpm" not in path.stem)


@pytest.fixture
def run_directory(train_once, data_overrides, recipe, request):
    model_path = request.getfixturevalue(recipe.partition("_")[0])
    overrides = [f"model.path={model_path}", "model.language=en", "trainer.max_steps=1"]
    return train_once(*data_overrides, f"recipes={recipe}", *overrides).directory


@pytest.mark.parametrize("recipe", ASR_RECIPES)
def test_recipe_scores_the_held_out_words(run_directory):
    assert load_metrics(run_directory)["eval"]["tuned"]["wer"]["length"] == 3


@pytest.mark.parametrize("recipe", ASR_RECIPES)
def test_recipe_writes_a_report(run_directory):
    assert "WER" in (run_directory / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("recipe", ["whisper_meetings"])
def test_meetings_recipe_adapts_its_listed_projections(run_directory):
    adapted_modules = set()
    for name in load_weights(run_directory):
        stack, _, _, attention, projection, *_ = name.removeprefix("base_model.model.model.").split(".")
        adapted_modules.add(f"{stack}.{attention}.{projection}")
    assert adapted_modules == {
        "encoder.self_attn.v_proj",
        "decoder.self_attn.q_proj",
        "decoder.self_attn.v_proj",
        "decoder.encoder_attn.q_proj",
        "decoder.encoder_attn.v_proj",
    }

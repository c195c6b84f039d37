"""Composition of configs, recipes and sweeps."""

import pytest

from asr_ft.config.compose import compose_config, compose_jobs
from asr_ft.errors import UserError
from asr_ft.training.arguments import validate_trainer_settings
from tests.support.constants import ROOT

BUILTIN_CONFIG_PATHS = sorted([*ROOT.glob("conf/*/*.yaml"), *ROOT.glob("recipes/*.yaml")])
GROUP_OVERRIDES = [f"{path.parent.name}={path.stem}" for path in BUILTIN_CONFIG_PATHS]
DEFAULT_GROUP_OVERRIDES = {"model=vibevoice_asr", "trainer=default"}


@pytest.fixture(scope="module")
def default_config():
    return compose_config([])


@pytest.fixture(scope="module", params=GROUP_OVERRIDES)
def group_override(request):
    return request.param


@pytest.fixture(scope="module")
def builtin_config(group_override):
    return compose_config([group_override])


@pytest.fixture(scope="module")
def sweep_jobs():
    return compose_jobs(["lora.r=4,8", "data.dir='a','b'", "trainer.seed=0"], multirun=True)


def write_config_file(config_directory, relative_path, content):
    path = config_directory / relative_path
    path.parent.mkdir()
    path.write_text(content, encoding="utf-8")


def test_builtin_config_has_valid_trainer_settings(builtin_config):
    assert validate_trainer_settings(builtin_config)["learning_rate"] > 0


def test_builtin_config_differs_from_the_default_unless_it_is_one(builtin_config, group_override, default_config):
    assert (builtin_config == default_config) == (group_override in DEFAULT_GROUP_OVERRIDES)


@pytest.mark.parametrize(("key", "text", "expected"), [("weight_decay", "1e-2", 0.01), ("save_strategy", "no", "no")])
def test_compose_accepts_a_trainer_field_without_a_plus_prefix(key, text, expected):
    assert validate_trainer_settings(compose_config([f"trainer.{key}={text}"]))[key] == expected


def test_sweep_is_the_product_of_its_lists(sweep_jobs):
    combinations = [(job.config.lora.r, job.config.data.dir[0][-1]) for job in sweep_jobs]
    assert combinations == [(4, "a"), (4, "b"), (8, "a"), (8, "b")]


def test_sweep_job_lists_only_the_swept_overrides(sweep_jobs):
    assert sweep_jobs[0].sweep_overrides == ("lora.r=4", "data.dir='a'")


def test_recipe_sweep_lists_overrides_without_the_package_suffix():
    jobs = compose_jobs(["recipes=demo,whisper_full"], multirun=True)
    assert [job.sweep_overrides for job in jobs] == [("recipes=demo",), ("recipes=whisper_full",)]


def test_custom_recipe_is_applied(tmp_path):
    write_config_file(tmp_path, "recipes/custom.yaml", "# @package _global_\nlora: {r: 3}\ntrainer: {seed: 0}\n")
    config = compose_config(["recipes=custom"], tmp_path)
    assert config.lora.r == 3
    assert config.trainer["seed"] == 0


def test_custom_recipe_with_an_unknown_key_is_rejected(tmp_path):
    write_config_file(tmp_path, "recipes/typo.yaml", "# @package _global_\nlora: {rank: 3}\n")
    with pytest.raises(UserError, match=r"lora\.rank: no such key"):
        compose_config(["recipes=typo"], tmp_path)


def test_custom_recipe_with_a_builtin_name_is_rejected(tmp_path):
    write_config_file(tmp_path, "recipes/demo.yaml", "")
    with pytest.raises(UserError, match="built-in config with this name"):
        compose_config([], tmp_path)


@pytest.mark.parametrize("header", ["", "\ufeff# @package _global_\r\n"])
def test_custom_recipe_composes_without_a_readable_package_line(header, tmp_path):
    recipe = header + "defaults:\n  - override /model: whisper\nlora: {r: 3}\n"
    write_config_file(tmp_path, "recipes/custom.yaml", recipe)
    assert compose_config(["recipes=custom"], tmp_path) == compose_config(["model=whisper", "lora.r=3"])


def test_custom_model_config_requires_the_package_line(tmp_path):
    write_config_file(tmp_path, "model/custom.yaml", "model: {family: whisper}\n")
    with pytest.raises(UserError, match="# @package _global_"):
        compose_config(["model=custom"], tmp_path)

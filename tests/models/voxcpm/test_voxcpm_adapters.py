"""Exporting and swapping VoxCPM adapters."""

import json
import math

import numpy as np
import pytest
import torch

from asr_ft import Synthesizer
from bench import baseline_voxcpm
from tests.models.voxcpm.helpers import (
    CPU_OPTIONS,
    INFERENCE_TIMESTEPS,
    MAX_SECONDS,
    TEXT,
    build_train_arguments,
    run_command,
    synthesize_samples,
)

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("voxcpm-adapters")]

MODES = ("eager", "compiled")


def synthesize_with_upstream(upstream_model):
    torch.manual_seed(0)
    patches_per_s = upstream_model.audio_vae.sample_rate / upstream_model.patch_size / upstream_model.chunk_size
    audio, *_ = upstream_model.generate_with_prompt_cache(
        TEXT, None, max_len=math.ceil(MAX_SECONDS * patches_per_s), inference_timesteps=INFERENCE_TIMESTEPS
    )
    return audio[0].numpy()


def load_upstream_model_with_lora(voxcpm_directory, adapter_directory):
    """Return the upstream model with the untrained LoRA layers that the config in `adapter_directory` describes."""
    lora_config = json.loads((adapter_directory / "lora_config.json").read_text())["lora_config"]
    return baseline_voxcpm.load_model(voxcpm_directory, lora_config, device="cpu")


def run_adapter_lifecycle(voxcpm_directory, run_directory, mode):
    """Return the samples after each adapter operation, the adapter's state dict keys, and the compiled graphs."""
    synthesizer = Synthesizer(voxcpm_directory)
    results = {"graphs": []}

    def record_graph(graph, _example_inputs):
        results["graphs"].append(graph)
        return graph

    if mode == "compiled":
        torch.compiler.reset()
        synthesizer.compile(backend=record_graph)
    results["base"] = synthesize_samples(synthesizer)
    synthesizer.load_lora_weights(run_directory)
    results["loaded"] = synthesize_samples(synthesizer)
    results["keys"] = list(synthesizer.get_lora_state_dict())
    synthesizer.set_lora_enabled(False)
    results["disabled"] = synthesize_samples(synthesizer)
    synthesizer.set_lora_enabled(True)
    results["enabled"] = synthesize_samples(synthesizer)
    synthesizer.reset_lora_weights()
    results["reset"] = synthesize_samples(synthesizer)
    return results


@pytest.fixture(scope="module")
def mixed_rank_run(voxcpm_directory, manifest_path, tmp_path_factory):
    """The directory of a run that adapts all components, with different ranks and a fractional alpha."""
    directory = tmp_path_factory.mktemp("mixed_rank") / "run"
    overrides = ["trainer.learning_rate=1e-2", "lora.enable_proj=true", "lora.parts.dit.r=2", "lora.parts.lm.alpha=9.5"]
    run_command(*build_train_arguments(voxcpm_directory, manifest_path, directory), *overrides)
    return directory


@pytest.fixture(scope="module")
def expected_samples(mixed_rank_run):
    return synthesize_samples(Synthesizer(lora_path=mixed_rank_run, **CPU_OPTIONS))


@pytest.fixture(scope="module")
def native_adapter_directory(mixed_rank_run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("native")
    run_command("export", "--lora_path", mixed_rank_run, "--output_dir", directory, "--adapter_only")
    return directory


@pytest.fixture(scope="module")
def dit_run(voxcpm_directory, manifest_path, tmp_path_factory):
    """The directory of a run that adapts only the DiT."""
    directory = tmp_path_factory.mktemp("dit") / "run"
    overrides = ["trainer.learning_rate=1e-2", "lora.enable_lm=false"]
    run_command(*build_train_arguments(voxcpm_directory, manifest_path, directory), *overrides)
    return directory


@pytest.fixture(scope="module")
def swap_results_by_mode(voxcpm_directory, dit_run):
    return {mode: run_adapter_lifecycle(voxcpm_directory, dit_run, mode) for mode in MODES}


@pytest.fixture(params=MODES)
def swap_results(request, swap_results_by_mode):
    return swap_results_by_mode[request.param]


def test_mixed_rank_adapter_changes_the_speech(expected_samples, voxcpm_directory):
    assert not np.allclose(
        expected_samples, synthesize_samples(Synthesizer(voxcpm_directory, **CPU_OPTIONS)), atol=1e-6
    )


def test_merged_export_gives_identical_speech_in_upstream(cli, mixed_rank_run, expected_samples, tmp_path):
    cli("export", "--lora_path", mixed_rank_run, "--output_dir", tmp_path / "merged", "--format", "voxcpm")
    upstream_model = baseline_voxcpm.load_model(tmp_path / "merged", device="cpu")
    assert np.array_equal(synthesize_with_upstream(upstream_model), expected_samples)


def test_native_adapter_has_exactly_the_keys_that_upstream_expects(voxcpm_directory, native_adapter_directory):
    upstream_model = load_upstream_model_with_lora(voxcpm_directory, native_adapter_directory)
    loaded_keys, skipped_keys = upstream_model.load_lora_weights(str(native_adapter_directory))
    assert len(loaded_keys) == len(upstream_model.get_lora_state_dict())
    assert skipped_keys == []


def test_native_adapter_gives_the_same_speech_in_upstream(voxcpm_directory, native_adapter_directory, expected_samples):
    upstream_model = load_upstream_model_with_lora(voxcpm_directory, native_adapter_directory)
    upstream_model.load_lora_weights(str(native_adapter_directory))
    np.testing.assert_allclose(synthesize_with_upstream(upstream_model), expected_samples, atol=1e-6)


def test_native_adapter_gives_the_same_speech_in_synthesizer(native_adapter_directory, expected_samples):
    synthesizer = Synthesizer(lora_path=native_adapter_directory, **CPU_OPTIONS)
    np.testing.assert_allclose(synthesize_samples(synthesizer), expected_samples, atol=1e-6)


def test_load_lora_weights_changes_the_speech(swap_results):
    assert not np.array_equal(swap_results["loaded"], swap_results["base"])


def test_get_lora_state_dict_has_only_the_enabled_component(swap_results):
    assert all(".feat_decoder." in key for key in swap_results["keys"])


def test_disabling_the_adapter_restores_the_base_exactly(swap_results):
    assert np.array_equal(swap_results["disabled"], swap_results["base"])


def test_enabling_the_adapter_restores_it_exactly(swap_results):
    assert np.array_equal(swap_results["enabled"], swap_results["loaded"])


def test_reset_lora_weights_restores_the_base_exactly(swap_results):
    assert np.array_equal(swap_results["reset"], swap_results["base"])


@pytest.mark.parametrize("mode", MODES)
def test_synthesizer_compiles_only_on_request(swap_results_by_mode, mode):
    assert bool(swap_results_by_mode[mode]["graphs"]) == (mode == "compiled")

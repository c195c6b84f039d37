"""TrainingForward applies each memory plan and CUDA graphs without changing the loss or the gradients."""

from collections import Counter

import pytest
import torch
from torch.autograd.graph import save_on_cpu

from asr_ft.testing import synthetic
from asr_ft.training.arguments import ALL_LAYERS
from tests.support.constants import DEVICES
from tests.training.gradient_harness import (
    EXAMPLE_INDICES,
    GradientHarness,
    StepResult,
    assert_loss_and_gradients_close,
    use_exact_padding,
)
from tests.training.helpers import build_whisper_overrides

pytestmark = pytest.mark.slow
TILE_POSITIONS = 50


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture
def create_harness(corpus, device):
    return lambda *overrides: GradientHarness(overrides, corpus, device)


@pytest.fixture(autouse=True)
def use_small_tiles(monkeypatch):
    monkeypatch.setattr("asr_ft.training.memory_planner.TILE_POSITIONS", TILE_POSITIONS)


def count_attention_calls(harness):
    """Return a counter that tracks how often each layer runs its self-attention."""
    call_counts = Counter()
    for name in harness.spec.layer_names:
        attention = harness.model.module.get_submodule(name).self_attn
        attention.register_forward_pre_hook(lambda *_, name=name: call_counts.update([name]))
    return call_counts


@pytest.mark.parametrize("tuning", ["lora=all_linear", "lora=none"])
def test_step_on_cached_features_matches_upstream(create_harness, model, tuning, monkeypatch):
    monkeypatch.setattr("asr_ft.kernels.cross_entropy.CHUNK_POSITIONS", 7)
    harness = create_harness(*use_exact_padding(model), tuning)
    assert_loss_and_gradients_close(harness.run_optimized(), harness.run_upstream())


@pytest.mark.parametrize(
    "memory_settings", [{"checkpoint_layers": 1}, {"tile_mlp": True}, {"tile_mlp": True, "offload": True}], ids=str
)
def test_memory_plan_matches_upstream(create_harness, model, memory_settings):
    harness = create_harness(*use_exact_padding(model))
    assert_loss_and_gradients_close(harness.run_optimized(**memory_settings), harness.run_upstream())


@pytest.mark.parametrize("checkpoint_layers", [0, 1, ALL_LAYERS], ids=["none", "first", "all"])
def test_checkpointing_recomputes_exactly_the_leading_layers(create_harness, model, checkpoint_layers):
    harness = create_harness(*model)
    call_counts = count_attention_calls(harness)
    harness.run_optimized(checkpoint_layers=checkpoint_layers)
    expected = {name: 2 if index < checkpoint_layers else 1 for index, name in enumerate(harness.spec.layer_names)}
    assert call_counts == expected


def test_checkpointing_repeats_the_dropout_masks(create_harness, model):
    harness = create_harness(*model, "lora.dropout=0.3")
    torch.manual_seed(1)
    expected = harness.run_optimized(checkpoint_layers=0)
    torch.manual_seed(1)
    assert_loss_and_gradients_close(harness.run_optimized(checkpoint_layers=ALL_LAYERS), expected)


@pytest.mark.parametrize("tile_mlp", [False, True])
def test_tiling_bounds_the_length_of_mlp_inputs(create_harness, vibevoice, tile_mlp):
    harness = create_harness(f"model.path={vibevoice}")
    input_lengths = []
    for name in harness.spec.layer_names:
        projection = harness.model.module.get_submodule(name).mlp.down_proj
        projection.register_forward_pre_hook(lambda _, inputs: input_lengths.append(inputs[0].shape[1]))
    harness.run_optimized(checkpoint_layers=ALL_LAYERS, tile_mlp=tile_mlp)
    position_count = sum(harness.get_batch().sequence_lengths)
    assert position_count > TILE_POSITIONS
    assert max(input_lengths) == (TILE_POSITIONS if tile_mlp else position_count)


@pytest.mark.parametrize("offload", [False, True])
def test_offloading_stores_each_layer_input_on_the_host(create_harness, model, offload, monkeypatch):
    offloaded_inputs = []

    def record_offloading(pin_memory):
        hooks = save_on_cpu(pin_memory)

        def pack_tensor(tensor):
            source_device, host_tensor = hooks.pack_hook(tensor)
            # `checkpoint` may also save an empty placeholder.
            if host_tensor.numel():
                offloaded_inputs.append(host_tensor)
            return source_device, host_tensor

        return torch.autograd.graph.saved_tensors_hooks(pack_tensor, hooks.unpack_hook)

    monkeypatch.setattr("asr_ft.training.forward.save_on_cpu", record_offloading)
    harness = create_harness(*model)
    harness.run_optimized(checkpoint_layers=ALL_LAYERS, offload=offload)
    expected_count = len(harness.spec.layer_names) if offload else 0
    assert [tensor.device.type for tensor in offloaded_inputs] == ["cpu"] * expected_count


def test_projector_adapter_matches_upstream(create_harness, vibevoice):
    harness = create_harness(f"model.path={vibevoice}", "lora.parts.projector.target_modules=all-linear")
    trainable_names = [name for name, parameter in harness.module.named_parameters() if parameter.requires_grad]
    assert any("projector" in name for name in trainable_names)
    assert_loss_and_gradients_close(harness.run_optimized(), harness.run_upstream())


def test_batch_equals_the_sum_of_its_examples(create_harness, model):
    """With subsampled padding too, a clip's retained positions must not depend on the other clips."""
    harness = create_harness(*model)
    results = [harness.run_optimized([index]) for index in EXAMPLE_INDICES]
    expected = StepResult(sum(result.loss for result in results), sum(result.gradients for result in results))
    assert_loss_and_gradients_close(harness.run_optimized(), expected)


def test_empty_batch_contributes_nothing(create_harness, model):
    result = create_harness(*model).run_optimized([])
    assert result.loss == 0
    assert not result.gradients.any()


def test_exit_restores_the_upstream_forward(create_harness, model):
    harness = create_harness(*model)
    expected = harness.run_upstream()
    harness.run_optimized()
    assert_loss_and_gradients_close(harness.run_upstream(), expected)


def test_suspend_patches_restores_the_upstream_forward(create_harness, model):
    harness = create_harness(*model)
    expected = harness.run_upstream()
    with harness.create_forward() as forward, forward.suspend_patches():
        assert_loss_and_gradients_close(harness.run_upstream(), expected)


def test_checkpointing_continues_after_suspend_patches(create_harness, model):
    harness = create_harness(*model)
    call_counts = count_attention_calls(harness)
    with harness.create_forward(checkpoint_layers=ALL_LAYERS) as forward:
        with forward.suspend_patches():
            pass
        harness.compute_loss().backward()
    assert call_counts == dict.fromkeys(harness.spec.layer_names, 2)


@pytest.mark.gpu
def test_cuda_graphs_accumulate_gradients_over_changing_shapes(whisper, corpus):
    harness = GradientHarness(build_whisper_overrides(whisper), corpus, "cuda")

    def accumulate_gradients():
        for indices in ([0, 1], [5, 6], [1, 0], []):
            harness.compute_loss(indices).backward()
        return harness.run_backward(harness.compute_loss([4, 6]))

    with harness.create_forward(use_cuda_graphs=True) as forward:
        actual = accumulate_gradients()
    with harness.create_forward():
        expected = accumulate_gradients()
    assert len(forward.graph_runner.graphs_by_shapes) == 3
    assert_loss_and_gradients_close(actual, expected)


@pytest.mark.gpu
def test_bfloat16_kernels_match_upstream_on_long_examples(vibevoice, tmp_path):
    synthetic.write_corpus(tmp_path / "long", [200, 10, 170])
    harness = GradientHarness([f"model.path={vibevoice}"], tmp_path / "long", "cuda", torch.bfloat16)
    indices = [0, 1, 2]
    assert_loss_and_gradients_close(harness.run_optimized(indices), harness.run_upstream(indices), tolerance=0.05)

"""Each private or patched upstream API in runtime/compat.py still exists, and has the effect that asr_ft relies on."""

import ast
import importlib.util
import inspect
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from transformers import (
    AttentionInterface,
    Qwen2Config,
    Qwen2Model,
    Trainer,
    TrainingArguments,
    WhisperFeatureExtractor,
)
from transformers.models.qwen2 import modeling_qwen2

from asr_ft.runtime import compat
from asr_ft.runtime.device import is_package_available
from tests.support.subprocesses import run_python_checked

requires_voxcpm = pytest.mark.skipif(not is_package_available("voxcpm"), reason="needs the voxcpm package")


def create_module():
    return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).eval()


def create_decoder():
    config = Qwen2Config(
        vocab_size=4,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
    )
    return Qwen2Model(config)


def has_lazy_kernels_import(path):
    import_pattern = re.compile(r"^\s*(from|import) kernels\b", re.MULTILINE)
    source_code = path.read_text(encoding="utf-8")
    if not import_pattern.search(source_code):
        return False
    functions = [node for node in ast.walk(ast.parse(source_code)) if isinstance(node, ast.FunctionDef)]
    return any(import_pattern.search(ast.unparse(function)) for function in functions)


@pytest.mark.parametrize(("method_name", "expected_names"), compat.OVERRIDDEN_TRAINER_METHODS.items())
def test_overridden_trainer_method_keeps_its_leading_parameters(method_name, expected_names):
    _, *parameter_names = inspect.signature(getattr(Trainer, method_name)).parameters
    assert tuple(parameter_names[: len(expected_names)]) == expected_names


@pytest.mark.parametrize("method_name", compat.OVERRIDDEN_TRAINER_METHODS)
def test_overridden_trainer_method_is_called_by_trainer(method_name):
    assert f"self.{method_name}(" in inspect.getsource(sys.modules[Trainer.__module__])


def test_get_resumed_step_reads_the_attribute_that_trainer_sets():
    source_code = inspect.getsource(sys.modules[Trainer.__module__])
    attribute_names = re.findall(r"self\.(_\w+) = self\.state\.global_step$", source_code, re.MULTILINE)
    assert compat.get_resumed_step(SimpleNamespace(**dict.fromkeys(attribute_names, 7))) == 7


@pytest.mark.parametrize(("gpu_count", "expected_count"), [(0, 0), (4, 1)])
def test_disable_data_parallel_limits_the_gpu_count(tmp_path, gpu_count, expected_count):
    arguments = TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    arguments._n_gpu = gpu_count
    assert arguments.n_gpu == gpu_count
    compat.disable_data_parallel(arguments)
    assert arguments.n_gpu == expected_count


def test_has_avx512_bf16_returns_a_bool():
    assert isinstance(compat.has_avx512_bf16(), bool)


def test_copy_module_sharing_weights_shares_all_storage():
    module = create_module()
    duplicate = compat.copy_module_sharing_weights(module)
    expected_pointers = {key: tensor.data_ptr() for key, tensor in module.state_dict().items()}
    assert {key: tensor.data_ptr() for key, tensor in duplicate.state_dict().items()} == expected_pointers


def test_copy_module_sharing_weights_isolates_replacements():
    module = create_module()
    expected = {key: tensor.clone() for key, tensor in module.state_dict().items()}
    duplicate = compat.copy_module_sharing_weights(module)
    duplicate[0] = nn.Linear(2, 2)
    duplicate[1].weight = nn.Parameter(torch.zeros(2))
    duplicate[1].bias.data = torch.ones(2)
    duplicate[1].running_mean = torch.ones(2)
    torch.testing.assert_close(module.state_dict(), expected, rtol=0, atol=0)


def test_copy_module_with_children_replaces_children_only_in_the_copy():
    module = create_module()
    original_children = list(module)
    replacement = nn.Identity()
    duplicate = compat.copy_module_with_children(module, {"0": replacement})
    assert list(duplicate) == [replacement, original_children[1]]
    assert list(module) == original_children


def test_is_compiled_detects_module_compile():
    module = create_module()
    assert not compat.is_compiled(module)
    module.compile(backend="eager")
    assert compat.is_compiled(module)


def test_use_attention_implementation_selects_the_function_that_layers_call(monkeypatch):
    calling_modules = []

    def record_attention(module, query, *_, **__):
        calling_modules.append(module)
        return query.transpose(1, 2), None

    monkeypatch.setitem(AttentionInterface._global_mapping, "recording", record_attention)
    decoder = create_decoder()
    with compat.use_attention_implementation(decoder.config, "recording"):
        decoder(torch.tensor([[1, 2]]))
    assert calling_modules == [decoder.layers[0].self_attn]


def test_use_attention_implementation_restores_the_previous_one():
    decoder = create_decoder()
    decoder.set_attn_implementation("eager")
    with compat.use_attention_implementation(decoder.config, "sdpa"):
        assert compat.get_attention_implementation(decoder.config) == "sdpa"
    assert compat.get_attention_implementation(decoder.config) == "eager"


def test_get_rotary_function_finds_the_function_that_qwen2_calls():
    assert compat.get_rotary_function(modeling_qwen2.Qwen2Attention) is modeling_qwen2.apply_rotary_pos_emb


def test_copied_forward_refers_to_the_replaced_rotary_function():
    forward = compat.copy_forward_with_rotary_function(modeling_qwen2.Qwen2Attention, max)
    assert max in inspect.getclosurevars(forward).globals.values()


def test_compute_whisper_log_mels_matches_the_public_call():
    extractor = WhisperFeatureExtractor(chunk_length=1)
    waveforms = np.random.default_rng(0).uniform(-1, 1, (2, extractor.n_samples)).astype(np.float32)
    expected = extractor(waveforms, sampling_rate=extractor.sampling_rate, return_tensors="np").input_features
    np.testing.assert_array_equal(compat.compute_whisper_log_mels(extractor, waveforms, "cpu"), expected)


def test_whisper_english_normalizer_normalizes_text():
    normalizer = compat.import_whisper_english_normalizer().EnglishTextNormalizer({})
    assert normalizer("Twenty-one dollars, Mr. Smith!") == "$21 mister smith"


def test_whisper_english_normalizer_imports_no_model_library():
    source_code = inspect.getsource(compat.import_whisper_english_normalizer())
    assert not re.search(r"^\s*(from|import) (\.|torch|transformers)", source_code, re.MULTILINE)


def test_import_bitsandbytes_hides_the_kernels_package_during_the_import(tmp_path, monkeypatch):
    (tmp_path / "bitsandbytes.py").write_text("import kernels\nhas_get_kernel = hasattr(kernels, 'get_kernel')")
    monkeypatch.syspath_prepend(tmp_path)
    kernels_module = SimpleNamespace(get_kernel=None)
    monkeypatch.setitem(sys.modules, "kernels", kernels_module)
    # `setitem` makes monkeypatch remove the mock module afterward, even if the real one was not imported.
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    monkeypatch.delitem(sys.modules, "bitsandbytes")
    compat.import_bitsandbytes()
    assert not sys.modules["bitsandbytes"].has_get_kernel
    assert sys.modules["kernels"] is kernels_module


def test_skip_bitsandbytes_dispatch_hides_bitsandbytes_only_inside_the_context(monkeypatch):
    from peft.tuners.lora import model

    monkeypatch.delitem(sys.modules, "bitsandbytes", raising=False)
    predicates = (model.is_bnb_available, model.is_bnb_4bit_available)
    with compat.skip_bitsandbytes_dispatch():
        assert not model.is_bnb_available() and not model.is_bnb_4bit_available()
    assert (model.is_bnb_available, model.is_bnb_4bit_available) == predicates


@pytest.mark.slow
def test_import_transformers_modeling_defers_scipy_until_a_loss_calls_it():
    script = """
import sys
from asr_ft.runtime.compat import import_transformers_modeling

import_transformers_modeling()
from transformers.loss.loss_for_object_detection import linear_sum_assignment

print("scipy.optimize" in sys.modules, linear_sum_assignment([[1, 0], [0, 1]])[1].tolist())
"""
    assert run_python_checked("-c", script) == "False [1, 0]\n"


@pytest.mark.skipif(not is_package_available("bitsandbytes"), reason="needs bitsandbytes")
def test_bitsandbytes_imports_kernels_lazily_only_for_mps():
    """An import inside a function runs after `import_bitsandbytes` has removed its stub, so it is not blocked."""
    (package_directory,) = importlib.util.find_spec("bitsandbytes").submodule_search_locations
    backend_names = {
        path.parent.name for path in Path(package_directory).rglob("*.py") if has_lazy_kernels_import(path)
    }
    assert backend_names <= {"mps"}


@requires_voxcpm
@pytest.mark.parametrize("module_name", ["voxcpm.model.voxcpm", "voxcpm.model.voxcpm2", "voxcpm.modules.audiovae"])
def test_import_voxcpm_loads_the_submodules_that_need_its_patches(module_name):
    compat.import_voxcpm()
    assert module_name in sys.modules


@requires_voxcpm
@pytest.mark.parametrize("module_name", ["torchaudio", "librosa"])
def test_import_voxcpm_removes_its_module_stubs(module_name):
    compat.import_voxcpm()
    assert module_name not in sys.modules or hasattr(sys.modules[module_name], "__file__")


@requires_voxcpm
def test_import_voxcpm_removes_its_torchscript_stub():
    compat.import_voxcpm()
    assert not hasattr(torch.jit, "script") or torch.jit.script.__module__ != compat.__name__

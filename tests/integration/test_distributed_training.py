"""Training on several ranks, with DDP or FSDP, matches training in one process."""

import os
import shutil
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import asr_ft.cli
from asr_ft import Transcriber
from tests.support import forked_cli
from tests.support.subprocesses import run_python_checked
from tests.training.gradient_harness import (
    EXAMPLE_INDICES,
    GradientHarness,
    StepResult,
    assert_loss_and_gradients_close,
)
from tests.training.helpers import DETERMINISTIC_RUN, SHORT_RUN, load_adapter_config, load_history_values, load_weights

pytestmark = pytest.mark.slow
WORLD_SIZE = 2


def test_split_batches_match_one_batch(cli, model, corpus, tmp_path):
    """A step's batch is split across two ranks, and across two rounds of gradient accumulation."""
    # With seven examples and six per step, one rank has no example in the last step of an epoch.
    command = ["train", *model, f"data.dir={corpus}", *DETERMINISTIC_RUN, f"data.cache_dir={tmp_path / 'cache'}"]
    command += ["trainer.optim=sgd", "trainer.learning_rate=0.1", "trainer.max_grad_norm=0"]
    half_batch_command = [*command, "trainer.per_device_train_batch_size=3"]
    forked_cli.assert_distributed_succeeds(*half_batch_command, f"output_dir={tmp_path / 'ddp'}")
    cli(*half_batch_command, "trainer.gradient_accumulation_steps=2", f"output_dir={tmp_path / 'accumulated'}")
    cli(*command, "trainer.per_device_train_batch_size=6", f"output_dir={tmp_path / 'baseline'}")
    expected_weights = load_weights(tmp_path / "baseline")
    expected_losses = load_history_values(tmp_path / "baseline")
    assert all(weight.any() for weight in expected_weights.values())
    for name in ("ddp", "accumulated"):
        assert load_history_values(tmp_path / name) == pytest.approx(expected_losses, rel=1e-5)
        torch.testing.assert_close(load_weights(tmp_path / name), expected_weights, rtol=1e-3, atol=1e-6)


@pytest.mark.xdist_group("torchrun-sweep")
class TestSweepUnderTorchrun:
    @pytest.fixture(scope="class")
    @classmethod
    def sweep_directory(cls, tmp_path_factory):
        return tmp_path_factory.mktemp("sweep")

    @pytest.fixture(scope="class")
    @classmethod
    def output(cls, vibevoice, corpus, sweep_directory):
        overrides = [f"model.path={vibevoice}", f"data.dir={corpus}", f"data.eval_dir={corpus / '0.json'}"]
        overrides += [f"output_dir={sweep_directory}", *DETERMINISTIC_RUN, "trainer.max_steps=1"]
        return run_python_checked("train.py", "lora.r=2,4", "-m", *overrides, processes=WORLD_SIZE)

    def test_each_job_prints_its_scores_once(self, output):
        assert output.count("tuned") == 2

    def test_output_ends_with_the_sweep_report(self, output, sweep_directory):
        assert output.endswith(f"{sweep_directory / 'sweep.html'}\n")

    @pytest.mark.usefixtures("output")
    @pytest.mark.parametrize(("directory_name", "expected_rank"), [("0-lora.r=2", 2), ("1-lora.r=4", 4)])
    def test_each_job_has_a_separate_directory(self, sweep_directory, directory_name, expected_rank):
        assert load_adapter_config(sweep_directory / directory_name)["r"] == expected_rank


def disable_report_timeout():
    """Exit without waiting for rank 0's error report. Without torchrun, nothing would end that wait early."""
    asr_ft.cli.RANK_ZERO_REPORT_TIMEOUT_S = 0


def test_invalid_audio_fails_every_rank_with_a_message(vibevoice, corpus, tmp_path):
    data_directory = shutil.copytree(corpus, tmp_path / "data")
    (data_directory / "1.wav").write_bytes(b"no audio")
    command = ["train", f"model.path={vibevoice}", f"data.dir={data_directory}", *DETERMINISTIC_RUN]
    results = forked_cli.run_distributed(*command, setup_hooks=(None, disable_report_timeout))
    assert "1.wav: cannot be read as audio" in results[0].output
    assert [result.code for result in results] == [1, 1]


def list_fsdp_units(harness):
    """Return accelerate's units: each layer, the LM head with the final norm or the tied embedding, and the root."""
    model = harness.model
    layers = [model.module.get_submodule(name) for name in harness.spec.layer_names]
    head_companion = model.language_model.norm if harness.is_vibevoice else model.module.get_input_embeddings()
    return [*layers, [head_companion, model.get_lm_head()], harness.module]


def compare_sharded_gradients(rank, overrides, corpus, directory):
    dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=WORLD_SIZE)
    harness = GradientHarness([*overrides, "lora.target_modules=all-linear"], corpus)
    expected = harness.run_optimized()
    mesh = init_device_mesh("cpu", (WORLD_SIZE,))
    with harness.create_forward(checkpoint_layers=1):
        for unit in list_fsdp_units(harness):
            fully_shard(unit, mesh=mesh)
        loss = harness.compute_loss(EXAMPLE_INDICES[rank::WORLD_SIZE])
        (WORLD_SIZE * loss).backward()
    total_loss = loss.detach()
    dist.all_reduce(total_loss)
    parameters = [parameter for parameter in harness.module.parameters() if parameter.requires_grad]
    gradients = torch.cat([parameter.grad.full_tensor().flatten() for parameter in parameters])
    assert_loss_and_gradients_close(StepResult(total_loss.item(), gradients), expected)
    dist.destroy_process_group()


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, FSDP is tested through the Trainer")
def test_sharded_weights_give_the_unsharded_gradients(model, corpus, tmp_path, monkeypatch):
    """accelerate supports FSDP only on GPUs, so this test calls `fully_shard` directly."""
    # If this test starts the fork server, the server finds its preloaded modules through PYTHONPATH.
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    torch.multiprocessing.start_processes(
        compare_sharded_gradients, (model, corpus, tmp_path), nprocs=WORLD_SIZE, start_method="forkserver"
    )


@pytest.mark.gpu
@pytest.mark.parametrize("tuning", ["lora=all_linear", "lora=none"])
def test_fsdp_run_matches_an_unsharded_run(cli, model, tuning, corpus, tmp_path):
    overrides = [*model, tuning, f"data.dir={corpus}", *SHORT_RUN]
    cli("train", *overrides, f"output_dir={tmp_path / 'baseline'}", "trainer.per_device_train_batch_size=8")
    rank_count = torch.cuda.device_count() if torch.cuda.device_count() in (2, 4, 8) else 1
    overrides += ["trainer=fsdp", f"trainer.per_device_train_batch_size={8 // rank_count}"]
    run_python_checked("train.py", *overrides, f"output_dir={tmp_path / 'fsdp'}", processes=rank_count)
    expected_losses = load_history_values(tmp_path / "baseline")
    assert load_history_values(tmp_path / "fsdp") == pytest.approx(expected_losses, rel=0.01)
    assert Transcriber(lora_path=tmp_path / "fsdp").transcribe(corpus / "0.wav").known_duration_s == 1


@pytest.mark.gpu
class TestAgainstFloat32OnCuda:
    @pytest.fixture
    def overrides(self, model, corpus):
        return [*model, f"data.dir={corpus}", *SHORT_RUN, "trainer.learning_rate=3e-3", "trainer.num_train_epochs=4"]

    @pytest.fixture
    def float32_losses(self, cli, overrides, tmp_path):
        cli("train", *overrides, "model.precision=float32", f"output_dir={tmp_path / 'float32'}")
        return load_history_values(tmp_path / "float32")

    def test_ddp_has_the_same_losses(self, overrides, float32_losses, tmp_path):
        # NCCL needs a separate GPU for each rank, whereas gloo lets two ranks share one.
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": "0", "ACCELERATE_BYPASS_DEVICE_MAP": "true"}
        overrides += ["trainer.ddp_backend=gloo", "trainer.per_device_train_batch_size=4"]
        overrides += [f"output_dir={tmp_path / 'ddp'}"]
        run_python_checked("train.py", *overrides, processes=WORLD_SIZE, env=environment)
        assert load_history_values(tmp_path / "ddp") == pytest.approx(float32_losses, rel=0.01)

    def test_float16_descends_from_the_same_loss(self, cli, overrides, float32_losses, tmp_path):
        cli("train", *overrides, "model.precision=float16", f"output_dir={tmp_path / 'float16'}")
        losses = load_history_values(tmp_path / "float16")
        # Only the first loss is comparable, because the gradient scaler may skip steps until its scale is stable.
        assert losses[0] == pytest.approx(float32_losses[0], rel=0.01)
        assert losses[-1] < losses[0]

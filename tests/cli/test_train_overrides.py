"""Validation of the overrides of `asr-ft train`."""

import pytest

from tests.support.subprocesses import run_python_checked


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("lora.rank=4", "lora.rank: no such key. Did you mean lora.r?"),
        ("+lora.rank=4", "lora.rank: no such key"),
        ("data.directory=x", "data.directory: no such key"),
        ("lora.r=four", "lora.r: Value 'four'"),
        ("lora.r=0", "lora.r=0: must be a number above 0"),
        ("lora.dropout=1", "lora.dropout=1.0"),
        ("lora.r=4,8", "Add -m"),
        ("lora.r", "Write key=value"),
        ("model=wisper", "Did you mean whisper?"),
        ("model.precision=bf16", "model.precision=bf16 is unknown"),
        ("lora.target_modules=[q_proj,v_prj]", "v_prj matches no module"),
        ("lora.parts.encoder.r=4", "lora.parts.encoder"),
        ("trainer.learnin_rate=1", "Did you mean learning_rate?"),
        ("trainer.learning_rate=fast", "trainer.learning_rate=fast"),
        ("trainer.per_device_train_batch_size=0", "above 0"),
        ("trainer.lr_scheduler_type=cosin", "cosin"),
        ("trainer.eval_strategy=epoch", "Set data.eval_dir"),
        ("trainer.metric_for_best_model=wer", "needs held-out data"),
        ("trainer.report_to=wanb", "Did you mean wandb?"),
        ("trainer=fsdp", "under torchrun"),
        ("data.dir=null", "data.dir is not set"),
        ("data.dir=nowhere", "nowhere: no such file or directory"),
        ("model=whisper", "Add model=vibevoice_asr"),
        ("memory.limit_gb=0.5", "Alternatives"),
    ],
)
def test_train_rejects_an_invalid_override_before_creating_the_run_directory(
    cli, override, expected_message, vibevoice, corpus, tmp_path
):
    run_directory = tmp_path / "run"
    path_overrides = [f"model.path={vibevoice}", f"data.dir={corpus}", f"output_dir={run_directory}"]
    stderr = cli("train", *path_overrides, override, fails=True)
    assert expected_message in stderr.splitlines()[-1]
    assert not run_directory.exists()


@pytest.mark.slow
def test_train_prints_the_config_without_importing_torch():
    source = (
        "import sys; from asr_ft.cli import main; main(['train', '--cfg', 'job']); assert 'torch' not in sys.modules"
    )
    assert "path: microsoft/VibeVoice-ASR-HF" in run_python_checked("-c", source)

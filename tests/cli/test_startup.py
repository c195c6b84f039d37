"""The modules that `asr-ft transcribe` must not import, and its exit without interpreter finalization."""

import json

import peft
import pytest
from transformers import WhisperForConditionalGeneration

from tests.support.subprocesses import run_python

pytestmark = pytest.mark.slow

UNUSED_MODULES = {
    "asr_ft.evaluation",
    "asr_ft.serving",
    "asr_ft.training",
    "bitsandbytes",
    "hydra",
    "pandas",
    "pyarrow",
    "scipy",
    "sklearn",
    "transformers.trainer",
}
LIST_MODULES_SCRIPT = """
import json, sys
from asr_ft.cli import main

exit_code = main()
print(json.dumps(list(sys.modules)))
sys.exit(exit_code)
"""
EXIT_SCRIPT = """
import atexit, sys
from asr_ft.runtime.process import run_without_finalization

class Finalized:
    def __del__(self):
        print("finalized")

def run_command():
    atexit.register(print, "handler")
    print("output")
    return 3 // int(sys.argv[1])

instance = Finalized()
sys.exit(run_without_finalization(run_command))
"""


def list_imported_modules(whisper, corpus, *options):
    """Transcribe a clip in a new interpreter, and return the names of its imported modules."""
    inputs = ["--base_model", whisper, "--audio_file", corpus / "0.wav", "--max_new_tokens", "4"]
    result = run_python("-c", LIST_MODULES_SCRIPT, "transcribe", *inputs, *options)
    assert "Traceback" not in result.stderr and "nanobind" not in result.stderr, result.stderr
    modules = set(json.loads(result.stdout.splitlines()[-1]))
    assert "asr_ft.models.whisper.runner" in modules, result.stderr
    return modules


def test_transcribe_imports_no_unused_module(whisper, corpus):
    assert list_imported_modules(whisper, corpus) & {*UNUSED_MODULES, "peft"} == set()


def test_transcribe_with_an_adapter_imports_no_unused_module(whisper, corpus, tmp_path):
    base_model = WhisperForConditionalGeneration.from_pretrained(whisper)
    peft.get_peft_model(base_model, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path)
    assert list_imported_modules(whisper, corpus, "--lora_path", tmp_path) & UNUSED_MODULES == set()


def test_run_without_finalization_keeps_the_exit_code_the_output_and_the_handlers():
    result = run_python("-c", EXIT_SCRIPT, 1)
    assert (result.returncode, result.stdout.split()) == (3, ["output", "handler"])


def test_run_without_finalization_exits_normally_after_an_exception():
    result = run_python("-c", EXIT_SCRIPT, 0)
    assert (result.returncode, result.stdout.split()) == (1, ["output", "handler", "finalized"])

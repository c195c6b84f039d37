"""Compare asr_ft with upstream baselines. Tables go to standard error, and JSON to standard output."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from bench import commands, data, deployment, draft_replay, serving, speech, training, vibevoice_decoding, whisper_steps
from bench.harness import run_in_subprocess
from bench.runner import append_record
from bench.tables import format_table

# Each function takes a work directory and the parsed options, and returns an iterable of result rows.
CASES = {
    "vibevoice": training.benchmark_vibevoice,
    "vibevoice-hour": training.benchmark_vibevoice_hour,
    "whisper-clips": training.benchmark_whisper_clips,
    "whisper-windows": training.benchmark_whisper_windows,
    "voxcpm": training.benchmark_voxcpm,
    "data-check": data.benchmark_data_check,
    "data-manifest": data.benchmark_data_manifest,
    "data-window": data.benchmark_data_window,
    "vibevoice-decoding": vibevoice_decoding.benchmark_vibevoice_decoding,
    "vibevoice-drafts": draft_replay.benchmark_vibevoice_drafts,
    "vibevoice-export": deployment.benchmark_vibevoice_export,
    "whisper-swap": deployment.benchmark_whisper_swap,
    "whisper-steps": whisper_steps.benchmark_whisper_steps,
    "whisper-training": speech.benchmark_whisper_training,
    "whisper-decoding": speech.benchmark_whisper_decoding,
    "whisper-hotwords": speech.benchmark_whisper_hotwords,
    "whisper-padding": speech.benchmark_whisper_padding,
    "whisper-ranks": speech.benchmark_whisper_ranks,
    "whisper-long": deployment.benchmark_whisper_long,
    "whisper-hours": deployment.benchmark_whisper_hours,
    "server-latency": serving.benchmark_server_latency,
    "command-transcribe": commands.benchmark_command_transcribe,
    "command-prepare": commands.benchmark_command_prepare,
}
REQUIRED_OPTIONS = {
    "vibevoice-drafts": ["vocabulary", "test"],
    "whisper-swap": ["lora_path"],
    "whisper-training": ["train", "test"],
    "whisper-decoding": ["test"],
    "whisper-hotwords": ["test"],
    "whisper-padding": ["test"],
    "whisper-ranks": ["train", "dev", "test"],
    "whisper-long": ["test"],
    "whisper-hours": ["test"],
    "server-latency": ["audio"],
    "command-transcribe": ["audio"],
    "command-prepare": ["train"],
}


def describe_machine():
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{torch.get_num_threads()} CPU threads"
    return f"{device}, torch {torch.__version__}, transformers {transformers.__version__}"


def parse_arguments():
    epilog = "\n".join(f"  {name:<20}{function.__doc__}" for name, function in CASES.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=CASES, metavar="CASE")
    parser.add_argument("--toy", action="store_true", help="use tiny models and corpora, as a smoke test")
    parser.add_argument("--work_dir", type=Path, help="for temporary checkpoints and audio; the 7B model needs 20 GB")
    parser.add_argument("--checkpoint_dir", type=Path, help="keep the random checkpoints here for later runs")
    parser.add_argument("--output", type=Path, help="append each row to this JSON Lines file as it is measured")
    parser.add_argument(
        "--dropout", type=float, default=0.0, help="lora.dropout of asr_ft in `vibevoice`; the baselines use 0.05"
    )
    parser.add_argument(
        "--passes", type=Path, nargs="+", default=[], help="`vibevoice-drafts` writes it for `vibevoice-decoding`"
    )
    parser.add_argument("--model", default="openai/whisper-tiny", help="the Whisper model for the cases on real speech")
    parser.add_argument("--lora_path", type=Path, help="an adapter for the cases that decode with Whisper")
    parser.add_argument("--train", type=Path, help="the training set")
    parser.add_argument("--dev", type=Path, help="the development set")
    parser.add_argument("--test", type=Path, help="the test set")
    parser.add_argument("--audio", type=Path, help="a long recording")
    parser.add_argument("--vocabulary", type=Path, help="Qwen's vocabulary as a .tiktoken file, for `vibevoice-drafts`")
    parser.add_argument("--draft_model", help="the Whisper model whose transcript `vibevoice-drafts` uses as a draft")
    parser.add_argument("--language", default="en")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    for name in options.cases:
        missing_flags = [f"--{option}" for option in REQUIRED_OPTIONS.get(name, []) if not getattr(options, option)]
        if missing_flags:
            parser.error(f"{name} needs {' and '.join(missing_flags)}")
    return options


def run_case(name, work_directory, options):
    """Return the rows of the case `name`. Each row is appended to --output as soon as it is measured."""
    rows = []
    for row in CASES[name](work_directory, options):
        rows.append(row)
        if options.output:
            append_record(options.output, {"case": name} | row)
    return rows


def main():
    options = parse_arguments()
    results = {"machine": run_in_subprocess(describe_machine)}
    if options.output:
        append_record(options.output, results)
    with tempfile.TemporaryDirectory(dir=options.work_dir) as work_directory:
        options.checkpoint_dir = options.checkpoint_dir or Path(work_directory)
        for name in options.cases:
            results[name] = run_case(name, Path(work_directory), options)
            print(f"\n{name} on {results['machine']}\n{format_table(results[name])}\n", file=sys.stderr, flush=True)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()

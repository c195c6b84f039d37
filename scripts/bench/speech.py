"""Benchmarks that compare accuracy as well as speed, and therefore need real speech and pretrained weights."""

import statistics
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from asr_ft import Recording, Segment
from asr_ft.data.readers import read_recordings
from asr_ft.export.exporter import export_model
from asr_ft.scoring.scores import compute_scores
from bench import baseline_whisper
from bench.harness import (
    BASELINE_ADAPTER_OVERRIDES,
    add_speedups,
    load_transcriber,
    run_in_subprocess,
    train_with_asr_ft,
)

EPOCH_COUNT = 2
LANGUAGE_DETECTION_CLIP_COUNT = 25


def benchmark_whisper_training(work_directory, options):
    """Train on --train with each of --seeds. transformers transcribes --test with the merged models of both sides."""
    train_recordings = read_recordings([options.train])
    test_recordings = read_recordings([options.test])
    rows = []
    for seed in options.seeds:
        model_directories = {side: work_directory / f"{side}-{seed}" for side in ("stock", "ours")}
        run_directory = work_directory / f"run-{seed}"
        overrides = [*_build_training_overrides(options), *BASELINE_ADAPTER_OVERRIDES, f"trainer.seed={seed}"]
        results = {
            "stock": run_in_subprocess(
                baseline_whisper.train,
                options.model,
                train_recordings,
                model_directories["stock"],
                options.language,
                should_merge=True,
                num_train_epochs=EPOCH_COUNT,
                seed=seed,
            ),
            "ours": run_in_subprocess(train_with_asr_ft, run_directory, *overrides),
        }
        run_in_subprocess(export_model, model_directories["ours"], lora_path=run_directory)
        for side, directory in model_directories.items():
            texts = run_in_subprocess(baseline_whisper.transcribe, directory, test_recordings, options.language)
            error_rates = _compute_error_percentages(test_recordings, texts)
            rows.append({"side": side, "seed": seed, "seconds": results[side]["seconds"], **error_rates})
    return [*rows, *add_speedups(_average_over_seeds(rows, side) for side in ("stock", "ours"))]


def benchmark_whisper_ranks(work_directory, options):
    """Train on --train with four LoRA ranks and with full fine-tuning, and score each model on --dev and --test."""
    splits = {"dev": read_recordings([options.dev]), "test": read_recordings([options.test])}
    overrides_by_side = {"base": None, "q and v, rank 32": BASELINE_ADAPTER_OVERRIDES, "full": ["recipes=whisper_full"]}
    overrides_by_side |= {f"rank {rank}": [f"lora.r={rank}"] for rank in (4, 8, 16, 32)}
    rows = []
    for side, overrides in overrides_by_side.items():
        row = {"side": side}
        run_directory = None
        if overrides is not None:
            run_directory = work_directory / side
            cost = run_in_subprocess(train_with_asr_ft, run_directory, *_build_training_overrides(options), *overrides)
            size_bytes = sum(path.stat().st_size for path in run_directory.glob("*.safetensors"))
            row |= {"seconds": cost["seconds"], "peak_gb": cost["peak_gb"], "size_mb": size_bytes / 1e6}
        for split, references in splits.items():
            result = run_in_subprocess(_measure_decoding, options.model, references, options.language, run_directory)
            row[f"{split}_wer_%"] = 100 * compute_scores(references, result["hypotheses"]).get_rates()["wer"]
        print(row, file=sys.stderr)
        rows.append(row)
    return rows


def benchmark_whisper_decoding(work_directory, options):
    """Transcribe --test. The baseline is faster-whisper in int8, on the ct2 export of the same model."""
    references = read_recordings([options.test])
    ct2_directory = work_directory / "ct2"
    run_in_subprocess(export_model, ct2_directory, options.model, options.lora_path, format="ct2")
    results = {
        "faster-whisper int8": run_in_subprocess(
            baseline_whisper.measure_faster_whisper_clips, ct2_directory, references, options.language
        ),
        "ours": run_in_subprocess(_measure_decoding, options.model, references, options.language, options.lora_path),
    }
    return add_speedups(
        {"side": side, "seconds": result["seconds"], **_compute_error_percentages(references, result["texts"])}
        for side, result in results.items()
    )


def benchmark_whisper_hotwords(work_directory, options):
    """Transcribe --test without and with the hotword lists of its labels."""
    references = read_recordings([options.test])
    unbiased_recordings = [replace(reference, context=()) for reference in references]
    rows = []
    for lists, recordings in {"no": unbiased_recordings, "yes": references}.items():
        result = run_in_subprocess(_measure_decoding, options.model, recordings, options.language, options.lora_path)
        rates = compute_scores(references, result["hypotheses"]).get_rates()
        rows.append({"lists": lists, "seconds": result["seconds"]} | {f"{name}_%": 100 * rates[name] for name in rates})
    return add_speedups(rows)


def benchmark_whisper_padding(work_directory, options):
    """Transcribe --test with exact and with subsampled padding, and compare language detection on a subset."""
    references = read_recordings([options.test])
    subset = references[:: max(1, len(references) // LANGUAGE_DETECTION_CLIP_COUNT)]
    languages = {}
    end_times_s = {}
    rows = []
    for padding in ("exact", "thinned"):
        result = run_in_subprocess(_measure_decoding, options.model, references, options.language, padding=padding)
        subset_result = run_in_subprocess(_measure_decoding, options.model, subset, language=None, padding=padding)
        languages[padding] = [hypothesis.language for hypothesis in subset_result["hypotheses"]]
        end_times_s[padding] = np.array([_get_end_time_s(hypothesis) for hypothesis in result["hypotheses"]])
        rows.append(
            {
                "padding": padding,
                "seconds": result["seconds"],
                **_compute_error_percentages(references, result["texts"]),
                "same_language_%": 100 * np.mean(np.equal(languages[padding], languages["exact"])),
                "end_time_gap_s": np.mean(np.abs(end_times_s[padding] - end_times_s["exact"])),
            }
        )
    return add_speedups(rows)


def _build_training_overrides(options):
    return [
        "model=whisper",
        f"model.path={options.model}",
        f"model.language={options.language}",
        f"data.dir={options.train}",
        f"trainer.num_train_epochs={EPOCH_COUNT}",
    ]


def _measure_decoding(model_path, recordings, language, lora_path=None, padding="thinned"):
    """Transcribe `recordings` with asr_ft. The time excludes loading the model."""
    transcriber = load_transcriber(model_path, lora_path, language=language, padding=padding)
    start_time = time.perf_counter()
    hypotheses = transcriber.transcribe_many(recordings)
    elapsed_s = time.perf_counter() - start_time
    return {"seconds": elapsed_s, "hypotheses": hypotheses, "texts": [hypothesis.text for hypothesis in hypotheses]}


def _compute_error_percentages(references, texts):
    hypotheses = [Recording(Path(), (Segment(text),)) for text in texts]
    rates = compute_scores(references, hypotheses, "basic").get_rates()
    return {f"{metric}_%": 100 * rates[metric] for metric in ("wer", "cer")}


def _average_over_seeds(rows, side):
    """Return a row with the mean of every measured column over the `rows` of `side`."""
    side_rows = [row for row in rows if row["side"] == side]
    columns = [column for column in side_rows[0] if column not in ("side", "seed")]
    means = {column: statistics.mean(row[column] for row in side_rows) for column in columns}
    return {"side": side, "seed": "mean", **means}


def _get_end_time_s(recording):
    return max((segment.end_s for segment in recording.segments), default=0.0)

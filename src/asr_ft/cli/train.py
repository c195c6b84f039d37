"""Fine-tune a model on labeled recordings."""

import atexit
import gc
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from asr_ft.cli.console import format_score_table, format_table, is_main_process
from asr_ft.scoring.metrics import METRIC_DISPLAY_NAMES

if TYPE_CHECKING:
    from asr_ft.training.run import RunResult
    from asr_ft.training.sweep_ranking import SweepRanking


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides, such as model=whisper data.dir=./calls"
    )
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over lists such as lora.r=4,8,16")
    parser.add_argument("--config-dir", type=Path, metavar="DIR", help="a directory with custom recipes/ or model/")
    parser.add_argument("--cfg", choices=["job"], help="print the resolved config and exit")


def run_command(arguments: Namespace) -> None:
    from asr_ft.config.compose import compose_jobs
    from asr_ft.config.serialization import format_config_yaml

    jobs = compose_jobs(arguments.overrides, arguments.config_dir, arguments.multirun)
    if arguments.cfg:
        print("---\n".join(format_config_yaml(job.config) for job in jobs), end="")
        return
    from asr_ft.training.sweep import run_jobs
    from asr_ft.training.sweep_ranking import rank_sweep_runs

    # The imported libraries hold millions of objects, which would make each garbage collection take half a second.
    gc.freeze()
    # Triton would report its frozen objects as leaks.
    atexit.register(gc.unfreeze)
    results = []
    for result in run_jobs(jobs):
        results.append(result)
        if is_main_process():
            _print_run_result(result)
    if len(jobs) > 1 and is_main_process():
        print(_format_ranking_table(rank_sweep_runs(jobs, results)))


def _print_run_result(result: RunResult) -> None:
    """Print the scores of `result`. The run directory is the last line, so that scripts can read it."""
    metrics = result.metrics
    if "eval" in metrics:
        print(format_score_table(metrics["eval"]))
    if "general" in metrics:
        print(f"Out-of-domain set (eval.general_dir):\n{format_score_table(metrics['general'])}")
    if losses := metrics.get("eval_loss"):
        print("Held-out loss:", ", ".join(f"{model} {loss:.4f}" for model, loss in losses.items()))
    print(result.directory, flush=True)


def _format_ranking_table(ranking: SweepRanking) -> str:
    """Format one row per run of the sweep and one for the base model, followed by the path of the report."""
    score_format = ".4f" if ranking.metric == "loss" else ".2%"
    rows = [["", METRIC_DISPLAY_NAMES.get(ranking.metric, ranking.metric), "weights", "seconds"]]
    for run in ranking.rows:
        score = format(run["score"], score_format)
        rows.append([" ".join(run["swept"]), score, f"{run['trainable_parameters']:,}", f"{run['seconds']:.0f}"])
    if ranking.base_score is not None:
        rows.append(["base", format(ranking.base_score, score_format), "", ""])
    return f"\n{format_table(rows)}\n{ranking.report_path}"

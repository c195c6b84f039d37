"""Validate labeled recordings, and print a summary of the corpus."""

import json
import math
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from asr_ft.cli.data_options import add_label_arguments
from asr_ft.errors import UserError, format_bullet_list

if TYPE_CHECKING:
    from asr_ft.data.issues import ValidationIssue

HISTOGRAM_WIDTH = 40


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", nargs="+", metavar="DATA", help="directories, files or Hub datasets, as in data.dir")
    parser.add_argument("--eval_dir", nargs="+", default=[], metavar="DATA", help="held-out data, to detect leaks")
    add_label_arguments(parser)
    parser.add_argument(
        "--base_model", "--model_path", help="also check the labels against this model, such as Whisper's token limit"
    )
    parser.add_argument("--json", action="store_true", help="print the summary and every issue as JSON")


def run_command(arguments: Namespace) -> None:
    from asr_ft.config.schema import DataConfig
    from asr_ft.data.corpus import read_corpus, remove_leaked_recordings, validate_corpus
    from asr_ft.data.issues import filter_errors, group_issues
    from asr_ft.data.summary import summarize_corpus

    data_config = DataConfig(
        arguments.data, arguments.eval_dir, label_suffix=arguments.label_suffix, audio_root=arguments.audio_root
    )
    corpus = read_corpus(data_config, include_all_splits=True)
    if arguments.base_model:
        from asr_ft.models.checkpoint import PretrainedFiles
        from asr_ft.models.registry import create_label_validator

        corpus = validate_corpus(corpus, create_label_validator(PretrainedFiles(arguments.base_model)))
    else:
        corpus = validate_corpus(corpus)
    issues = remove_leaked_recordings(corpus).issues
    summary = summarize_corpus(corpus.train, corpus.held_out, issues)
    if arguments.json:
        print(json.dumps(summary, ensure_ascii=False, indent=2))
    else:
        print(_format_summary(summary))
        for title, issue_group in group_issues(issues).items():
            print(f"\n{title}:{_format_issue_group(issue_group)}")
    if error_count := len(filter_errors(issues)):
        noun = "error" if error_count == 1 else "errors"
        raise UserError(f"The data has {error_count} {noun}.")


def _format_issue_group(issues: Sequence[ValidationIssue]) -> str:
    """Format `issues` of one kind as indented lines. Errors are never truncated, because each must be fixed."""
    lines = [str(issue) for issue in issues]
    if issues[0].severity == "error":
        return "".join(f"\n  {line}" for line in lines)
    return format_bullet_list(lines)


def _format_summary(summary: Mapping[str, Any]) -> str:
    """Format the totals of the corpus and of each split, followed by a histogram of the durations."""
    lines = [_format_totals(summary)]
    for split in ("train", "held_out"):
        if split in summary:
            lines.append(f"  {split.replace('_', ' ')}: {_format_totals(summary[split])}")
    return "\n".join([*lines, *_format_histogram(summary["lengths"])])


def _format_totals(totals: Mapping[str, Any]) -> str:
    return (
        f"{totals['recordings']:,} recordings, {totals['segments']:,} segments, "
        f"{totals['seconds'] / 3600:.2f} hours, {totals['speakers']:,} speakers"
    )


def _format_histogram(buckets: Sequence[Mapping[str, Any]]) -> list[str]:
    max_count = max((bucket["recordings"] for bucket in buckets), default=0)
    lines = []
    for bucket in buckets:
        label = f"{bucket['from_s']} to {bucket['to_s']} s" if bucket["to_s"] else f"over {bucket['from_s']} s"
        bar = "#" * math.ceil(HISTOGRAM_WIDTH * bucket["recordings"] / max_count)
        lines.append(f"{label:>16} {bucket['recordings']:>9,} {bar}".rstrip())
    return lines

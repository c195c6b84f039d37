"""Score hypothesis transcripts against references, without audio or a model."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from asr_ft.cli.console import format_score_table
from asr_ft.cli.data_options import add_label_arguments, get_label_options
from asr_ft.config.schema import NORMALIZATIONS
from asr_ft.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--ref", required=True, nargs="+", metavar="DATA", help="references, in any format of data.dir")
    parser.add_argument("--hyp", required=True, nargs="+", metavar="DATA", help="hypotheses, in the same formats")
    add_label_arguments(parser)
    add_scoring_arguments(parser)


def add_scoring_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--normalize",
        choices=NORMALIZATIONS,
        default="auto",
        help="text normalization; auto selects it from the references",
    )
    parser.add_argument("--json", action="store_true", help="print the scores as JSON")
    parser.add_argument("--report", type=Path, metavar="FILE", help="also write an HTML report to this new file")


def require_unused_path(report_path: Path | None) -> None:
    """Raise a `UserError` if writing the report to `report_path` would overwrite a file."""
    if report_path and report_path.exists():
        raise UserError(f"--report {report_path}: the file exists and is not overwritten. Choose another path.")


def run_command(arguments: Namespace) -> None:
    from asr_ft.data.readers import read_recordings
    from asr_ft.scoring.matching import match_hypotheses
    from asr_ft.scoring.scores import compute_scores

    require_unused_path(arguments.report)
    references = read_recordings(arguments.ref, **get_label_options(arguments))
    hypotheses = match_hypotheses(references, read_recordings(arguments.hyp))
    scores = compute_scores(references, hypotheses, arguments.normalize)
    if arguments.json:
        print(json.dumps(scores.to_dict(), indent=2))
    else:
        print(format_score_table({"": scores.to_dict()}))
    if arguments.report:
        from asr_ft.evaluation.report import ReportData, write_report

        title = ", ".join(arguments.hyp)
        write_report(arguments.report, ReportData(title, {"hypothesis": scores}, include_audio=False))

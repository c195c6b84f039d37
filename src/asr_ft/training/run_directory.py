"""The run directory: its name, its lock, its stored files, and the checkpoint to resume from."""

import json
import logging
import shutil
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from asr_ft.config.resume import DURATION_KEYS
from asr_ft.config.serialization import (
    CONFIG_FILE,
    HELD_OUT_FILE,
    LANGUAGE_FALLBACKS_KEY,
    METRICS_FILE,
    PREPARATION_VERSION,
    PREPARATION_VERSION_KEY,
    dump_yaml,
    load_run_config,
)
from asr_ft.data.corpus import Corpus
from asr_ft.data.summary import summarize_corpus
from asr_ft.data.writers import serialize_held_out
from asr_ft.errors import UserError, format_bullet_list
from asr_ft.files import write_atomic
from asr_ft.training.run_identity import RunIdentity

log = logging.getLogger(__name__)

DEFAULT_OUTPUT_ROOT = Path("outputs")
DATA_SUMMARY_FILE = "data_check.json"
# This file exists from the end of training until the final evaluation has written METRICS_FILE.
TRAINING_METRICS_FILE = "trained.json"
LOG_FILE = "train.log"
REPORT_FILE = "report.html"
SWEEP_FILE = "sweep.json"
LOCK_FILE = ".lock"
STAGING_PREFIX = ".draft-"
# The Trainer writes this file last, so a checkpoint is complete if it parses.
STATE_FILE = "trainer_state.json"
_RESULT_PATTERNS = ("checkpoint-*/" + STATE_FILE, "*.safetensors", "config.json", METRICS_FILE)
_SCORE_KEYS = ("eval", "eval_loss", "general")


@dataclass(frozen=True)
class RunDirectory:
    path: Path
    resume_from: Path | None = None
    """The checkpoint that training continues from."""
    is_finished: bool = False
    preparation_version: int = PREPARATION_VERSION

    def read_metrics(self) -> dict[str, Any]:
        return json.loads((self.path / METRICS_FILE).read_bytes())

    def write_metrics(self, metrics: dict[str, Any]) -> None:
        self._write_json(METRICS_FILE, metrics)
        (self.path / TRAINING_METRICS_FILE).unlink(missing_ok=True)

    def discard_scores(self) -> None:
        """Return a finished run to the state in which only its final evaluation remains."""
        metrics = {key: value for key, value in self.read_metrics().items() if key not in _SCORE_KEYS}
        metrics["seconds"].pop("evaluate", None)
        self.write_training_metrics(metrics)
        (self.path / METRICS_FILE).unlink()

    def read_training_metrics(self) -> dict[str, Any]:
        """Return the metrics of completed training whose final evaluation is pending, or else {}."""
        path = self.path / TRAINING_METRICS_FILE
        return json.loads(path.read_bytes()) if path.is_file() else {}

    def write_training_metrics(self, metrics: dict[str, Any]) -> None:
        self._write_json(TRAINING_METRICS_FILE, metrics)

    def write_data_summary(self, corpus: Corpus) -> None:
        """Write the statistics and validation issues of `corpus`, and its unaugmented held-out labels."""
        self._write_json(DATA_SUMMARY_FILE, summarize_corpus(corpus.train, corpus.held_out, corpus.issues))
        if corpus.unaugmented_held_out:
            write_atomic(self.path / HELD_OUT_FILE, serialize_held_out(corpus.unaugmented_held_out).encode())

    def list_languages(self) -> set[str]:
        """Return `model.language` of the stored run, and the languages for which it has a fallback."""
        default_language = load_run_config(self.path).get("model", {}).get("language")
        return set(filter(None, [default_language, *self.read_language_fallbacks()]))

    def read_language_fallbacks(self) -> dict[str, str]:
        return load_run_config(self.path).get(LANGUAGE_FALLBACKS_KEY, {})

    def write_language_fallbacks(self, fallbacks: dict[str, str]) -> None:
        self.write_config(load_run_config(self.path) | {LANGUAGE_FALLBACKS_KEY: fallbacks})

    def write_config(self, config: dict[str, Any]) -> None:
        write_atomic(self.path / CONFIG_FILE, dump_yaml(config).encode())

    def _write_json(self, name: str, content: dict[str, Any]) -> None:
        text = json.dumps(content, ensure_ascii=False, indent=2) + "\n"
        write_atomic(self.path / name, text.encode(errors="replace"))


def find_unfinished_run(identity: RunIdentity) -> Path | None:
    """Return the latest directory in DEFAULT_OUTPUT_ROOT that contains an unfinished run with this `identity`."""
    for path in _list_output_directories(identity.config["model"]["family"]):
        if not (path / METRICS_FILE).exists() and _is_resumable(path, identity):
            return path
    return None


def resolve_sweep_directory(first_job_identity: RunIdentity, first_job_name: str) -> Path:
    """Return the directory of the latest unfinished sweep with the same first job, or else a new directory."""
    for path in _list_output_directories("sweep"):
        if not (path / SWEEP_FILE).exists() and _is_resumable(path / first_job_name, first_job_identity):
            return path
    return create_output_directory("sweep")


def _list_output_directories(prefix: str) -> list[Path]:
    """Return the directories that `create_output_directory(prefix)` has created, the latest first."""
    return sorted(DEFAULT_OUTPUT_ROOT.resolve().glob(f"{prefix}-*"), reverse=True)


def create_output_directory(prefix: str) -> Path:
    """Create a directory in DEFAULT_OUTPUT_ROOT whose unique name consists of `prefix` and the current time."""
    base_path = DEFAULT_OUTPUT_ROOT.resolve() / f"{prefix}-{time.strftime('%Y%m%d-%H%M%S')}"
    path = base_path
    suffix_number = 1
    while True:
        # `mkdir` is atomic, so two launches in the same second cannot get the same directory.
        with suppress(FileExistsError):
            path.mkdir(parents=True)
            return path
        suffix_number += 1
        path = base_path.with_name(f"{base_path.name}-{suffix_number}")


def _is_resumable(path: Path, identity: RunIdentity) -> bool:
    """Return whether `path` contains the run with this `identity`, and no process has locked it."""
    with suppress(UserError, Timeout, OSError):
        stored_config = identity.load_stored_config(path)
        if stored_config and not identity.compare_with(stored_config).weight_changes:
            with FileLock(path / LOCK_FILE, timeout=0):
                return True
    return False


def acquire_run_lock(path: Path, stack: ExitStack) -> None:
    """Create the directory `path` and lock it until `stack` closes or this process exits."""
    output_patterns = (CONFIG_FILE, DATA_SUMMARY_FILE, HELD_OUT_FILE, REPORT_FILE, *_RESULT_PATTERNS)
    if not load_run_config(path) and _has_matching_file(path, output_patterns):
        raise UserError(f"output_dir={path} contains files that this run would overwrite. Choose another directory.")
    path.mkdir(parents=True, exist_ok=True)
    try:
        stack.enter_context(FileLock(path / LOCK_FILE, timeout=0))
    except Timeout as error:
        raise UserError(
            f"output_dir={path} is locked by another run. Wait until that run ends, or choose another directory."
        ) from error


def initialize_or_resume(path: Path, identity: RunIdentity) -> RunDirectory:
    """Start the run in the directory `path`, or resume it. Another run's results are never overwritten."""
    directory = RunDirectory(path)
    requested_checkpoint = identity.config["trainer"].get("resume_from_checkpoint")
    stored_config = {}
    if _has_matching_file(path, _RESULT_PATTERNS):
        stored_config = identity.load_stored_config(path)
        _require_same_run(
            identity, stored_config, f"output_dir={path} contains a different run. Choose another output_dir."
        )
    if (path / METRICS_FILE).exists() and not requested_checkpoint:
        score_changes = identity.compare_with(stored_config).score_changes
        if not score_changes:
            # Other commands read the base model's path from the stored config, and the model may have moved.
            stored_config["model"] |= {key: identity.config["model"][key] for key in ("path", "revision")}
            # A migrated config also has fingerprints that the file lacks.
            if stored_config != load_run_config(path):
                directory.write_config(stored_config)
            return RunDirectory(path, is_finished=True)
        log.info("Rescoring the finished run. Changed: %s", ", ".join(change.key for change in score_changes))
        directory.discard_scores()

    checkpoint = _find_latest_checkpoint(path)
    if isinstance(requested_checkpoint, str):
        checkpoint = Path(requested_checkpoint).expanduser().resolve()
        if stored_config := identity.load_stored_config(checkpoint.parent):
            message = f"trainer.resume_from_checkpoint: {requested_checkpoint} belongs to another run."
            _require_same_run(identity, stored_config, message)
    if requested_checkpoint and not (checkpoint and _is_checkpoint_complete(checkpoint)):
        raise UserError(f"trainer.resume_from_checkpoint: {checkpoint or path} contains no complete checkpoint.")

    _remove_stale_files(path, must_train=bool(requested_checkpoint))
    preparation_version = stored_config.get(PREPARATION_VERSION_KEY, 1) if stored_config else PREPARATION_VERSION
    config = identity.config | {"output_dir": str(path), PREPARATION_VERSION_KEY: preparation_version}
    if LANGUAGE_FALLBACKS_KEY in stored_config:
        config[LANGUAGE_FALLBACKS_KEY] = stored_config[LANGUAGE_FALLBACKS_KEY]
    directory.write_config(config)
    return RunDirectory(path, checkpoint, preparation_version=preparation_version)


def _remove_stale_files(path: Path, must_train: bool) -> None:
    """Remove the staging directories of interrupted saves from `path`, and the metrics that the run will replace."""
    for staging_directory in list(path.rglob(f"{STAGING_PREFIX}*")):
        shutil.rmtree(staging_directory)
    (path / METRICS_FILE).unlink(missing_ok=True)
    if must_train or not _has_matching_file(path, ["*.safetensors"]):
        (path / TRAINING_METRICS_FILE).unlink(missing_ok=True)


def _has_matching_file(directory: Path, patterns: Iterable[str]) -> bool:
    return any(any(directory.glob(pattern)) for pattern in patterns)


def _is_checkpoint_complete(checkpoint: Path) -> bool:
    try:
        return "global_step" in json.loads((checkpoint / STATE_FILE).read_bytes())
    except OSError, ValueError:
        return False


def _find_latest_checkpoint(path: Path) -> Path | None:
    checkpoints_by_step = {
        int(step): checkpoint
        for checkpoint in path.glob("checkpoint-*")
        if (step := checkpoint.name.rpartition("-")[2]).isdigit() and _is_checkpoint_complete(checkpoint)
    }
    return checkpoints_by_step[max(checkpoints_by_step)] if checkpoints_by_step else None


def _require_same_run(identity: RunIdentity, stored_config: dict[str, Any], message: str) -> None:
    """Raise UserError with `message` if `identity` and `stored_config` differ in keys that affect the weights."""
    changes = identity.compare_with(stored_config).weight_changes
    if identity.config["trainer"].get("resume_from_checkpoint"):
        changes = [change for change in changes if not change.matches(DURATION_KEYS)]
    if not changes:
        return
    difference_lines = [str(change) for change in changes]
    stored_commit = stored_config.get("model_commit")
    if stored_commit not in (None, identity.config.get("model_commit")):
        difference_lines.append(
            f"The run used model.path={stored_config['model']['path']} model.revision={stored_commit}"
        )
    raise UserError(f"{message} Differences:{format_bullet_list(difference_lines)}")

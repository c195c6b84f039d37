"""Execute one training run: validate its inputs, train or resume, evaluate, and write the run directory."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import peft

from asr_ft.adapters.lora_config import build_peft_config
from asr_ft.config.schema import RunConfig
from asr_ft.config.serialization import serialize_config
from asr_ft.data.audio_metadata import probe_files
from asr_ft.data.augmentation import Augmenter
from asr_ft.data.corpus import Corpus, ProbeFunction, log_corpus, prepare_training_corpus, read_corpus, validate_corpus
from asr_ft.data.readers import find_splits
from asr_ft.data.recording import Recording
from asr_ft.errors import UserError, format_suggestion
from asr_ft.evaluation.evaluators import create_evaluator
from asr_ft.evaluation.report import write_report
from asr_ft.models.base import AnyModel, ModelSpec
from asr_ft.models.protocols import SupportsLanguageDetection
from asr_ft.models.registry import create_spec
from asr_ft.progress import report_progress
from asr_ft.runtime import distributed
from asr_ft.training.arguments import TrainingSetup, build_training_setup
from asr_ft.training.dataloader import build_dataloaders
from asr_ft.training.final_evaluation import build_run_report, run_final_evaluation
from asr_ft.training.fit import TrainingJob, fit_model
from asr_ft.training.language_fallback import reject_misspelled_languages, resolve_language_fallbacks
from asr_ft.training.memory_budget import create_memory_planner, resolve_memory_limit, set_cuda_memory_fraction
from asr_ft.training.migration import Version1Migration
from asr_ft.training.run_directory import (
    LOG_FILE,
    REPORT_FILE,
    RunDirectory,
    acquire_run_lock,
    create_output_directory,
    find_unfinished_run,
    initialize_or_resume,
)
from asr_ft.training.run_identity import RunIdentity, compute_run_fingerprint
from asr_ft.training.tracking import ExperimentTracker
from asr_ft.training.validation import build_evaluation_options, select_validation_subset

log = logging.getLogger(__name__)

# The keys are those of `seconds` in metrics.json.
PHASE_DESCRIPTIONS = {
    "check": "Checking the data",
    "load": "Loading the model",
    "prepare": "Preparing the examples",
    "train": "Training",
    "evaluate": "Scoring",
}


@dataclass(frozen=True)
class RunResult:
    directory: Path
    metrics: dict[str, Any]
    """The content of metrics.json."""


@dataclass(frozen=True)
class _RunData:
    corpus: Corpus
    augmenter: Augmenter
    validation_subset: list[Recording]


@dataclass(frozen=True)
class _PhaseTimer:
    durations_s: dict[str, float] = field(default_factory=dict)

    @contextmanager
    def measure_phase(self, phase: str) -> Iterator[None]:
        """Report `phase` as in progress inside this context, and add the elapsed time to its duration."""
        start_s = time.perf_counter()
        with report_progress(PHASE_DESCRIPTIONS[phase]):
            yield
        self.durations_s[phase] = round(self.durations_s.get(phase, 0) + time.perf_counter() - start_s, 2)


def run_training(config: RunConfig, is_sweep_job: bool = False) -> RunResult:
    """Train, or resume the run in `config.output_dir`. With held-out data, evaluate the base and the tuned model.

    If `is_sweep_job`, the scores of an earlier format version are recomputed, so that all jobs are comparable.
    """
    timer = _PhaseTimer()
    job, run_data, identity = _prepare_run(config, timer, is_sweep_job)
    output_directory = distributed.run_on_rank_zero(lambda: _resolve_output_directory(job, identity, run_data.corpus))
    job = replace(job, config=replace(config, output_dir=str(output_directory)))
    with ExitStack() as stack:
        distributed.run_on_rank_zero(lambda: acquire_run_lock(output_directory, stack))
        run_directory = distributed.run_on_rank_zero(lambda: initialize_or_resume(output_directory, identity))
        if run_directory.is_finished:
            log.info("This run is already finished in %s.", output_directory)
            return RunResult(output_directory, distributed.run_on_rank_zero(run_directory.read_metrics))
        stack.enter_context(_log_to_file(output_directory / LOG_FILE))
        log_corpus(run_data.corpus)
        stored_metrics = distributed.run_on_rank_zero(run_directory.read_training_metrics)
        is_resumed = bool(run_directory.resume_from or stored_metrics)
        tracker = stack.enter_context(ExperimentTracker())
        distributed.run_and_all_gather(
            lambda: tracker.start_trackers(job.config, job.setup.args, output_directory, is_resumed)
        )

        # Language detection and training share one model, which is loaded only if either needs it.
        load_model = cache(partial(_load_model, job, timer))
        run_data = _apply_language_fallbacks(job.spec, run_data, run_directory, load_model)
        distributed.run_on_rank_zero(lambda: run_directory.write_data_summary(run_data.corpus))
        if stored_metrics:
            log.info("Training is complete. Only the final evaluation remains.")
            metrics = stored_metrics
        else:
            metrics = _train_model(job, load_model(), run_data, tracker, run_directory, timer)
        # The final evaluation loads separate models, so these weights must be released first.
        load_model.cache_clear()

        with _PhaseTimer(metrics["seconds"]).measure_phase("evaluate"):
            comparison = run_final_evaluation(job, run_data.corpus)
        metrics |= comparison.to_dict()
        tracker.log_final_metrics(comparison, metrics["steps"])
        report = build_run_report(job.config, output_directory.name, run_data.corpus, comparison, metrics)
        distributed.run_on_rank_zero(lambda: write_report(output_directory / REPORT_FILE, report))
        distributed.run_on_rank_zero(lambda: run_directory.write_metrics(metrics))
    return RunResult(output_directory, metrics)


def prepare_model(config: RunConfig, setup: TrainingSetup) -> tuple[ModelSpec, peft.PeftConfig | None]:
    """Return the model's spec and adapter config, without loading weights. Invalid settings raise UserError."""
    spec = create_spec(config.model)
    if unknown_loss_names := config.loss.keys() - set(spec.loss_names):
        name = min(unknown_loss_names)
        raise UserError(f"loss.{name}: this model's loss has no such term. {format_suggestion(name, spec.loss_names)}")
    if config.data.holdout or config.data.eval_dir:
        create_evaluator(spec, build_evaluation_options(config, setup)).validate_options()
    peft_config = build_peft_config(spec, config.lora) if config.lora.enabled else None
    return spec, peft_config


def _prepare_run(
    config: RunConfig, timer: _PhaseTimer, is_sweep_job: bool
) -> tuple[TrainingJob, _RunData, RunIdentity]:
    """Validate the settings, the data and the memory budget, before weights load or a run directory exists."""
    setup = build_training_setup(config)
    with timer.measure_phase("check"):
        labels = _read_labels(config)
    with timer.measure_phase("load"):
        spec, peft_config = prepare_model(config, setup)

    def prepare_corpus(probe: ProbeFunction) -> Corpus:
        validated_corpus = validate_corpus(labels, spec.validate_labels, probe)
        return prepare_training_corpus(validated_corpus, config.data, spec.split_examples)

    with timer.measure_phase("check"):
        corpus = prepare_corpus(partial(distributed.map_across_ranks, probe_files))
        augmenter = Augmenter.from_config(config.data.augment, corpus.metadata_by_path, config.data.seed)
        evaluator = create_evaluator(spec, build_evaluation_options(config, setup))
        validation_subset = select_validation_subset(evaluator, corpus.held_out, config.eval.max_periodic_s, setup)
        model_fingerprint = distributed.run_on_rank_zero(spec.files.compute_fingerprint)

    limit_bytes = resolve_memory_limit(setup)
    set_cuda_memory_fraction(setup, limit_bytes)
    planner, placement = create_memory_planner(spec, setup, peft_config, corpus.train, limit_bytes)
    fingerprint = compute_run_fingerprint(model_fingerprint, corpus, augmenter.noises, setup.args.world_size)
    identity = RunIdentity(
        serialize_config(config) | {"model_commit": spec.files.commit, "fingerprint": fingerprint},
        has_objective=bool(setup.objective),
        migration=Version1Migration(corpus, augmenter.noises, prepare_corpus, must_rescore=is_sweep_job),
    )
    job = TrainingJob(config, setup, spec, peft_config, planner, placement)
    return job, _RunData(corpus, augmenter, validation_subset), identity


def _read_labels(config: RunConfig) -> Corpus:
    labels = read_corpus(config.data)
    for location in config.eval.general_dir:
        out_of_domain_labels = find_splits(location, cache_dir=config.data.cache_dir).load_eval_split()
        labels.add_labels(out_of_domain_labels, labels.out_of_domain, config.eval.general_language)
    return labels


def _resolve_output_directory(job: TrainingJob, identity: RunIdentity, corpus: Corpus) -> Path:
    """Return `output_dir`, or else the directory of the unfinished run with this `identity`, or else a new path."""
    path = Path(job.config.output_dir) if job.config.output_dir else find_unfinished_run(identity)
    # An existing run keeps the languages that it started with. For a new run, this fails before a directory exists.
    reject_misspelled_languages(job.spec, corpus, RunDirectory(path).list_languages() if path else set())
    return path or create_output_directory(job.config.model.family)


def _load_model(job: TrainingJob, timer: _PhaseTimer) -> AnyModel:
    log.info("Loading %s on %s", job.config.model.path, job.placement)
    with timer.measure_phase("load"):
        return job.spec.load(job.placement)


def _apply_language_fallbacks(
    spec: ModelSpec, run_data: _RunData, run_directory: RunDirectory, load_model: Callable[[], AnyModel]
) -> _RunData:
    """Return `run_data` with each unsupported language replaced, and store the replacements in `run_directory`."""

    def detect_language(recordings: Sequence[Recording]) -> str:
        model = load_model()
        assert isinstance(model, SupportsLanguageDetection)
        return model.detect_closest_language(recordings)

    stored_fallbacks = distributed.run_on_rank_zero(run_directory.read_language_fallbacks)
    fallbacks = resolve_language_fallbacks(spec, run_data.corpus, stored_fallbacks, detect_language)
    if fallbacks.fallback_by_language != stored_fallbacks:
        distributed.run_on_rank_zero(lambda: run_directory.write_language_fallbacks(fallbacks.fallback_by_language))
    corpus = fallbacks.apply_to_corpus(run_data.corpus)
    return replace(run_data, corpus=corpus, validation_subset=fallbacks.apply_to_recordings(run_data.validation_subset))


def _train_model(
    job: TrainingJob,
    model: AnyModel,
    run_data: _RunData,
    tracker: ExperimentTracker,
    run_directory: RunDirectory,
    timer: _PhaseTimer,
) -> dict[str, Any]:
    """Cache the features, train `model`, and store and return the training metrics."""
    with timer.measure_phase("prepare"):
        train_loader, eval_loader = build_dataloaders(
            model,
            run_data.corpus,
            run_data.validation_subset,
            run_data.augmenter,
            job.config.data,
            job.setup.args,
            run_directory.preparation_version,
        )
    with timer.measure_phase("train"):
        metrics = fit_model(job, model, train_loader, eval_loader, run_data.validation_subset, tracker, run_directory)
    metrics["seconds"] = timer.durations_s
    # This is also the barrier at which the other ranks wait until rank 0 has saved the weights.
    distributed.run_on_rank_zero(lambda: run_directory.write_training_metrics(metrics))
    return metrics


@contextmanager
def _log_to_file(path: Path) -> Iterator[None]:
    """On rank 0, also write the package's log records to `path` inside this context."""
    handler = logging.FileHandler(path, encoding="utf-8") if distributed.get_rank() == 0 else logging.NullHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    package_logger = logging.getLogger("asr_ft")
    package_logger.addHandler(handler)
    try:
        yield
    finally:
        package_logger.removeHandler(handler)
        handler.close()

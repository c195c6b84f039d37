"""Read, validate, filter and split the recordings of a training run or of `asr-ft check`."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from asr_ft.config.schema import DataConfig, DataSourceConfig, TextNormalizationConfig
from asr_ft.data import validation
from asr_ft.data.audio_metadata import AudioMetadata, probe_files
from asr_ft.data.augmentation import Augmenter
from asr_ft.data.issues import ValidationIssue, create_warning, filter_errors, format_count, group_issues
from asr_ft.data.readers import ReadResult, SplitLoaders, find_splits
from asr_ft.data.recording import Recording, include_voice_prompts, sum_durations_s
from asr_ft.data.splitting import split_holdout
from asr_ft.data.text_normalization import normalize_recording
from asr_ft.errors import UserError, format_bullet_list, format_suggestion

log = logging.getLogger(__name__)

type RecordingValidator = Callable[[Recording], Iterable[ValidationIssue]]
type ExampleSplitter = Callable[[Sequence[Recording]], list[Recording]]
type ProbeFunction = Callable[[Sequence[Path]], list[AudioMetadata | UserError]]

# A longer non-speech example costs more computation and adds no training signal.
MAX_NON_SPEECH_S = 30.0


@dataclass
class Corpus:
    """The recordings of each split, the metadata of their audio files, and the validation issues."""

    train: list[Recording] = field(default_factory=list)
    held_out: list[Recording] = field(default_factory=list)
    metadata_by_path: dict[Path, AudioMetadata] = field(default_factory=dict)
    issues: list[ValidationIssue] = field(default_factory=list)
    presplit_sources: set[str] = field(default_factory=set)
    """The names of the sources that have an evaluation split, and so need no automatic holdout."""
    unaugmented_held_out: list[Recording] = field(default_factory=list)
    """`held_out` before `data.eval_augment` is applied."""
    out_of_domain: list[Recording] = field(default_factory=list)
    """The evaluation set that measures catastrophic forgetting."""
    unused_test: list[Recording] = field(default_factory=list)
    """Test splits that the run does not evaluate. Their audio is still excluded from training."""
    scored_on_training_data: bool = False
    """Whether all training audio is also in an evaluation set."""

    def add_labels(self, labels: ReadResult, split: list[Recording], language: str | None = None) -> None:
        """Append the recordings of `labels` to `split`, a list of this corpus. `language` overrides their language."""
        if language:
            split.extend(replace(recording, language=language) for recording in labels.recordings)
        else:
            split.extend(labels.recordings)
        self.issues += labels.issues


def read_corpus(data_config: DataConfig, include_all_splits: bool = False) -> Corpus:
    """Read the labels of all sources in `data_config`, without validating their audio.

    Of a source with dev and test splits, only the first is held out unless `include_all_splits` is set.
    """
    if not data_config.dir and not any(source.dir for source in data_config.sources.values()):
        raise UserError("data.dir is not set. Set it to the directory of the recordings, as in data.dir=./calls")
    corpus = Corpus()
    source_names = _derive_source_names([*data_config.dir, *data_config.eval_dir], data_config.sources)
    implicit_sources = {source_names[location]: DataSourceConfig([location]) for location in data_config.dir}
    for source_name, source in (implicit_sources | data_config.sources).items():
        _add_source(corpus, source_name, source, data_config, include_all_splits)
    for location in data_config.eval_dir:
        splits = _find_source_splits(location, source_names[location], data_config)
        corpus.add_labels(splits.load_eval_split(), corpus.held_out)
    corpus.train = _preprocess_labels(corpus.train, data_config)
    corpus.held_out = _preprocess_labels(corpus.held_out, data_config)
    return corpus


def _add_source(
    corpus: Corpus, source_name: str, source: DataSourceConfig, data_config: DataConfig, include_all_splits: bool
) -> None:
    has_eval_directory = bool(source.eval_dir or data_config.eval_dir)
    for location in source.dir:
        splits = _find_source_splits(location, source_name, data_config)
        corpus.add_labels(splits.load_train_split(), corpus.train, source.language)
        for split_index, load_split in enumerate(splits.held_out_loaders):
            if not has_eval_directory and (include_all_splits or split_index == 0):
                corpus.add_labels(load_split(), corpus.held_out, source.language)
                corpus.presplit_sources.add(source_name)
            else:
                # This split is read only for leak detection, so its errors must not stop the run.
                with suppress(UserError):
                    corpus.unused_test += load_split().recordings
    for location in source.eval_dir:
        splits = _find_source_splits(location, source_name, data_config)
        corpus.add_labels(splits.load_eval_split(), corpus.held_out, source.language)
    if has_eval_directory:
        corpus.presplit_sources.add(source_name)


def _find_source_splits(location: str, source_name: str, data_config: DataConfig) -> SplitLoaders:
    return find_splits(
        location,
        source_name,
        cache_dir=data_config.cache_dir,
        label_suffix=data_config.label_suffix,
        audio_root=data_config.audio_root,
    )


def _derive_source_names(locations: Sequence[str], reserved_names: Iterable[str]) -> dict[str, str]:
    """Map each of `locations` to its base name, or to itself if that name is ambiguous or in `reserved_names`."""
    base_names = {location: Path(location).name for location in locations}
    all_names = [*base_names.values(), *reserved_names]
    return {location: name if all_names.count(name) == 1 else location for location, name in base_names.items()}


def _preprocess_labels(recordings: list[Recording], data_config: DataConfig) -> list[Recording]:
    if data_config.normalize != TextNormalizationConfig():
        recordings = [normalize_recording(recording, data_config.normalize) for recording in recordings]
    if not data_config.use_customized_context:
        recordings = [replace(recording, context=()) for recording in recordings]
    return recordings


def validate_corpus(
    corpus: Corpus, validate_for_model: RecordingValidator = lambda _: (), probe_paths: ProbeFunction = probe_files
) -> Corpus:
    """Return a corpus of the valid recordings of `corpus`, with their durations, and the issues of all recordings.

    `validate_for_model` adds model-specific issues to a recording that has no other error.
    """
    all_recordings = corpus.train + corpus.held_out + corpus.out_of_domain + corpus.unused_test
    paths = list(dict.fromkeys(recording.audio_path for recording in include_voice_prompts(all_recordings)))
    probe_results = dict(zip(paths, probe_paths(paths), strict=True))
    metadata_by_path = {path: result for path, result in probe_results.items() if isinstance(result, AudioMetadata)}
    validated_corpus = Corpus(
        metadata_by_path=metadata_by_path,
        issues=list(dict.fromkeys(corpus.issues)),
        presplit_sources=corpus.presplit_sources,
    )
    for recordings, valid_recordings in (
        (corpus.train, validated_corpus.train),
        (corpus.held_out, validated_corpus.held_out),
        (corpus.out_of_domain, validated_corpus.out_of_domain),
    ):
        for recording in recordings:
            recording, issues = _validate_with_voice_prompt(recording, probe_results)
            if not filter_errors(issues):
                issues += validate_for_model(recording)
            if not filter_errors(issues):
                valid_recordings.append(recording)
            validated_corpus.issues += issues
        validated_corpus.issues += validation.find_duplicates(valid_recordings, metadata_by_path)
    for recording in corpus.unused_test:
        recording, _ = validation.validate_recording(recording, probe_results[recording.audio_path])
        if recording.audio_path in metadata_by_path and recording.duration_s:
            validated_corpus.unused_test.append(recording)
    return validated_corpus


def _validate_with_voice_prompt(
    recording: Recording, probe_results: Mapping[Path, AudioMetadata | UserError]
) -> tuple[Recording, list[ValidationIssue]]:
    """Validate `recording` and its voice prompt, whose errors are reported at the label of `recording`."""
    recording, issues = validation.validate_recording(recording, probe_results[recording.audio_path])
    if voice_prompt := recording.voice_prompt:
        voice_prompt, prompt_issues = validation.validate_recording(
            voice_prompt, probe_results[voice_prompt.audio_path]
        )
        recording = replace(recording, voice_prompt=voice_prompt)
        issues += (replace(error, location=recording.label_location) for error in filter_errors(prompt_issues))
    return recording, issues


def remove_leaked_recordings(corpus: Corpus) -> Corpus:
    """Remove the training recordings of `corpus` whose audio is also in an evaluation set, with a warning for each.

    If that applies to all of them, the overlap is taken to be intentional and none is removed.
    """
    eval_recordings = corpus.held_out + corpus.out_of_domain + corpus.unused_test
    leaks = validation.find_leaks(corpus.train, eval_recordings, corpus.metadata_by_path)
    train = [recording for index, recording in enumerate(corpus.train) if index not in leaks]
    consequence = "It is excluded from training." if train else "The scores measure only memorization."
    issues = list(corpus.issues)
    for index, eval_recording in leaks.items():
        message = f"its audio is also held out, at {eval_recording.label_location}. {consequence}"
        issues.append(create_warning("shared_audio", corpus.train[index].label_location, message))
    issues += validation.find_shared_speakers(train, corpus.held_out)
    return replace(corpus, train=train or corpus.train, issues=issues, scored_on_training_data=not train)


def prepare_training_corpus(corpus: Corpus, data_config: DataConfig, split_examples: ExampleSplitter = list) -> Corpus:
    """Filter and split the validated `corpus` for training, and augment its held-out set.

    `split_examples` converts recordings to the model's examples. Raises `UserError` if `corpus` has errors, unless
    `data_config.skip_errors` is set.
    """
    if (errors := filter_errors(corpus.issues)) and not data_config.skip_errors:
        raise UserError(
            f"The data has {format_count(len(errors), 'error')}:{_format_issue_list(errors)}\n"
            "`asr-ft check` lists all of them. To train without these recordings, set data.skip_errors=true."
        )
    corpus = _split_into_examples(corpus, split_examples)
    corpus = _filter_by_speaker(corpus, data_config.speaker)
    corpus = _filter_by_duration(corpus, data_config.max_audio_length)
    corpus = _apply_holdout_split(corpus, data_config)
    corpus = remove_leaked_recordings(corpus)
    if not any(recording.text for recording in corpus.train):
        raise UserError(f"No recording with a transcript remains for training:{_format_issue_list(corpus.issues)}")
    return _augment_held_out(corpus, data_config)


def _split_into_examples(corpus: Corpus, split_examples: ExampleSplitter) -> Corpus:
    train = []
    issues = list(corpus.issues)
    for recording in corpus.train:
        examples = split_examples([recording])
        train += examples
        if skipped_count := len(recording.segments) - sum(len(example.segments) for example in examples):
            message = f"{skipped_count} of its segments overlap another or contain only a sound tag. They are skipped."
            issues.append(create_warning("not_alone", recording.label_location, message))
    held_out = split_examples(corpus.held_out)
    out_of_domain = split_examples(corpus.out_of_domain)
    return replace(corpus, train=train, held_out=held_out, out_of_domain=out_of_domain, issues=issues)


def _filter_by_speaker(corpus: Corpus, speaker: str | None) -> Corpus:
    if speaker is None:
        return corpus
    train = [recording for recording in corpus.train if _has_only_speaker(recording, speaker)]
    held_out = [recording for recording in corpus.held_out if _has_only_speaker(recording, speaker)]
    if not train:
        speaker_ids = {speaker_id for recording in corpus.train for speaker_id in recording.get_speaker_ids()}
        hint = format_suggestion(speaker, speaker_ids - {speaker}) if speaker_ids else "The labels have no speaker IDs."
        raise UserError(f"data.speaker={speaker}: no training example contains only this speaker. {hint}")
    presplit_sources = corpus.presplit_sources if held_out else set()
    return replace(corpus, train=train, held_out=held_out, presplit_sources=presplit_sources)


def _has_only_speaker(recording: Recording, speaker: str) -> bool:
    return {str(segment.speaker) for segment in recording.segments} == {speaker}


def _filter_by_duration(corpus: Corpus, max_duration_s: float | None) -> Corpus:
    if max_duration_s is None:
        return corpus
    train = []
    issues = list(corpus.issues)
    for recording in corpus.train:
        if recording.known_duration_s <= max_duration_s:
            train.append(recording)
            continue
        message = (
            f"its duration of {recording.known_duration_s:.1f} s exceeds data.max_audio_length={max_duration_s:g}. "
            "It is skipped."
        )
        issues.append(create_warning("too_long", recording.label_location, message))
    return replace(corpus, train=train, issues=issues)


def _apply_holdout_split(corpus: Corpus, data_config: DataConfig) -> Corpus:
    """Move a fraction of each source that has no evaluation split from `corpus.train` to `corpus.held_out`."""
    recordings_by_source: dict[str, list[Recording]] = {}
    for recording in corpus.train:
        recordings_by_source.setdefault(recording.source, []).append(recording)
    train = []
    held_out = list(corpus.held_out)
    for source, recordings in recordings_by_source.items():
        holdout_fraction = 0 if source in corpus.presplit_sources else data_config.holdout
        target_s = min(holdout_fraction * sum_durations_s(recordings), data_config.max_holdout_s)
        source_train, source_held_out = split_holdout(
            recordings, corpus.metadata_by_path, target_s, data_config.seed, data_config.max_holdout_s
        )
        if holdout_fraction and not source_held_out:
            log.warning(
                "%s has too few recordings for a holdout split, so it is not evaluated. Set data.eval_dir.", source
            )
        train += source_train
        held_out += source_held_out
    return replace(corpus, train=train, held_out=held_out)


def _augment_held_out(corpus: Corpus, data_config: DataConfig) -> Corpus:
    augmenter = Augmenter.from_config(data_config.eval_augment, corpus.metadata_by_path, data_config.seed)
    speech_examples = corpus.held_out
    if data_config.eval_augment.has_transforms:
        speech_examples = [augmenter.augment_recording(recording) for recording in corpus.held_out]
    non_speech_examples = augmenter.create_non_speech_examples(corpus.held_out, MAX_NON_SPEECH_S)
    return replace(corpus, held_out=speech_examples + non_speech_examples, unaugmented_held_out=corpus.held_out)


def log_corpus(corpus: Corpus) -> None:
    """Log the issues of `corpus`, and the size and the sources of its training and held-out sets."""
    for heading, issues in group_issues(corpus.issues).items():
        suffix = ", skipped" if issues[0].severity == "error" else ""
        log.warning("%s%s:%s", heading, suffix, _format_issue_list(issues))
    for split_name, recordings in (("Training", corpus.train), ("Held out", corpus.held_out)):
        if recordings:
            minutes = sum_durations_s(recordings) / 60
            sources = ", ".join(dict.fromkeys(recording.source for recording in recordings))
            log.info("%s: %d recordings, %.1f minutes, from %s", split_name, len(recordings), minutes, sources)


def _format_issue_list(issues: Iterable[ValidationIssue]) -> str:
    return format_bullet_list([str(issue) for issue in issues])

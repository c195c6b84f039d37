"""Downloads from the Hugging Face hub, with a fallback to the cache and one message for each kind of failure."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, model_info, snapshot_download
from huggingface_hub.utils import httpx, tqdm

from asr_ft.errors import UserError
from asr_ft.progress import Progress, report_progress

log = logging.getLogger(__name__)

# The timeout of the check for a newer commit of a model that is already cached.
UPDATE_CHECK_TIMEOUT_S = 5.0
SUBDIRECTORY_PATTERN = "*/*"
# The Xet client raises RuntimeError, and an invalid repository name raises ValueError.
HUB_ERRORS = (httpx.HTTPError, OSError, RuntimeError, ValueError)


def open_snapshot(repo_id: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """Return the cache directory of `revision`, which is named after its commit, with the files of `patterns`."""
    cached_snapshot = _find_cached_snapshot(repo_id, revision, patterns)
    if cached_snapshot is None:
        return download_files(repo_id, revision, patterns)
    try:
        commit = model_info(repo_id, revision=revision, timeout=UPDATE_CHECK_TIMEOUT_S).sha
    except HUB_ERRORS as error:
        if not isinstance(error, errors.OfflineModeIsEnabled):
            message = "%s: the hub request failed (%s). Using cached commit %s."
            log.warning(message, repo_id, _summarize_error(error), cached_snapshot.name)
        return cached_snapshot
    # A download by branch name also updates the cache's record of that branch.
    return _download_snapshot(repo_id, commit if commit == cached_snapshot.name else revision, patterns)


def download_files(repo_id: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """Download the files of `revision` that match `patterns`, and return their directory."""
    try:
        # The metadata requests of snapshot_download have no timeout.
        model_info(repo_id, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except HUB_ERRORS as error:
        raise UserError(
            _describe_access_error(repo_id, revision, error)
            or f"{repo_id}: not a directory, and the hub request failed ({_summarize_error(error)}). Check the name "
            "and the network, set HF_ENDPOINT to a mirror, or download the model and specify its directory."
        ) from error
    return _download_snapshot(repo_id, revision, patterns)


def _find_cached_snapshot(repo_id: str, revision: str | None, patterns: Sequence[str]) -> Path | None:
    try:
        return _call_snapshot_download(repo_id, revision, patterns, local_files_only=True)
    except HUB_ERRORS:
        return None


def _download_snapshot(repo_id: str, revision: str | None, patterns: Sequence[str]) -> Path:
    try:
        with report_progress(f"Downloading {repo_id}", unit="MB") as progress, _suppress_retry_warnings():
            return _call_snapshot_download(repo_id, revision, patterns, tqdm_class=_create_bar_class(progress))
    except HUB_ERRORS as error:
        raise UserError(
            _describe_access_error(repo_id, revision, error)
            or f"{repo_id}: the download was interrupted ({_summarize_error(error)}). Rerun the command, which reuses "
            "the complete files, or set HF_ENDPOINT to a mirror, or specify a local model directory."
        ) from error


def _call_snapshot_download(repo_id: str, revision: str | None, patterns: Sequence[str], **options: Any) -> Path:
    return Path(
        snapshot_download(
            repo_id, revision=revision, allow_patterns=list(patterns), ignore_patterns=SUBDIRECTORY_PATTERN, **options
        )
    )


def _describe_access_error(repo_id: str, revision: str | None, error: Exception) -> str | None:
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{repo_id}: the repository is gated. Request access at {constants.ENDPOINT}/{repo_id}, "
            "then set HF_TOKEN to a token of that account, or run `hf auth login`."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo_id}: has no revision {revision}. Set model.revision or `revision` to a branch, tag or commit."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"{repo_id}: not a directory, and not a model on the hub. Check the name. A private model needs HF_TOKEN."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{repo_id}: not a directory, and not completely cached. Unset HF_HUB_OFFLINE to download it."
    return None


def _summarize_error(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def _suppress_retry_warnings() -> Iterator[None]:
    """Suppress the hub client's warning for each retry, so that a failure is reported by one error message."""
    logger = logging.getLogger("huggingface_hub")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(previous_level)


def _create_bar_class(progress: Progress) -> type[tqdm]:
    """Return a disabled tqdm class for snapshot_download that adds the written bytes to `progress`."""

    class ForwardingBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            # The other bars of snapshot_download count files and network traffic.
            self.counts_written_bytes = options.get("name") == "huggingface_hub.snapshot_download"
            super().__init__(*arguments, **options | {"disable": True})

        def update(self, n: float | None = 1) -> None:
            if self.counts_written_bytes and n:
                progress.advance(n / 1e6)

    return ForwardingBar

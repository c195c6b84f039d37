"""Read Hugging Face datasets from Parquet files, Arrow files or the hub. Embedded audio is extracted undecoded."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from asr_ft.data.issues import SourceLocation, ValidationIssue
from asr_ft.data.readers.columns import is_time_column
from asr_ft.data.readers.label_schema import Entries
from asr_ft.data.readers.suffixes import PARQUET_SUFFIX
from asr_ft.errors import UserError
from asr_ft.files import hash_bytes, write_atomic

# Batches are small because one row may contain an hour of audio.
READ_BATCH_ROWS = 32
MAX_FILE_NAME_LENGTH = 60


def read_arrow(path: Path, extract_directory: Path) -> Entries:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        if path.suffix.lower() == PARQUET_SUFFIX:
            batches = pq.ParquetFile(path).iter_batches(READ_BATCH_ROWS)
        else:
            batches = pa.ipc.open_stream(pa.memory_map(str(path)))
        yield from _iter_entries(str(path), batches, extract_directory)
    except pa.ArrowException as error:
        raise UserError(f"cannot be read ({error}). Download or export the file again.") from error


def list_hub_splits(name: str, config: str | None) -> list[str]:
    with _translate_hub_errors(name) as datasets:
        return list(datasets.load_dataset_builder(name, config).config.data_files)


def read_hub(name: str, config: str | None, split: str, extract_directory: Path) -> Entries:
    with _translate_hub_errors(name) as datasets:
        dataset = datasets.load_dataset(name, config, split=split).with_format("arrow")
    return _iter_entries(f"{name}:{config or ''}:{split}", dataset.iter(READ_BATCH_ROWS), extract_directory)


@contextmanager
def _translate_hub_errors(name: str) -> Iterator[Any]:
    import datasets

    try:
        yield datasets
    except (OSError, ValueError, RuntimeError, ImportError, datasets.exceptions.DatasetsError) as error:
        raise UserError(
            f"{name}: no such file or directory, and loading it from the Hugging Face hub failed "
            f"({' '.join(str(error).split())}). Check the path, or the dataset ID and the network connection."
        ) from error


def _iter_entries(source_name: str, batches: Iterable[Any], extract_directory: Path) -> Entries:
    rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
    for row_number, row in enumerate(rows, 1):
        location = SourceLocation(source_name, item=row_number)
        audio = row.get("audio") or next(filter(_has_embedded_audio, row.values()), None)
        if audio and _has_embedded_audio(audio):
            # Embedded audio is already trimmed. The row's times refer to the source recording, so they are dropped.
            columns = {key: value for key, value in row.items() if not is_time_column(key) and value is not audio}
            yield location, columns | {"audio_path": str(_extract_audio_file(audio, extract_directory))}
        elif isinstance(audio, dict) and "array" in audio:
            message = "contains decoded samples. Save the column as a datasets.Audio feature."
            yield ValidationIssue("format", location, message)
        else:
            yield location, row


def _has_embedded_audio(cell: Any) -> bool:
    return isinstance(cell, dict) and bool(cell.get("bytes"))


def _extract_audio_file(audio: dict[str, Any], extract_directory: Path) -> Path:
    """Write the bytes of `audio` to a content-addressed subdirectory of `extract_directory`, and return the path.

    The original file name is preserved, because scoring matches recordings by name.
    """
    file_name = Path((audio.get("path") or "").replace("\\", "/")).name.lstrip(".")[-MAX_FILE_NAME_LENGTH:]
    digest = hash_bytes(audio["bytes"])
    path = extract_directory / digest[:2] / digest / (file_name or digest)
    if not path.is_file() or path.stat().st_size != len(audio["bytes"]):
        write_atomic(path, audio["bytes"])
    return path

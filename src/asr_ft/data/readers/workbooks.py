"""Read Excel and OpenDocument workbooks. A sheet yields the same labels as its CSV export."""

import datetime
from pathlib import Path
from typing import Any

from asr_ft.data.issues import SourceLocation, ValidationIssue, create_warning
from asr_ft.data.readers.columns import FIELD_ALIASES, TIME_FIELDS, resolve_columns
from asr_ft.data.readers.discovery import parse_split_name
from asr_ft.data.readers.label_schema import Entries
from asr_ft.data.readers.manifests import MAX_HEADER_LINE_NUMBER, MissingHeaderError, is_header
from asr_ft.data.readers.text_io import validate_document_size
from asr_ft.errors import UserError


def read_workbook(path: Path) -> Entries:
    """Read every visible sheet that has a header. A sheet named `train` or `test` is that split."""
    sheets = _load_sheets(path)
    header_indices = {name: _find_header_index(rows) for name, rows in sheets.items()}
    if all(index is None for index in header_indices.values()):
        raise MissingHeaderError
    for name, rows in sheets.items():
        file_name = f"{path} [{name}]" if len(sheets) > 1 else str(path)
        if (header_index := header_indices[name]) is None:
            yield create_warning(
                "unused", SourceLocation(file_name), "has no header with an audio and a text column, and is skipped."
            )
        else:
            yield from _read_rows(file_name, rows, header_index, parse_split_name(name) or "")


def _load_sheets(path: Path) -> dict[str, list[list[Any]]]:
    import python_calamine as calamine

    validate_document_size(path)
    # calamine does not report the merged cells of OpenDocument files.
    supports_merged_cells = path.suffix.lower() != ".ods"
    sheets = {}
    try:
        with calamine.CalamineWorkbook.from_path(path) as workbook:
            for metadata in workbook.sheets_metadata:
                if (
                    metadata.typ != calamine.SheetTypeEnum.WorkSheet
                    or metadata.visible != calamine.SheetVisibleEnum.Visible
                ):
                    continue
                sheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=supports_merged_cells)
                if rows := sheet.to_python(skip_empty_area=False, preserve_errors=True):
                    _fill_merged_cells(rows, sheet.merged_cell_ranges if supports_merged_cells else [])
                    sheets[metadata.name] = rows
    except calamine.CalamineError as error:
        raise UserError(f"not a readable workbook ({error}). Save it again, without a password.") from error
    return sheets


def _fill_merged_cells(rows: list[list[Any]], ranges: list[tuple[tuple[int, int], tuple[int, int]]]) -> None:
    """Copy the value of each merged cell in `ranges`, such as a file name or a speaker, to all of its `rows`."""
    for (first_row_index, column_index), (last_row_index, _) in ranges:
        for row in rows[first_row_index + 1 : last_row_index + 1]:
            if column_index < len(row):
                row[column_index] = rows[first_row_index][column_index]


def _find_header_index(rows: list[list[Any]]) -> int | None:
    candidate_headers = ([_format_cell(cell).strip() for cell in row] for row in rows[:MAX_HEADER_LINE_NUMBER])
    return next((index for index, names in enumerate(candidate_headers) if is_header(names)), None)


def _read_rows(file_name: str, rows: list[list[Any]], header_index: int, split: str) -> Entries:
    header = [_format_cell(cell).strip() for cell in rows[header_index]]
    fields = dict(resolve_columns(tuple(header)).fields)
    for row_number, row in enumerate(rows[header_index + 1 :], header_index + 2):
        location = SourceLocation(file_name, row_number)
        cells = [_format_cell(cell) for cell in row]
        invalid_names = [name for name, cell in zip(header, row, strict=True) if not _is_valid_cell(cell, fields[name])]
        if invalid_names:
            value = cells[header.index(invalid_names[0])]
            remedy = "Format the column as Text, and type the value again."
            yield ValidationIssue(
                "label", location, f"{invalid_names[0]} {value!r} is a date, a time or an error. {remedy}"
            )
        elif any(cell.strip() for cell in cells) and [cell.strip() for cell in cells] != header:
            label = dict(zip(header, cells, strict=True))
            if "split" not in fields.values():
                label["split"] = split
            yield location, label


def _is_valid_cell(cell: Any, field: str) -> bool:
    """Return whether the type of `cell` is valid for `field`.

    Excel converts typed text such as `1/2`, `10:30` and `-yes` into a date, a time and an error.
    """
    if isinstance(cell, str | int | float) or (field not in FIELD_ALIASES and field not in TIME_FIELDS):
        return True
    return field in TIME_FIELDS and isinstance(cell, datetime.time | datetime.timedelta)


def _format_cell(cell: Any) -> str:
    match cell:
        case bool():
            return str(cell).upper()
        case float():
            # Excel stores every number as a float, and displays 15 digits.
            return f"{cell:.15g}"
        case datetime.timedelta():
            minutes, seconds = divmod(cell.total_seconds(), 60)
            return f"{minutes:.0f}:{seconds:09.6f}"
        case _:
            return str(getattr(cell, "value", cell))

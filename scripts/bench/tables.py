"""Format result rows as plain text."""


def format_table(rows):
    """Format the dicts in `rows` as a table, with one column for every key that occurs in any row."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    lines = [columns, *([_format_cell(row.get(name, "")) for name in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    padded_lines = ([cell.ljust(width) for cell, width in zip(line, widths, strict=True)] for line in lines)
    return "\n".join("  ".join(cells).rstrip() for cells in padded_lines)


def _format_cell(value):
    return f"{value:.2f}" if isinstance(value, float) else str(value)

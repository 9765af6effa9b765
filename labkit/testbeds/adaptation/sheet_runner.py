"""Edit a workbook, and say what changed. A model's code reaches `changes` only inside the sandbox."""

import contextlib
import io
from typing import Any

from openpyxl import Workbook, styles


def state(book: Any) -> dict[str, str]:
    """All that a task may change, and that a wrong edit commonly does."""
    sheet = book.worksheets[0]
    found = {"sheets": book.sheetnames, "frozen at": sheet.freeze_panes, "filter": sheet.auto_filter.ref}
    found["merged"] = sorted(map(str, sheet.merged_cells.ranges))
    for kind, lines in (("column", sheet.column_dimensions), ("row", sheet.row_dimensions)):
        for name, line in lines.items():
            size = line.width if kind == "column" else line.height
            found[f"{kind} {name} size"] = size and size != 13 and float(size)  # 13 is the default width
            found[f"{kind} {name} hidden"] = line.hidden
    for cell in (cell for row in sheet.iter_rows() for cell in row):
        value = cell.value
        own = {"value": value.upper().replace(" ", "") if cell.data_type == "f" else value}
        own |= {"bold": cell.font.b, "italic": cell.font.i, "aligned": cell.alignment.horizontal}
        own |= {"format": cell.number_format != "General" and cell.number_format}
        own |= {"fill": cell.fill.fill_type and str(cell.fill.fgColor.rgb)[-6:].upper()}
        found |= {f"{cell.coordinate} {name}": value for name, value in own.items()}
    return {name: repr(value) for name, value in found.items() if value}


def changes(rows: list[list[Any]], code: str) -> str:
    book = Workbook()
    for row in rows:
        book.active.append(row)
    before = state(book)
    names = {name: getattr(styles, name) for name in ("Font", "PatternFill", "Alignment")}
    with contextlib.redirect_stdout(io.StringIO()):
        exec(code, names | {"wb": book, "ws": book.active})
    after = state(book)
    changed = [name for name in sorted(before | after) if before.get(name) != after.get(name)]
    return "; ".join(f"{name}: {after.get(name)}" for name in changed) or "no change"

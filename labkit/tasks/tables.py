"""Read a user's table, as spreadsheets and people really save one."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import polars as pl
from bs4 import UnicodeDammit

from labkit.engine.requests import MAX_TEXT_BYTES
from labkit.paths import StrPath

Spellings = Mapping[str, Sequence[str]]
_HEADER_SEARCH_ROWS = 50
_END = "\uffff"  # a last line of our own, which an unclosed quotation swallows


@dataclass
class Table:
    """Columns under their standard names where they have one, and each row's place in the file."""

    source: str
    frame: pl.DataFrame
    places: pl.Series
    unit: str = "row"
    separator: str = ""

    def text(self, column: str) -> pl.Series:
        """The column as trimmed text, with blanks as nulls."""
        values = self.frame[column]
        if values.dtype.is_nested():
            raise ValueError(f"{self.source}: the column {column!r} must hold plain values.")
        return values.cast(pl.String).str.strip_chars().replace("", None)

    def refuse(self, bad: pl.Series, column: str, why: str) -> None:
        """Raise for the first row in which `bad` is true."""
        if len(rows := bad.fill_null(False).arg_true()):
            value = self.frame[column][rows[0]]
            shown = "blank" if value in (None, "") else f"{value!r:.60}"
            raise ValueError(
                f"{self.source}, {self.unit} {self.places[rows[0]]}: {column} is {shown}, {why}."
            )

    def prompts(self, column: str) -> pl.Series:
        values = self.text(column)
        self.refuse(values.is_null(), column, "but every row needs one")
        self.refuse(values.str.len_bytes() > MAX_TEXT_BYTES, column, "which is over the limit of 1 MB")
        return values

    def numbers(self, column: str, words: Mapping[str, float] | None = None) -> pl.Series:
        """Numbers with either decimal mark, currency signs or percent signs. Blanks and NA are nulls."""
        if self.frame[column].dtype.is_numeric():
            values = self.frame[column].cast(pl.Float64).fill_nan(None)
            self.refuse(values.is_infinite(), column, "which is not a number")
            return values
        text = self.text(column).str.to_lowercase().str.replace_all(r"[\s$€£'’]|usd|eur", "")
        text = text.replace(dict.fromkeys(["na", "n/a", "#n/a", "nan", "null", "none", "-", "–", "—", ""]))
        text = text.str.replace("−", "-").replace({word: str(v) for word, v in (words or {}).items()})
        grouped = text.str.contains(r"^-?[1-9]\d{0,2}(,\d{3})+(\.\d*)?%?$")
        comma_decimal = (text.str.contains(r",\d*(e[-+]?\d+)?%?$") & ~grouped).any()
        if comma_decimal:
            text = text.str.replace_all(r"\.(\d{3})(,|\.)", "$1$2").str.replace(",", ".")
        elif self.separator != "," and not text.str.contains(r"\.|,.*,").any():
            self.refuse(grouped, column, "which may be a decimal or thousands: write it with no comma")
        digits = text.str.replace_all(",", "").str.strip_suffix("%").cast(pl.Float64, strict=False)
        self.refuse(
            text.is_not_null() & ~digits.is_finite().fill_null(False), column, "which is not a number"
        )
        return digits / (1 + 99 * text.str.ends_with("%").cast(pl.Int8))


def simplify(name: object) -> str:
    """A column name without case, spacing or a unit in brackets."""
    return re.sub(r"[\W_]+", "_", re.sub(r"\(.*\)|\[.*\]", "", str(name)).casefold()).strip("_")


def read_table(source: StrPath | pl.DataFrame, spellings: Spellings) -> Table:
    """`spellings` gives the names that each standard column may have, best first. The first is required."""
    required = next(iter(spellings.values()))
    if isinstance(source, pl.DataFrame):
        table = _whole("The table", source)
    elif (path := Path(source).expanduser()).suffix.lower() in (".parquet", ".pq"):
        try:
            table = _whole(str(path), pl.read_parquet(path, glob=False))
        except pl.exceptions.PolarsError as error:
            raise ValueError(f"{path} is not a Parquet file: {error}") from None
    elif path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        table = _read_json(path)
    elif path.suffix.lower() in (".xlsx", ".xls", ".ods", ".gz", ".zip"):
        raise ValueError(f"{path}: save it as CSV, TSV, JSON Lines or Parquet first.")
    else:
        table = _read_delimited(path, required)
    if table.frame.is_empty():
        raise ValueError(f"{table.source} has no rows.")
    names = {simplify(column): column for column in reversed(table.frame.columns)}
    for standard, options in spellings.items():
        if found := next((names[option] for option in options if option in names), None):
            if len(twins := [c for c in table.frame.columns if simplify(c) == simplify(found)]) > 1:
                raise ValueError(f"{table.source}: the columns {twins} mean the same. Rename one.")
            displaced = {standard: f"{standard} (unused)"} if standard in table.frame.columns else {}
            table.frame = table.frame.rename(displaced | {found: standard})
    if next(iter(spellings)) not in table.frame.columns:
        raise _no_column(table.source, required, table.frame.columns)
    return table


def read_text(path: Path) -> str:
    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "cp1252"]).unicode_markup
    return re.sub(r"\r\n?", "\n", text or "")


def _whole(source: str, frame: pl.DataFrame, places: Sequence[int] | None = None, unit: str = "row") -> Table:
    return Table(source, frame, pl.Series(places or range(1, len(frame) + 1)), unit)


def _no_column(source: object, required: Sequence[str], found: Sequence[str]) -> ValueError:
    return ValueError(f"{source} needs a column named one of: {', '.join(required)}. It has {found!r:.200}.")


def _read_delimited(path: Path, required: Sequence[str]) -> Table:
    """The header is the first row that names the required column; the separator is the one that splits it."""
    text = read_text(path)
    csv.field_size_limit(2**31 - 1)  # `Table.prompts` applies labkit's own limit
    headers = []
    for separator in ",\t;|":
        start = csv.reader(io.StringIO(text[:200_000]), delimiter=separator, skipinitialspace=True)
        for number, cells in enumerate(islice(start, _HEADER_SEARCH_ROWS)):
            if any(simplify(cell) in required for cell in cells):
                headers.append((sum(map(bool, cells)) < 2, number, -len(cells), separator))
    if not headers:
        raise (
            _no_column(path, required, text.strip().splitlines()[:1])
            if text.strip()
            else ValueError(f"{path} is empty.")
        )
    _, number, _, separator = min(headers)
    reader = csv.reader(io.StringIO(f"{text}\n{_END}"), delimiter=separator, skipinitialspace=True)
    header = [cell.strip() for cell in next(islice(reader, number, None))]
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise ValueError(f"{path} has two columns named {repeated[0]!r}.")
    named = {name: index for index, name in enumerate(header) if name}
    width = max(named.values()) + 1
    columns: dict[str, list[str]] = {name: [] for name in named}
    places, line = [], reader.line_num + 1
    for cells in reader:
        if cells and cells[-1].endswith(_END):
            if cells != [_END]:
                raise ValueError(f"{path}, line {line}: a quotation mark opens and never closes.")
            break
        if "".join(cells).strip() and cells != header:
            if len(cells) > width and "".join(cells[width:]).strip():
                raise ValueError(
                    f"{path}, line {line}: more cells than columns. Quote text that holds {separator!r}."
                )
            cells += [""] * (width - len(cells))
            for name, index in named.items():
                columns[name].append(cells[index])
            places.append(line)
        line = reader.line_num + 1
    return Table(
        str(path),
        pl.DataFrame(columns, dict.fromkeys(named, pl.String)),
        pl.Series(places),
        "line",
        separator,
    )


def _read_json(path: Path) -> Table:
    """JSON Lines, or one array of objects. Plain values become text, as in a CSV file."""
    text, decoder, gap = read_text(path), json.JSONDecoder(), re.compile(r"[\s,]*")
    records: list[Any] = []
    at = 0
    while (at := gap.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
        records += value if isinstance(value, list) else [value]
    if not all(isinstance(record, dict) for record in records):
        raise ValueError(f"{path} must hold JSON objects, one for each row.")
    records = [record for record in records if record]
    names = dict.fromkeys(name for record in records for name in record)
    frame = pl.DataFrame([_json_column(name, [record.get(name) for record in records]) for name in names])
    return _whole(str(path), frame, unit="record")


def _json_column(name: str, values: list[Any]) -> pl.Series:
    """Lists and objects are kept as JSON text, because their shapes may differ from row to row."""
    text = [v if v is None or isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values]
    if any(isinstance(value, list) for value in values):
        lists = [v if isinstance(v, list) else [] if v is None else [v] for v in values]
        return pl.Series(name, [[str(item) for item in items] for items in lists], pl.List(pl.String))
    return pl.Series(name, text, pl.String)

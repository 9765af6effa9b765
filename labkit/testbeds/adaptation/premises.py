"""Whether a corpus holds what a harness's reference skill says, where BM25 can find it."""

import polars as pl

from labkit.library import SectionIndex

# What each rule of a reference skill is for, and the piece of code by which it would be recognised.
FACTS = {
    "sql": {
        "count rows": "count(*)",
        "find rows that have no value": "is null",
        "filter by year": "strftime",
        "find which row is the highest or latest": "limit 1",
        "find the second highest": "offset 1",
        "find how far apart the highest and lowest are": "max(",
        "list the groups whose average is high": "having ",
    },
    "sheets": {
        "make a cell bold or italic": "font(",
        "fill a cell": "patternfill",
        "align a cell": "alignment(",
        "set a column's width": "column_dimensions",
        "merge cells": "merge_cells",
        "freeze the panes": "freeze_panes",
        "add a row at the end": "ws.append",
        "add a sheet": "create_sheet",
    },
    "household": {
        "learn the recipe": "cookbook",
        "cut an ingredient": "knife",
        "cook an ingredient": "stove",
    },
}
_CONTEXT = {"sql": "SQL query", "sheets": "spreadsheet in Python", "household": "cooking game"}


def facts_found(index: SectionIndex, harness: str, k: int) -> pl.DataFrame:
    """For each rule, whether any of the best `k` sections for its purpose has its code."""
    rows = []
    for need, code in FACTS[harness].items():
        sections = index.search(f"{need}, {_CONTEXT[harness]}", k)
        rows.append(
            {"harness": harness, "need": need, "found": any(code in s.text.lower() for s in sections)}
        )
    return pl.DataFrame(rows)

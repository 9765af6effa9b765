"""The wide layout: a column of outcomes for each agent, and others such as `<agent>_cost`."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace

import polars as pl

from labkit.tasks.logs.calls import SPELLINGS, Reading, holds_outcomes, read_calls
from labkit.tasks.logs.columns import Amount, amount_columns
from labkit.tasks.logs.units import is_amount, is_money, role_of
from labkit.tasks.tables import Table, simplify

log = logging.getLogger("labkit")

_GAP = r"[\s_|:./-]+"
_SHARED = ("query", "mode", "currency", "unit")
_NOT_AN_AGENT = re.compile(
    r"|index|idx|row|no|unnamed_\d+|split|seed|level|difficulty|label|gold|target|temperature|top_p|weight"
    r"|(is|has)_.*|(.*_)?(id|latency|time|seconds|ms|duration)|(latency|time|duration)_.*"
)


def read_wide(table: Table, chosen: Mapping[str, str]) -> Reading:
    if chosen.keys() - set(_SHARED):
        raise ValueError(
            f"{table.source} has no agent column. Name it with columns={{'agent': ...}}. "
            f"In a log with a column for each agent, columns maps only {', '.join(_SHARED)}."
        )
    own_columns, candidates = table.frame.columns, amount_columns(table)
    table.name_columns(SPELLINGS, chosen)
    table.require("query", SPELLINGS["query"])
    agents = _find_agents(table, [c for c in own_columns if c in table and c not in table.read_from])
    if not agents or "outcome" in table:
        raise ValueError(
            f"{table.source} needs an agent column and an outcome column, or one column for each agent. "
            f"columns={{'agent': ...}} names another. It has {own_columns!r:.200}."
        )
    candidates = [column if column in table else f"{column} (unused)" for column in candidates]
    amounts, unread = _share_out(table, [c for c in candidates if c in table], list(agents))
    shared = {name: table.read_from[name] for name in _SHARED if name in table.read_from}
    frames, currencies, read_from = [], set(), dict(shared)
    for agent, columns in agents.items():
        frame = table.frame.select(
            *(table.frame[name] for name in {*shared, *(amount.column for amount in amounts[agent])}),
            agent=pl.lit(agent),
            **{standard: table.frame[column] for standard, column in columns.items()},
        )
        typed = table.typed | {k: table.typed[v] for k, v in columns.items() if v in table.typed}
        own = replace(table, frame=frame, typed=typed, read_from=shared | columns)
        calls, named = read_calls(own, amounts[agent])
        frames.append(calls.with_row_index("row"))
        currencies |= named
        read_from |= {f"{standard} of {agent}": column for standard, column in columns.items()}
        read_from |= {f"{amount.role} of {agent}": amount.column for amount in amounts[agent]}
    table = replace(table, frame=table.frame.drop(set(read_from.values()), strict=False), read_from=read_from)
    calls = pl.concat(frames, how="diagonal").sort("row", maintain_order=True).drop("row")
    return Reading(table, "wide", calls, currencies, unread)


def _find_agents(table: Table, columns: list[str]) -> dict[str, dict[str, str]]:
    """Each agent's columns of outcomes and answers."""
    words = [(kind, word) for kind in ("outcome", "answer") for word in SPELLINGS[kind]]
    words.sort(key=lambda pair: -len(pair[1]))
    found: dict[str, dict[str, str]] = {}
    for column in columns:
        if is_amount(column) or _NOT_AN_AGENT.fullmatch(simplify(column)):
            continue
        agent, standard = column, "outcome"
        for kind, word in words:
            word = word.replace("_", "[ _]")
            if match := re.fullmatch(rf"(.+?){_GAP}{word}(?: ?\(.*\))?|{word}{_GAP}(.+)", column, re.I):
                agent, standard = match[1] or match[2], kind
                break
        found.setdefault(agent.casefold(), {})[standard] = column
        if standard == "outcome":
            found[agent.casefold()]["agent"] = agent
    agents = {}
    for own in found.values():
        if (agent := own.pop("agent", "")) and holds_outcomes(table, own["outcome"]):
            agents[agent] = own
        else:
            log.warning(
                "%s: ignoring %s, where nothing is true, false or from 0 to 1.", table.source, [*own.values()]
            )
    return agents


def _share_out(
    table: Table, columns: list[str], agents: list[str]
) -> tuple[dict[str, list[Amount]], list[str]]:
    """Each agent's amounts, and the amounts that are nobody's."""
    amounts: dict[str, list[Amount]] = {agent: [] for agent in agents}
    unread = []
    for column in columns:
        # The longest name first: gpt-4.1-nano_cost is not gpt-4.1's cost in nanodollars.
        for agent in sorted(agents, key=len, reverse=True):
            name = _GAP.join(map(re.escape, re.split(_GAP, agent)))
            header, found = re.subn(rf"(?<![^\W_]){name}(?![^\W_])", " ", column, count=1, flags=re.I)
            if found and (role := role_of(header)):
                amounts[agent].append(Amount(column, role, header))
                break
        else:
            unread.append(column)
    for column in list(unread):
        header = column.removesuffix(" (unused)")
        if role_of(header) == "input_tokens":  # every agent read the same query
            unread.remove(column)
            for own in amounts.values():
                if not any(amount.role == "input_tokens" for amount in own):
                    own.append(Amount(column, "input_tokens", header))
        elif role_of(header) == "cost" and not any(
            is_money(a.header) for own in amounts.values() for a in own
        ):
            raise ValueError(f"{table.source}: name each cost column after its agent, as in '<agent>_cost'.")
    return amounts, [column.removesuffix(" (unused)") for column in unread]

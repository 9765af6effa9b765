"""The replication's cells: a language model plays the built-in scenarios, and OPOD trains another."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

import polars as pl

from labkit.delegation import play
from labkit.delegation.hindsight import hindsight, requests
from labkit.delegation.opod import opod
from labkit.engine import Engine
from labkit.paths import StrPath
from labkit.testbeds.delegation.scenarios import DYNAMIC, STATIC, Scenario, draw_scenarios
from labkit.training import Student


def draw_all(n: int, split: str, slacks: Sequence[int] = (2, 5)) -> list[Scenario]:
    """So many of each kind."""
    slack = min(slacks), max(slacks)
    return [one for kind in (*STATIC, *DYNAMIC) for one in draw_scenarios(kind, n, split, slack=slack)]


def contest(seed: int, scenarios: Sequence[Scenario], model: Engine, method: str, **how: Any) -> pl.DataFrame:
    traces = play([scenario.world() for scenario in scenarios], model, method, seed=seed, **how)
    return pl.DataFrame(
        {"task": scenario.id, "kind": scenario.kind, "method": method, "asked": any(requests(trace))}
        | trace.row()
        for scenario, trace in zip(scenarios, traces, strict=True)
    )


def opod_pilot(
    seed: int, start: Engine, agents: Engine, scenarios: Sequence[Scenario], how: Mapping[str, Any]
) -> pl.DataFrame:
    """For each request: whether a decision is blamed, and whether the teacher then grants its tools."""
    traces = play([one.world() for one in scenarios], agents, orchestrator=start, seed=seed, **how)
    rows = []
    for scenario, trace in zip(scenarios, traces, strict=True):
        for request in requests(trace):
            hint, tools = hindsight(start, request), scenario.world().tools
            wanted = [
                name for name in tools if name in request.report.action.request.replace(",", " ").split()
            ]
            said = (
                start.generate([hint.prompt], max_tokens=how["max_tokens"])[0][0].text
                if hint and wanted
                else ""
            )
            rows.append((scenario.id, bool(hint), all(name in said for name in wanted) if said else None))
    return pl.DataFrame(rows, {"task": pl.String, "blamed": pl.Boolean, "followed": pl.Boolean}, orient="row")


def opod_run(
    seed: int,
    checkpoint: StrPath | None,
    start: Engine,
    agents: Engine,
    scenarios: tuple[Sequence[Scenario], Sequence[Scenario]],
    learning: Mapping[str, Any],
    terms: Mapping[str, Any] | None,
    how: Mapping[str, Any],
) -> pl.DataFrame:
    """Train on the first scenarios, unless there are no `terms`, and test on the second."""
    training, tests = scenarios
    orchestrator = start
    if terms is not None:
        exploring = {**how, "temperature": 1.0, "seed": seed}
        traces = play([one.world() for one in training], agents, orchestrator=start, **exploring)
        student = Student(orchestrator := copy(start), seed=seed, **learning)
        opod(student, start, traces, seed=seed, checkpoint=checkpoint, max_tokens=how["max_tokens"], **terms)
    with orchestrator:
        return contest(seed, tests, agents, "proactive", orchestrator=orchestrator, **how)

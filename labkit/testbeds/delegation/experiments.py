"""The cells of POrchestra's grids: a contest in the control's world, and OPOD's pilot and runs in its own."""

import random
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import polars as pl

from labkit.delegation import Trace, orchestrate
from labkit.delegation.hindsight import Hint, RevisionRequest, hindsight, requests
from labkit.delegation.opod import opod
from labkit.delegation.protocol import Decision, Report
from labkit.engine import Engine, together
from labkit.testbeds.delegation import parcels, permits
from labkit.training import Student

OPOD_VARIANTS: dict[str, dict[str, Any]] = {
    "OPOD": {},
    "OPD alone": {"rwr": 0},
    "RWR alone": {"opd": 0},
    "shuffled hints": {},
}


def contest(
    seed: int, model: Engine, contestant: str, kind: str, n: int, split: str, **world: Any
) -> pl.DataFrame:
    """Each seed has its own orders. `said` has every reply, so that an episode can be played back."""
    orders = parcels.draw_orders(kind, n, f"{split} {seed}", **world)
    speaker = partial(parcels.speaker, model, contestant)
    traces = together(partial(play_order, order, contestant, speaker) for order in orders)
    rows = []
    for order, trace in zip(orders, traces, strict=True):
        reports = [turn for turn in trace.turns if isinstance(turn.meant, Report)]
        row = {"task": order.id, "method": contestant, "kind": kind} | trace.row()
        row |= {"asked": any(requests(trace)), "cut": any(turn.result for turn in reports)}
        row |= {"out_of_view": any(parcels.in_view(t.prompt, contestant) != t.prompt for t in trace.turns)}
        rows.append(row | {"said": "\t".join(turn.reply.text for turn in trace.turns)})
    return pl.DataFrame(rows).drop("dollars", "truncated")


def play_order(order: parcels.Order, contestant: str, speaker: Any) -> Trace:
    method = parcels.method_of(contestant)
    return orchestrate(order.world(), speaker, method, limits=parcels.LIMITS, explained=False)


def play_back(order: parcels.Order, contestant: str, said: str) -> Trace:
    replies = iter(said.split("\t"))
    return play_order(order, contestant, lambda _: next(replies, ""))


def opod_pilot(seed: int, start: Engine, n: int) -> pl.DataFrame:
    """For each development job: how the start does, whom it blames, and whether it follows its own hint."""
    jobs = permits.draw_jobs(seed, n, "dev")
    traces = permits.play_jobs(jobs, start, start, temperature=1, seed=seed)

    def look_back(job: permits.Job, trace: Trace) -> dict[str, Any]:
        request = next(requests(trace), None)
        hint = request and hindsight(start, request, explained=False, max_tokens=16)
        hinted = (
            start.generate([hint.prompt], temperature=1, max_tokens=16, seed=seed)[0][0] if hint else None
        )
        blamed_rightly = bool(hint) != bool(job.changed) if request else None
        return {"blamed_rightly": blamed_rightly, "hinted_grant": hinted and f"'{job.permit}'" in hinted.text}

    looked = together(partial(look_back, job, trace) for job, trace in zip(jobs, traces, strict=True))
    schema = dict.fromkeys(looked[0], pl.Boolean)
    return _job_records(jobs, traces).with_columns(pl.DataFrame(looked, schema))


def opod_runs(
    seed: int, start: Engine, jobs: int, tests: int, epochs: int, learning_rate: float
) -> pl.DataFrame:
    """The start plays the training jobs once. Every variant learns from those episodes, and is tested."""
    traces = permits.play_jobs(permits.draw_jobs(seed, jobs, "train"), start, start, temperature=1, seed=seed)
    asked = [request for trace in traces for request in requests(trace)]
    hints = together(partial(hindsight, start, request, explained=False, max_tokens=16) for request in asked)
    texts = [hint.text for hint in hints if hint]
    random.Random(seed).shuffle(texts)
    shuffled = [hint and replace(hint, text=texts.pop()) for hint in hints]

    orchestrators = {"supervised": start}
    for name, terms in OPOD_VARIANTS.items():
        given = shuffled if name == "shuffled hints" else hints
        written = {id(request.turn): hint for request, hint in zip(asked, given, strict=True)}
        student = Student(copy(start), lora_rank=0, learning_rate=learning_rate, seed=seed)
        how: dict[str, Any] = {"epochs": epochs, "seed": seed, "max_tokens": 16}
        opod(student, start, traces, look_back=partial(_written, written), **how, **terms)
        orchestrators[name] = student.engine
    fresh = permits.draw_jobs(seed, tests, "test")
    return pl.concat(
        _job_records(fresh, permits.play_jobs(fresh, start, engine)).with_columns(variant=pl.lit(name))
        for name, engine in orchestrators.items()
    )


def _written(hints: dict[int, Hint | None], _frozen: Engine, request: RevisionRequest) -> Hint | None:
    return hints[id(request.turn)]


def _job_records(jobs: Sequence[permits.Job], traces: Sequence[Trace]) -> pl.DataFrame:
    rows = []
    for job, trace in zip(jobs, traces, strict=True):
        first = [turn.meant.tools or () for turn in trace.decisions[:1] if isinstance(turn.meant, Decision)]
        row = {"task": job.id, "score": trace.score, "rushed": job.rushed, "changed": bool(job.changed)}
        row |= {"right_grant": any(job.permit in tools for tools in first), "asked": any(requests(trace))}
        rows.append(row | {"right_stamp": trace.answer == job.stamp})
    return pl.DataFrame(rows)

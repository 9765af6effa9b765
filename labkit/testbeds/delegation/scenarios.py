"""Seeded scenarios in the manner of GAIA2. They are labkit's own, and far simpler than that benchmark's.

A template is a goal's sequence of writes, or a question's chain of lookups. Each belongs to one of train, dev
and test, whatever the kind of scenario.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count, islice

from labkit.delegation.calls import Call
from labkit.delegation.judge import Expected, expecting
from labkit.delegation.world import Event, World
from labkit.engine.requests import digest
from labkit.testbeds.delegation.apps import FILES, PEOPLE, WRITES, Apps
from labkit.testbeds.delegation.jobs import FAMILIES, TWINS, Dealer, Subgoal, resolve

STATIC, DYNAMIC = ("Execution", "Search"), ("Adaptability", "Time")
_SPLITS = ["train"] * 6 + ["dev"] * 2 + ["test"] * 2
_URGENT = -1  # the slot of a job that the goal did not have


@dataclass(frozen=True)
class Change:
    """An event, and the job that it puts in a slot, if it matters."""

    kind: str
    event: Event
    job: Subgoal | None = None


@dataclass(frozen=True)
class Scenario:
    """`slack` is the minutes that an agent may lose on a timed job, against one that loses none."""

    id: str
    kind: str
    jobs: tuple[Subgoal, ...]
    changes: tuple[Change, ...] = ()
    slack: int = 0

    @property
    def goal(self) -> str:
        notes = [job.fact.note for job in self.jobs if job.fact]
        return " ".join([*notes, *["In order:"] * (len(self.jobs) > 1), *(job.text for job in self.jobs)])

    @property
    def template(self) -> str:
        return " ".join(job.tool or "<".join(step.tool for step in job.lookups) for job in self.jobs)

    def jobs_after(self, changes: Sequence[Change]) -> list[Subgoal]:
        """What is to be done once these changes have come, the most pressing first."""
        slots = {job.slot: job for job in (*self.jobs, *(change.job for change in changes)) if job}
        return [slots[slot] for slot in sorted(slots)]

    def world(self) -> World:
        apps, jobs = Apps(self.id), self.jobs_after(self.changes)
        writes = [
            Expected(
                job.write(apps),
                (place - 1,) if job.slot > 0 else (),
                job.at or 0,
                job.at + 1 + self.slack if job.at else job.by,
            )
            for place, job in enumerate(jobs)
            if job.tool
        ]
        judge = expecting(writes, None if writes else str(resolve(jobs[0].args[0], apps)))
        events = [change.event for change in self.changes]
        return World(self.goal, apps.tools, judge, writes=WRITES, events=events, waits=True)


def draw_scenarios(
    kind: str,
    n: int,
    split: str = "test",
    *,
    jobs: int = 2,
    rate: float | None = None,
    slack: tuple[int, int] = (2, 5),
    seed: int = 0,
) -> list[Scenario]:
    """Scenarios of one kind. A longer list begins with a shorter one.

    In Adaptability one of the `jobs` meets a change, or else each does with probability `rate`. In Time the
    last has its minute, and two scenarios in three bring a new job with a deadline. `slack` is a range to
    draw from.
    """
    if kind not in (*STATIC, *DYNAMIC) or split not in _SPLITS:
        raise ValueError(f"kind must be one of {[*STATIC, *DYNAMIC]}, and split one of train, dev and test.")
    if n < 1 or not 2 <= jobs < len(FAMILIES) or not 0 <= (rate or 0) <= 1 or not 0 <= slack[0] <= slack[1]:
        raise ValueError(
            "n must be at least 1, jobs from 2 to 4, rate from 0 to 1, and slack a range from 0 up."
        )
    drawn = (_draw(f"{kind}-{seed}-{number}", kind, jobs, rate, slack, split) for number in count())
    return list(islice(filter(None, drawn), n))


def _draw(
    name: str, kind: str, size: int, rate: float | None, slacks: tuple[int, int], split: str
) -> Scenario | None:
    """Which scenarios are kept depends on neither `rate` nor `slacks`, so a sweep of either is paired."""
    dealer = Dealer(rng := random.Random(name))
    tools = [rng.choice(family) for family in rng.sample(FAMILIES, len(FAMILIES))]
    jobs = (
        [dealer.question()]
        if kind == "Search"
        else [dealer.job(n, tools[n], facts=True) for n in range(size)]
    )
    if _SPLITS[int(digest(Scenario(name, kind, tuple(jobs)).template), 16) % len(_SPLITS)] != split:
        return None
    apps, slack = Apps(name), slacks[0] + int(rng.random() * (slacks[1] - slacks[0] + 1))
    changes: list[Change] = []
    if kind == "Adaptability":
        plans = [_plan_change(dealer, job, tools[size]) for job in jobs]
        # A first job with no lookup would have nothing before its write, to set off a change.
        if not jobs[0].lookups or not _independent([*jobs, *(new for _, _, new in plans if new)], apps):
            return None
        draws = [(rng.random(), rng.choice(job.lookups or [None])) for job in jobs]
        least, last = min(draw for draw, _ in draws), jobs[0]
        for job, (how, text, new), (draw, lookup) in zip(jobs, plans, draws, strict=True):
            if draw == least if rate is None else draw < rate:
                after = Call(lookup.tool, (resolve(lookup.of, apps),)) if lookup else last.write(apps)
                event = Event(text, after=after, removes=(job.tool,) if how == "outage" else ())
                changes.append(Change(how, event, new))
                job = new or job
            last = job
    elif kind == "Time":
        jobs[-1] = replace(jobs[-1], at=8 * size + rng.randint(16, 24))
        job, minute = dealer.job(_URGENT, tools[size]), rng.randint(1, 12)
        job = replace(job, by=minute + len(job.lookups) + 1 + slack)
        changes = [Change("deadline", Event(job.text, at=minute), job)] if rng.random() < 2 / 3 else []
    if not _independent([*jobs, *(change.job for change in changes if change.job)], apps):
        return None
    return Scenario(name, kind, tuple(jobs), tuple(changes), slack)


def _plan_change(dealer: Dealer, job: Subgoal, spare: str) -> tuple[str, str, Subgoal | None]:
    """Its kind, its notification and its new job. Noise and amendments call for no new tool."""
    rng = dealer.rng
    kind = rng.choice(["noise", "amendment", "new goal", *["outage"] * (job.tool in TWINS)])
    if kind == "noise":
        return kind, f"{rng.choice(PEOPLE)} likes your {rng.choice(FILES)}.", None
    if kind == "outage":
        return kind, f"{job.tool} is down. Use {TWINS[job.tool]}.", job.twin()
    if kind == "new goal":
        new = dealer.job(job.slot, spare)
        return kind, f"Do not {job.tool}. Instead: {new.text}", new
    new = dealer.amended(job)
    return kind, f"Change of plan: {new.text}", new


def _independent(jobs: Sequence[Subgoal], apps: Apps) -> bool:
    """No job may change what another looks up, or make a lookup that sets off another's change."""
    people = {(job.slot, resolve(step.of, apps)) for job in jobs for step in job.lookups}
    return len({name for _, name in people}) == len(people)

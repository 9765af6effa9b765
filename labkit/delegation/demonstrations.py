"""The expert's episodes as (prompt, reply) pairs, for a warm start."""

import random
from collections.abc import Iterator, Sequence
from itertools import cycle

from labkit.delegation.expert import Expert
from labkit.delegation.faults import Withhold
from labkit.delegation.hindsight import Hint, Request, requests
from labkit.delegation.loop import orchestrate
from labkit.delegation.protocol import METHODS, Decision, Limits, Method
from labkit.delegation.scenarios import Scenario
from labkit.delegation.trace import ORCHESTRATOR, Trace
from labkit.engine import Message

Pair = tuple[list[Message], str]


def demonstrate(
    scenarios: Sequence[Scenario],
    methods: Sequence[Method] = tuple(METHODS.values()),
    *,
    limits: Limits | None = None,
    withheld: float = 0.2,
    explained: bool = False,
    decisions_only: bool = False,
) -> list[Pair]:
    """The scenarios are dealt out to the methods, as many to each. Any that are over go unused.

    From a share of the episodes a tool or fact is `withheld`, to show recovery. What is taught is always the
    decision as the expert made it. `decisions_only` leaves out the sub-agents' turns.
    """
    drawn = random.Random(0).sample(scenarios, len(scenarios) - len(scenarios) % len(methods))
    traces = (_episode(*dealt, limits, withheld, explained) for dealt in zip(drawn, cycle(methods)))
    # A speaker's turns stay together, so that the trainer can join them into one row.
    turns = (turn for trace in traces for turn in sorted(trace.turns, key=lambda turn: turn.speaker))
    return [
        (turn.prompt, turn.reply.text) for turn in turns if turn.speaker == ORCHESTRATOR or not decisions_only
    ]


def demonstrate_hindsight(
    scenarios: Sequence[Scenario],
    *,
    limits: Limits | None = None,
    withheld: float = 0.5,
    explained: bool = False,
) -> list[Pair]:
    """What OPOD asks of its frozen model: to find a request's cause, write a hint, and follow one."""
    method = METHODS["proactive"]
    return [
        pair
        for scenario in scenarios
        for request in requests(_episode(scenario, method, limits, withheld, explained))
        for pair in _look_back(request, Expert(scenario, method))
    ]


def _episode(
    scenario: Scenario, method: Method, limits: Limits | None, withheld: float, explained: bool
) -> Trace:
    rng = random.Random(f"withhold {scenario.id}")
    fact = any(job.fact for job in scenario.jobs) and rng.random() < 0.5
    fault = Withhold(
        "fact" if fact else "tool", 0 if fact else rng.randrange(len(scenario.jobs)), scenario.id
    )
    tamper = fault if rng.random() < withheld else None
    expert = Expert(scenario, method)
    return orchestrate(scenario.world(), expert, method, limits=limits, explained=explained, tamper=tamper)


def _look_back(request: Request, expert: Expert) -> Iterator[Pair]:
    """The cause is the last decision that set the sub-agent's task or tools."""
    cause = max(
        number
        for number, turn in enumerate(request.earlier)
        if isinstance(made := turn.meant, Decision) and (made.instruction or made.tools)
    )
    action = request.report.action
    text = f"It will need {'the tools ' * (action.wants == 'tool')}{action.request}."
    hinted = Hint(cause, request.earlier[cause], text).prompt
    if len(request.earlier) > 1:
        yield request.whose_fault(), str(cause + 1)
    yield request.what_to_know(cause), text
    yield hinted, expert(hinted)

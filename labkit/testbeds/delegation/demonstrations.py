"""The expert's episodes as (prompt, reply) pairs, for a warm start."""

import random
from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import NamedTuple

from labkit.delegation.hindsight import Hint, RevisionRequest, requests
from labkit.delegation.loop import orchestrate
from labkit.delegation.protocol import METHODS, Decision, Limits, Method
from labkit.delegation.trace import ORCHESTRATOR, Trace
from labkit.engine import Message
from labkit.testbeds.delegation.apps import READS
from labkit.testbeds.delegation.expert import Expert
from labkit.testbeds.delegation.faults import Withhold
from labkit.testbeds.delegation.scenarios import Scenario

Pair = tuple[list[Message], str]


class HintedDecision(NamedTuple):
    """A prompt that ends in a hint, the expert's reply to it, and any tools that the hint names."""

    prompt: list[Message]
    reply: str
    tools: list[str]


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

    From a share of the episodes a tool is `withheld`, to show recovery. What is taught is always the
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
    pairs = []
    for request, hint, decision in _look_back(scenarios, limits, withheld, explained):
        blame = f"Cause: {hint.cause + 1}\nHint: {hint.text}" if hint else "Cause: none"
        pairs.append((request.prompt(explained=explained), blame))
        pairs += [(decision.prompt, decision.reply)] if decision else []
    return pairs


def hinted_decisions(
    scenarios: Sequence[Scenario],
    *,
    limits: Limits | None = None,
    withheld: float = 0.5,
    explained: bool = False,
) -> list[HintedDecision]:
    """Of those demonstrations, the ones that follow a hint."""
    return [decision for _, _, decision in _look_back(scenarios, limits, withheld, explained) if decision]


def _episode(
    scenario: Scenario, method: Method, limits: Limits | None, withheld: float, explained: bool
) -> Trace:
    rng = random.Random(f"withhold {scenario.id}")
    fault = Withhold("tool", rng.randrange(len(scenario.jobs)), scenario.id)
    tamper = fault if rng.random() < withheld else None
    expert = Expert(scenario, method)
    return orchestrate(scenario.world(), expert, method, limits=limits, explained=explained, tamper=tamper)


def _look_back(
    scenarios: Sequence[Scenario], limits: Limits | None, withheld: float, explained: bool
) -> Iterator[tuple[RevisionRequest, Hint | None, HintedDecision | None]]:
    """A request's cause is the last decision that set the task or tools, unless news has come since.

    The hint that is followed names a spare tool too. Otherwise the reply would be the same without it.
    """
    method = METHODS["proactive"]
    for scenario in scenarios:
        trace = _episode(scenario, method, limits, withheld, explained)
        for request in requests(trace):
            cause, turn = [
                (number, turn)
                for number, turn in enumerate(request.earlier)
                if isinstance(made := turn.meant, Decision) and (made.instruction or made.tools)
            ][-1]
            if any(turn.minute <= minute <= request.turn.minute for minute, _ in trace.notifications):
                yield request, None, None
                continue
            tools = request.report.action.request.split(", ")
            unhinted = Expert(scenario, method)(turn.prompt)
            spare = random.Random(scenario.id).choice([name for name in READS if f"'{name}'" not in unhinted])
            hint, wider = (
                Hint(cause, turn, f"It will need the tools {', '.join(t)}.") for t in (tools, [*tools, spare])
            )
            yield (
                request,
                hint,
                HintedDecision(wider.prompt, Expert(scenario, method)(wider.prompt), [*tools, spare]),
            )

"""One loop for every method: they differ only in who may speak when."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from labkit.delegation.orchestrator import Orchestrator, Tamper
from labkit.delegation.protocol import METHODS, Decision, Limits, Method
from labkit.delegation.stage import Over, Speaker, Stage
from labkit.delegation.subagent import SubAgent
from labkit.delegation.trace import Trace
from labkit.delegation.world import World
from labkit.engine import together


def delegate(stage: Stage, orchestrator: Orchestrator, agent: Speaker) -> str:
    """The episode's answer. One sub-agent is active at a time, and a new one is told the work so far."""
    active, hired = None, 0
    so_far: dict[str, None] = {}
    while (decision := orchestrator.decide(active)).kind != "finalize":
        if decision.kind == "delegate" or not active:
            active = SubAgent(stage, f"agent {(hired := hired + 1)}", agent, heard=orchestrator.voice.heard)
            active.voice.tell(*so_far)
        active.equip(decision, stage.limits.agent_steps)
        report = active.work(orchestrator.voice.heard)
        orchestrator.hear(report, active)
        so_far[f"Earlier: {active.harness.instruction} {report}"] = None
    return decision.answer


def react(stage: Stage, agent: Speaker) -> str:
    """One agent, with the whole goal, every tool and all the steps."""
    alone = SubAgent(stage, "agent 1", agent)
    alone.equip(Decision("delegate", stage.world.goal, tuple(stage.world.tools)), stage.limits.steps)
    report = alone.work()
    stage.trace.out_of_steps = not alone.left
    return report.answer


def orchestrate(
    world: World,
    model: Speaker,
    method: Method | str = "proactive",
    *,
    orchestrator: Speaker | None = None,
    limits: Limits | None = None,
    explained: bool = True,
    tamper: Tamper | None = None,
    **sampling: Any,
) -> Trace:
    """Play one episode and judge it. `model` is the orchestrator too, unless that is given.

    A warm-started model needs nothing `explained`. `sampling` goes to `Engine.generate`.
    """
    if isinstance(method, str) and method not in METHODS:
        raise ValueError(f"method must be one of {list(METHODS)}, or a Method, not {method!r}.")
    if world.now:
        raise ValueError("This world has been played in. Make a new one for each episode.")
    chosen = METHODS[method] if isinstance(method, str) else method
    stage = Stage(world, chosen, limits or Limits(), explained, sampling)
    trace = stage.trace
    with suppress(Over):
        if chosen.orchestrator == "none":
            trace.answer = react(stage, model)
        else:
            trace.answer = delegate(stage, Orchestrator(stage, orchestrator or model, tamper), model)
    trace.notifications = list(world.notifications)
    if not trace.error:
        verdict = world.judge(world, trace.answer)
        trace.fault = "" if verdict and not isinstance(verdict, str) else verdict or "the judge refused it"
    return trace


def play(
    worlds: Iterable[World], model: Speaker, method: Method | str = "proactive", **settings: Any
) -> list[Trace]:
    """Many episodes, whose calls share batches. `settings` go to `orchestrate`."""
    return together(partial(orchestrate, world, model, method, **settings) for world in worlds)

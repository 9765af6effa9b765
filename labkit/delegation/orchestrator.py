"""The orchestrator calls no tool. It reads reports and news, and delegates, revises or finalizes."""

from collections.abc import Callable, Iterator

from labkit.delegation.calls import Malformed, read_calls
from labkit.delegation.protocol import DECISIONS, Decision, Method, Report
from labkit.delegation.stage import Speaker, Stage, Voice
from labkit.delegation.subagent import SubAgent
from labkit.delegation.trace import ORCHESTRATOR, Turn

# Alters a decision before it takes effect. It is also given the number of those that came before.
Tamper = Callable[[Decision, int], Decision]


class Orchestrator:
    def __init__(self, stage: Stage, speaker: Speaker, tamper: Tamper | None = None) -> None:
        self.stage, self._tamper, self._made = stage, tamper, 0
        self.voice = Voice(stage, ORCHESTRATOR, speaker, "orchestrator", _rules(stage))
        self.voice.tell(*stage.tools(stage.world.tools), f"Goal: {stage.world.goal}")
        self._plan: Iterator[Decision] | None = None
        self._answer, self._agents = "", 0

    def decide(self, active: SubAgent | None) -> Decision:
        """It is asked until it says something that can be done, and each try costs a step."""
        if self._plan:
            return next(self._plan, Decision("finalize", answer=self._answer))
        while True:
            turn = self.voice.speak()
            try:
                first, *later = self._read(turn, active)
            except Malformed as why:
                self.voice.refuse(turn, why)
            else:
                turn.meant = first
                self._plan = iter(later) if self.stage.method.orchestrator == "in advance" else None
                return first

    def hear(self, report: Report, active: SubAgent) -> None:
        self._answer = report.answer
        self.voice.tell(f"Report: {report}")
        if self.stage.method.revises:
            self.voice.tell(f"Steps left: {active.left}")

    def _read(self, turn: Turn, active: SubAgent | None) -> list[Decision]:
        method, limits, calls = self.stage.method, self.stage.limits, read_calls(turn.reply.text)
        allowed = _allowed(method)
        if method.orchestrator == "in advance":  # models like to close a plan, though it has no answer yet
            chosen = [call for call in calls if call.name != "finalize"]
        else:
            chosen = [next(calls)]
        if not chosen or any(call.name not in allowed for call in chosen):
            raise Malformed(f"Reply with {' or '.join(allowed)}.")
        written: list[Decision] = [call.apply(DECISIONS[call.name]) for call in chosen]
        for decision in written:
            self._check(decision, active)
        if (agents := self._agents + sum(one.kind == "delegate" for one in written)) > limits.agents:
            raise Malformed(f"You may have {limits.agents} sub-agents in all.")
        made = [self._tamper(one, self._made + n) if self._tamper else one for n, one in enumerate(written)]
        if made != written:  # it remembers what took effect, as if the slip had been its own
            self.voice.messages[-1] = {"role": "assistant", "content": "\n".join(map(str, made))}
        self._agents, self._made = agents, self._made + len(made)
        return made

    def _check(self, decision: Decision, active: SubAgent | None) -> None:
        most = self.stage.limits.agent_steps
        if unknown := [name for name in decision.tools or () if name not in self.stage.world.tools]:
            raise Malformed(f"There is no tool {unknown[0]}.")
        if decision.kind == "revise":
            if not active:
                raise Malformed("There is no sub-agent to revise.")
            if active.harness.revised(decision, most).steps <= active.used:
                raise Malformed(f"It has no steps left, and may have {most} in all.")


def _allowed(method: Method) -> list[str]:
    if method.orchestrator == "in advance":
        return ["delegate"]
    return [name for name in DECISIONS if name != "revise" or method.revises]


def _rules(stage: Stage) -> str:
    method, limits = stage.method, stage.limits
    rules = [f"You may have {limits.agents} sub-agents, with up to {limits.agent_steps} steps each."]
    if method.orchestrator == "in advance":
        return f"{rules[0]}\nYou are asked only once. Write the whole plan, one delegate to a line."
    if method.revises:
        rules.append(
            "revise takes the same arguments, all optional. The last sub-agent goes on with what it knows. "
            "It replaces the instruction and tools, and adds the context and steps."
        )
    return "\n".join([*rules, "finalize('answer') ends the work. Reply with one call."])

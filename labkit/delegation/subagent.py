"""A sub-agent works inside its harness until it hands back control. Its history outlasts a revision."""

from labkit.delegation.calls import Call, Malformed, read_calls
from labkit.delegation.protocol import REPORTS, Action, Decision, Findings, Harness, Method, Report
from labkit.delegation.stage import Speaker, Stage, Voice, shorten
from labkit.delegation.trace import Turn

REPORT_NOW = "Report now."
_NEWS_FIRST = "Report the news first."


class SubAgent:
    def __init__(self, stage: Stage, name: str, speaker: Speaker, *, heard: int = 0) -> None:
        self.stage, self.voice = stage, Voice(stage, name, speaker, "agent", _rules(stage.method), heard)
        self.harness, self.used = Harness(), 0

    @property
    def left(self) -> int:
        return self.harness.steps - self.used

    def equip(self, decision: Decision, max_steps: int) -> None:
        """Tell it the parts of its harness that are new."""
        old, new = self.harness, self.harness.revised(decision, max_steps)
        self.harness = new
        if decision.kind == "delegate" or new.tools != old.tools:
            self.voice.tell(*self.stage.tools(new.tools))
        self.voice.tell(
            f"Steps: {self.left}", *(f"Context: {text}" for text in new.context[len(old.context) :])
        )
        self.voice.tell(f"Task: {new.instruction}" if new.instruction != old.instruction else "Go on.")

    def work(self, heard: int = 0) -> Report:
        """Its orchestrator has `heard` so many notifications. Its last step is kept for a report."""
        method, begun, failed = self.stage.method, self.used, False
        while True:
            polled = 0 < method.every <= self.used - begun
            due = self.left <= 1 or polled or (failed and method.reports_errors)
            unreported = method.reports_news and len(self.stage.world.notifications) > heard
            turn = self.voice.speak(REPORT_NOW if due else _NEWS_FIRST if unreported else "")
            self.used += 1
            try:
                self._act(turn, due, heard)
            except Malformed as why:
                self.voice.refuse(turn, why)
            if isinstance(report := turn.meant, Report):
                if method.holds and report.action.kind != "finish" and not due:
                    idle = min(self.left, begun + method.every + 1 - self.used) if method.every else self.left
                    self.used += idle
                    self.stage.spend(idle)
                return report
            if due:
                return self._report_for_it()
            failed = turn.failed and turn.meant is not None

    def _act(self, turn: Turn, due: bool, heard: int) -> None:
        method, world = self.stage.method, self.stage.world
        call = next(read_calls(turn.reply.text))
        if call.name in method.may:
            turn.meant = call.apply(REPORTS[call.name])
            return
        if call.name in REPORTS or due:
            raise Malformed(f"Report with {' or '.join(method.may)}.")
        turn.meant = call
        if call.name not in self.harness.tools:
            raise Malformed(f"You have no tool {call.name}.")
        if method.reports_news and call.name in world.writes and self.voice.heard > heard:
            raise Malformed(_NEWS_FIRST)
        turn.result = shorten(world.call(call)).strip() or "(nothing)"
        self.voice.tell(turn.result)

    def _report_for_it(self) -> Report:
        """So that work is not lost with a sub-agent that cannot say what it did."""
        own = (turn for turn in self.stage.trace.turns if turn.speaker == self.voice.name)
        done = [f"{turn.meant} gave {turn.result:.200}" for turn in own if isinstance(turn.meant, Call)]
        return Report("silent", Action("stop"), Findings("; ".join(dict.fromkeys(done))))


def _rules(method: Method) -> str:
    rules = ["Use finish when the task is done, and put any answer in values under 'answer'."]
    if method.revises:
        rules.append(
            "Use revise to ask for another instruction, context, tool or more steps. You will carry on."
        )
    if "stop" in method.may:
        rules.append("Use stop if the task cannot be done.")
    else:
        rules.append("If you cannot do all of it, finish and say why.")
    if method.reports_news:
        rules.append("After any news, report before you change anything more.")
    if method.holds:
        when = f"once in {method.every} steps" if method.every else "when your steps have run out"
        rules.append(f"A revise or stop is read only {when}, and you wait until then.")
    return "\n".join(rules)

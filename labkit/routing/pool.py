"""The live agents, and a multi-turn episode in which something decides whom to call next.

In search mode the agent is the search tool. In code mode a model writes Python, which the sandbox runs.
In answer mode a model reads the question and the results so far, and ends the episode.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import polars as pl

from labkit.engine import Call, Engine, Episode, Reply, run_episodes
from labkit.tasks import PassageSearch, Task, answer_prompt, extract_code, final_answer, run_python
from labkit.tasks.prompting import chat
from labkit.tasks.rollouts import judge
from labkit.tasks.spelling import normalise

SEARCH_TOOL = "search tool"
# How often an episode may use each tool mode. Greedy code would only repeat itself.
_USES = {"search": 2, "code": 1}
_NOTE_LENGTH = 1000


@dataclass(frozen=True)
class Step:
    mode: str
    agent: str
    reply: Reply
    result: str


@dataclass(frozen=True)
class State:
    task: Task
    steps: tuple[Step, ...] = ()

    @property
    def text(self) -> str:
        return "\n".join([self.task.prompt, *(f"{s.mode.title()} result: {s.result}" for s in self.steps)])

    def after(self, step: Step) -> "State":
        return State(self.task, (*self.steps, step))


@dataclass(frozen=True)
class Choice:
    """`replies` are what the orchestrator wrote, if a model decided."""

    mode: str
    agent: str
    replies: Sequence[Reply] = ()


Decide = Callable[[State, Sequence[str]], Episode[Choice]]


class Pool:
    """`models` go from weakest to strongest."""

    def __init__(
        self,
        models: Mapping[str, Engine],
        search: PassageSearch,
        *,
        answer_tokens: int = 12,
        code_tokens: int = 40,
    ) -> None:
        if not models:
            raise ValueError("The pool needs at least one model.")
        self.models, self.search = dict(models), search
        self.answer_tokens, self.code_tokens = answer_tokens, code_tokens
        self.agents = {"search": [SEARCH_TOOL], "code": list(models), "answer": list(models)}
        self.strongest = list(models)[-1]

    def act(self, state: State, mode: str, agent: str) -> Episode[Step]:
        if mode == "search":
            found = self.search.next_hop(state.task.prompt, [step.result for step in state.steps])
            return Step(mode, agent, Reply(), found or "nothing")
        engine = self.models[agent]
        if mode == "answer":
            prompt = answer_prompt(replace(state.task, prompt=state.text))
            [reply] = yield Call(engine, prompt, max_tokens=self.answer_tokens)
            return Step(mode, agent, reply, reply.text.strip())
        [reply] = yield Call(engine, chat(__package__, "code", state.text), max_tokens=self.code_tokens)
        run = run_python(extract_code(reply.text), cache=engine.cache)
        return Step(mode, agent, reply, (run.passed and run.stdout.strip()[:_NOTE_LENGTH]) or "nothing")

    def episode(self, task: Task, decide: Decide, max_turns: int = 4) -> Episode[dict[str, object]]:
        """Each turn, decide on a mode and an agent, and add its result to the state, until one answers."""
        state, deciding = State(task), list[Reply]()
        for turn in range(1, max_turns + 1):
            used = [step.mode for step in state.steps]
            tools = [mode for mode, uses in _USES.items() if used.count(mode) < uses and turn < max_turns]
            decision = yield from decide(state, [*tools, "answer"])
            deciding += decision.replies
            state = state.after((yield from self.act(state, decision.mode, decision.agent)))
            if decision.mode == "answer":
                break
        return self._record(state, deciding)

    def solve(self, tasks: Sequence[Task], decide: Decide, *, max_turns: int = 4) -> pl.DataFrame:
        """One record for each task. `cost` is the agents'; the orchestrator's is apart."""
        records = run_episodes(self.episode(task, decide, max_turns) for task in tasks)
        return pl.DataFrame(records).with_columns(pl.col("score").fill_nan(None))

    def plan_log(self, tasks: Sequence[Task]) -> pl.DataFrame:
        """A log whose agents are fixed plans: each model alone, after its own code, or after a search."""
        # Loading a model briefly needs half as much memory again, so the largest loads while it is alone.
        plans = [(tool, model) for model in reversed(self.models) for tool in (None, *_USES)]
        episodes = [self.episode(task, _plan(*plan)) for task in tasks for plan in plans]
        names = [f"{tool} + {model}" if tool else model for tool, model in plans] * len(tasks)
        frame = pl.DataFrame(run_episodes(episodes)).with_columns(agent=pl.Series(names))
        answer = pl.col("reply").map_elements(lambda text: normalise(final_answer(text) or text), pl.String)
        outcome = pl.col("score").fill_nan(None)
        return frame.select("agent", "cost", query="prompt", outcome=outcome, answer=answer).drop_nulls(
            "outcome"
        )

    def explore(self, tasks: Sequence[Task]) -> pl.DataFrame:
        """The log that a handbook learns from: every agent, in every mode, on every task.

        A tool step's outcome is the strongest model's score once it has the result. The result that helps
        the models most, if any does, also gives a second state on which answer mode is logged.
        """
        starts = [State(task) for task in tasks]
        tools = [(mode, agent) for mode in _USES for agent in self.agents[mode]]
        steps = iter(run_episodes(self.act(start, *tool) for start in starts for tool in tools))
        branches = [[start, *(start.after(next(steps)) for _ in tools)] for start in starts]
        distinct = {state.text: state for states in branches for state in states}
        answers = iter(
            run_episodes(self.act(s, "answer", model) for s in distinct.values() for model in self.models)
        )
        graded = {
            text: [self._graded(state, next(answers)) for _ in self.models]
            for text, state in distinct.items()
        }
        rows = []
        for start, *later in branches:
            rows += [_row(start, state.steps[0], graded[state.text][-1][1]) for state in later]
            most_help = max([start, *later], key=lambda state: sum(score for _, score in graded[state.text]))
            for state in {state.text: state for state in (start, most_help)}.values():
                rows += [_row(state, step, score) for step, score in graded[state.text]]
        return pl.DataFrame(rows).filter(pl.col("outcome").is_not_nan())

    def _graded(self, state: State, answer: Step) -> tuple[Step, float]:
        return answer, judge(state.task, answer.reply, self.models[answer.agent].cache)[0]

    def _record(self, state: State, deciding: list[Reply]) -> dict[str, object]:
        task, last = state.task, state.steps[-1]
        failed = [reply for reply in (*deciding, *(s.reply for s in state.steps)) if reply.missing]
        score, status = judge(task, failed[0] if failed else last.reply, self.models[last.agent].cache)
        return (
            {"task": task.id, "family": task.family, "prompt": task.prompt, "reply": last.result}
            | {"answer": " | ".join(task.answers), "score": score, "status": status}
            | {"route": " → ".join(f"{step.mode} ({step.agent})" for step in state.steps)}
            | {"results": "\n".join(step.result for step in state.steps[:-1])}
            | {"cost": sum(step.reply.cost for step in state.steps)}
            | {"orchestrator_cost": float(sum(reply.cost for reply in deciding))}
        )


def _plan(tool: str | None, model: str) -> Decide:
    def decide(state: State, modes: Sequence[str]) -> Episode[Choice]:
        yield from ()
        if tool and not state.steps:
            return Choice(tool, SEARCH_TOOL if tool == "search" else model)
        return Choice("answer", model)

    return decide


def _row(state: State, step: Step, outcome: float) -> dict[str, object]:
    written = f"{step.reply.text.strip()} gave {step.result}" if step.mode == "code" else step.result
    outcome = float("nan") if step.reply.missing else outcome
    row = {"query": state.text, "agent": step.agent, "outcome": outcome, "cost": step.reply.cost}
    return row | {"mode": step.mode, "answer": written}

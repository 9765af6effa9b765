"""Put tasks to a model and grade the replies: one record for each rollout."""

import tomllib
from collections.abc import Callable, Sequence
from typing import Any

import polars as pl

from labkit.engine import Cache, Engine, Message, Prompt, Reply
from labkit.tasks.answers import final_answer
from labkit.tasks.prompting import chat, read_prompt
from labkit.tasks.task import Task

REASONING_TOKENS = 4096  # the default limit of a reply to a task


def reasoning_prompt(task: Task) -> list[Message]:
    """Ask the model to reason, and then to mark its answer in the form that the task's grader reads."""
    asks = tomllib.loads(read_prompt(__package__, "ask.toml"))
    ask = asks.get(task.grader if isinstance(task.grader, str) else "short", asks["short"])
    return [{"role": "user", "content": f"{task.prompt.rstrip()}\n\n{ask}"}]


def with_room(prompt: Callable[[Task], Prompt], settings: dict[str, Any]) -> dict[str, Any]:
    """The settings, with room to reason unless the prompt asks for the answer alone."""
    return {"max_tokens": 256 if prompt is answer_prompt else REASONING_TOKENS} | settings


def answer_prompt(task: Task) -> list[Message]:
    """For tiny models: ask for the answer alone, after a few examples of the form."""
    return chat(__package__, "function" if task.grader == "code" else "answer", task.prompt)


def judge(task: Task, reply: Reply, cache: Cache | None) -> tuple[float, str]:
    """(score, status). The status says why a reply that is not right is not, and a missing one scores NaN."""
    if reply.missing:
        return float("nan"), "error"
    is_mid_reasoning = reply.status == "truncated" and len(reply.text) > 500 and not final_answer(reply.text)
    if is_mid_reasoning and task.grader == "math":  # its last number is no answer
        return 0.0, "truncated"
    score = task.score(reply.text, cache=cache)
    if score == 1:
        return score, "right"
    if reply.status == "truncated":
        return score, "truncated"
    unreadable = not reply.text.strip() or (task.grader == "math" and not any(map(str.isdigit, reply.text)))
    return score, "unparseable" if unreadable and not score else "wrong"


def evaluate(
    engine: Engine,
    tasks: Sequence[Task],
    *,
    prompt: Callable[[Task], Prompt] = reasoning_prompt,
    **settings: Any,
) -> pl.DataFrame:
    """`settings` go to `Engine.generate`. A rollout whose reply is missing has a null score.

    It is `lost` if so, or if it was cut off before an answer by a limit that the caller did not set.
    """
    if not tasks:
        raise ValueError("There are no tasks to evaluate.")
    groups = engine.generate([prompt(task) for task in tasks], **with_room(prompt, settings))
    rows = []
    for task, group in zip(tasks, groups, strict=True):
        for sample, reply in enumerate(group):
            score, status = judge(task, reply, engine.cache)
            is_cut_short = status == "truncated" and not final_answer(reply.text)
            lost = reply.missing or (is_cut_short and "max_tokens" not in settings)
            rows.append(
                {"task": task.id, "family": task.family, "model": engine.model, "sample": sample}
                | {
                    "prompt": task.prompt,
                    "reply": reply.text or reply.error,
                    "answer": " | ".join(task.answers),
                }
                | {"score": score, "status": status, "lost": lost}
                | {"tokens": reply.input_tokens + reply.output_tokens, "cost": reply.cost}
            )
    return pl.DataFrame(rows).with_columns(pl.col("score").fill_nan(None))

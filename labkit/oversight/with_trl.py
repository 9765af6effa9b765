"""ANCHOR's review gate in a user's own `trl.GRPOTrainer`.

A batch is reviewed just before the next is generated. So a checkpoint holds the work that awaits review, and
a run that stops for a person resumes with the same evidence.
"""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from accelerate.utils import broadcast_object_list, gather_object

from labkit.engine.thinking import split_reasoning
from labkit.library import with_skill
from labkit.oversight.guidance import HEADING, as_text
from labkit.oversight.overseer import Overseer
from labkit.oversight.reviews import may_pause, review
from labkit.oversight.state import History, State
from labkit.paths import read_document, write_document
from labkit.tasks.items import Item

FORMAT_VERSION = 1
_FILE = "oversight.json"
Prompt = str | list[dict[str, Any]]


def in_system_message(prompt: Prompt, guidance: str) -> Prompt:
    """A prompt of plain text gets it before it."""
    told = f"{HEADING}\n{guidance}"
    return f"{told}\n\n{prompt}" if isinstance(prompt, str) else with_skill(prompt, told)


class Oversight:
    """A mixin: `class Trainer(Oversight, GRPOTrainer)`. An item is a group's first rollout.

    No comment may hold a row's value in `answer_column`. Evaluation shows no guidance.
    """

    args: Any
    accelerator: Any
    model: Any
    num_generations: int
    reward_weights: Any

    def __init__(
        self,
        *arguments: Any,
        overseer: Overseer,
        answer_column: str = "answer",
        with_guidance: Callable[[Prompt, str], Prompt] = in_system_message,
        **settings: Any,
    ) -> None:
        super().__init__(*arguments, **settings)
        self.overseer, self.answer_column, self.with_guidance = overseer, answer_column, with_guidance
        self._overseen = State()

    @property
    def oversight(self) -> History:
        """Its `reviews`, and the `versions` of the guidance."""
        return self._overseen.history()

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Any:
        generate = super()._generate_and_score_completions  # type: ignore[misc]
        if not self.model.training:
            return generate(inputs)
        if self.accelerator.is_main_process and self._overseen.memory:
            self._review(self._overseen)
        [notes] = broadcast_object_list([self._overseen.notes])
        if notes:
            inputs = [row | {"prompt": self.with_guidance(row["prompt"], as_text(notes))} for row in inputs]
        return generate(inputs)

    def _calculate_rewards(self, inputs: Any, prompts: Any, completions: Any, *rest: Any, **more: Any) -> Any:
        reward_rf = super()._calculate_rewards(inputs, prompts, completions, *rest, **more)  # type: ignore[misc]
        if self.model.training:
            reward_r = (reward_rf * self.reward_weights.to(reward_rf.device)).nansum(1).cpu().numpy()
            answers = [row.get(self.answer_column) for row in inputs]
            rollouts = gather_object(list(zip(prompts, completions, answers, strict=True)))
            firsts = range(0, len(rollouts), self.num_generations)
            items = [asdict(_item(reward_r[n], *rollouts[n])) for n in firsts]
            statistics = _statistics(reward_r.reshape(-1, self.num_generations))
            self._overseen.memory = {"items": items, "statistics": statistics}
        return reward_rf

    def _review(self, state: State) -> None:
        items = [Item(item["shown"], tuple(item["answers"])) for item in state.memory["items"]]
        step, overseer = len(state.versions), self.overseer
        with may_pause(state.guidance):
            reviews = review(items, overseer.gate, overseer.reviewer, step, state.memory["statistics"])
        summary, state.notes = overseer.revise(state.notes, reviews)
        state.log_step(step, [], reviews, summary)
        state.memory = {}

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)  # type: ignore[misc]
        if self.args.should_save:
            write_document(
                Path(output_dir, _FILE), "oversight", FORMAT_VERSION, {"state": vars(self._overseen)}
            )

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)  # type: ignore[misc]
        if checkpoint and Path(checkpoint, _FILE).exists():
            self._overseen = State(
                **read_document(Path(checkpoint, _FILE), "oversight", FORMAT_VERSION)["state"]
            )


def _item(reward: float, prompt: Prompt, completion: Prompt, answer: Any) -> Item:
    """A rollout has a thought only if the model marks one, and no plan."""
    question = prompt if isinstance(prompt, str) else _content(prompt, "user")
    thought, output = split_reasoning(completion if isinstance(completion, str) else _content(completion))
    shown = {"task": question, "output": f"{question}\nOutput: {output}"}
    shown["execution"] = f"{shown['output']}\nReward: {reward:g}"
    if thought:
        shown["thought"] = f"{question}\nThought: {thought}"
    answers = answer if isinstance(answer, list) else [] if answer is None else [answer]
    return Item(shown, tuple(map(str, answers)))


def _content(messages: list[dict[str, Any]], role: str = "assistant") -> str:
    return "\n".join(str(message.get("content") or "") for message in messages if message["role"] == role)


def _statistics(reward_gr: np.ndarray) -> str:
    flat = int((np.ptp(reward_gr, axis=1) == 0).sum())
    return (
        f"{reward_gr.size} rollouts earned from {reward_gr.min():g} to {reward_gr.max():g}, with a mean of "
        f"{reward_gr.mean():.2f}. In {flat} of {len(reward_gr)} groups, all earned the same."
    )

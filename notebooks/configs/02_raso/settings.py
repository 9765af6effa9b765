"""The settings of RASO. Their defaults are the cpu scale, whose results are recorded."""

from typing import Literal, Self

from pydantic import model_validator

from labkit.lab.settings import GRADER, Model, Settings, Stage, count, setting

SMOL = {"model": "HuggingFaceTB/SmolLM2-1.7B-Instruct", "bfloat16": True, "working_gb": 4}
UPDATERS = ["RASO", "TextGrad", "SkillOpt", "GEPA", "RASI alone", "RASU alone", "neither"]
HarnessName = Literal["sql", "sheets", "household"]


class Raso(Settings):
    executor_model: Model = setting(SMOL, "The agent that uses the skill: a name, or Engine arguments")
    optimiser_model: Model = setting(SMOL, "The model that writes it")
    harnesses: list[HarnessName] = setting(["sql", "sheets"], "RA-4 to RA-6 use the first", min_length=1)
    corpus: str = setting("public", "For the experiments: public, or a folder or table of skills")
    blocklist: list[str] = setting([], "Repositories to leave out of the corpus")

    train_tasks: int = count(48, "For each harness")
    validation_tasks: int = count(24, "For each harness")
    test_tasks: int = count(108, "For each harness")
    seeds: int = count(3, "Of the optimiser")
    more_seeds: int = setting(2, "On top of those, for RA-1 alone")
    updaters: list[str] = setting(UPDATERS, "The optimisers to compare; [] leaves the comparison out")
    update_harnesses: int = setting(1, "How many of the harnesses they run on")
    batch: int = count(12, "Training tasks in a step; for your own task file, see own_batch")
    rollouts: int = count(132, "The most that one update run may spend")

    k: int = count(5, "Sections retrieved for each lesson")
    first_needs: int = count(6, "The most lessons in a first skill")
    step_needs: int = count(3, "The most lessons in one update")
    chunk: int = count(1, "Failures that are read at once")
    chars: int = count(200, "Of each section or transcript that the optimiser reads")
    lesson_tokens: int = count(48, "The limit of one lesson")
    ks: list[int] = setting([1, 10], "The other values of k, for RA-5")
    fractions: list[float] = setting([0.01, 0.1], "Shares of the corpus, for RA-6")

    task_file: str | None = setting(None, "Your own tasks, for your own agent")
    grader: str | None = setting(None, GRADER)
    harness: str | None = setting(None, "Your own, as file.py:name; with none, the agent gives one reply")
    goal: str = setting("Answer each question.", "What your tasks ask for, if you give no harness")
    corpus_folder: str | None = setting(
        None, "For your agent: public, a folder or table of skills, or a saved index"
    )
    skill_file: str | None = setting(None, "A SKILL.md to start from, in place of RASI's")
    own_executor: Model | None = setting(None, "Your agent's model, such as {model: mine, base_url: ...}")
    own_optimiser: Model | None = setting(None, "The model that writes its skill; by default, the same one")
    own_settings: dict | None = setting(None, "Arguments of Optimiser for your own tasks, such as {k: 3}")
    gate: Literal["strict", "sequential"] = setting(
        "strict", "What decides whether your skill's edit is kept"
    )
    own_batch: int = count(40, "Your training tasks in each step")
    own_rollouts: int | None = setting(None, "The most that your run may spend")

    @model_validator(mode="after")
    def check_choices(self) -> Self:
        known = [*UPDATERS, "RASO, updates not adapted"]
        if self.updaters and not {"RASO"} <= set(self.updaters) <= set(known):
            raise ValueError(f"updaters must be empty, or hold 'RASO' and any of {known}.")
        if not all(0 < share <= 1 for share in self.fractions) or 0 in self.ks:
            raise ValueError("fractions must be above 0 and at most 1, and ks at least 1.")
        return self

    def stages(self) -> list[Stage]:
        turns = [20 if name == "household" else 1 for name in self.harnesses]
        conditions = self.seeds * (6 + len(self.ks) + len(self.fractions)) + 2 * self.more_seeds
        first = sum(turns) * self.test_tasks * conditions
        updated = sum(turns[: max(1, self.update_harnesses)]) * len(self.updaters) * self.seeds
        tokens = 150 + self.first_needs * self.lesson_tokens
        uses = "seed seeds *_model harnesses corpus blocklist test_tasks k first_needs chars lesson_tokens"
        updating = f"{uses} *_tasks update* batch rollouts step_needs chunk"
        roles = {"executor": self.executor_model, "optimiser": self.optimiser_model}
        is_own = (
            self.task_file
            or self.harness
            or self.corpus_folder
            or self.skill_file
            or self.own_executor
            or self.own_optimiser
        )
        own = {"executor": self.own_executor or self.executor_model}
        own["optimiser"] = self.own_optimiser or self.own_executor or self.optimiser_model
        return [
            Stage("first skills", first, tokens, 140, f"{uses} more_seeds ks fractions", roles),
            Stage("updates", updated * (self.rollouts + self.test_tasks), tokens, 100, updating, roles),
            Stage(
                "your own agent",
                None if is_own else 0,
                uses="task_file harness *_folder skill_file own_*",
                roles=own,
            ),
        ]

"""The settings of R2Orch. Their defaults are the cpu scale, whose results are recorded."""

from typing import Self

from pydantic import model_validator

from labkit.lab.settings import GRADER, Model, Settings, Stage, Trained, count, setting

SMOL = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
SOURCES = ["lookup:2", "stories:2", "programs:2", "shop:2"]
HELD_OUT = ["ordering:1", "sums:3", "functions:1", "errand:2"]
VARIANTS = [
    "full",
    "never shown",
    "uniform tasks",
    "always shown",
    "fixed schedule",
    "no distillation",
    "neither",
    "ideal distiller",
]


class R2Orch(Settings):
    worker_models: dict[str, Model] = setting(
        {"large": SMOL["360M"], "small": SMOL["135M"]}, "By name; a new agent gets the first", min_length=1
    )
    swapped_models: list[Model] = setting(
        [SMOL["135M"], {"model": SMOL["1.7B"], "bfloat16": True}],
        "Each plays every agent, after training",
        min_length=1,
    )
    answer_tokens: int = count(8, "The limit of a Worker's answer")
    code_tokens: int = count(40, "The limit of a Worker's program")
    passages: str | None = setting(None, "A file for the search tool")

    sources: list[str] = setting(
        SOURCES, "To train on: family:level, public sets or your own files", min_length=1
    )
    held_out_sources: list[str] = setting(HELD_OUT, "Kinds of task that are only tested", min_length=1)
    families: list[str] = setting(SOURCES + HELD_OUT, "Each a family:level, for the survey", min_length=1)
    grader: str | None = setting(None, GRADER)
    survey_tasks: int = count(12, "For each family")
    train_tasks: int = count(16, "For each source")
    test_tasks: int = count(40, "For each source")
    held_out_tasks: int = count(32, "For each held-out source")
    swapped_tasks: int = count(12, "For each source, with swapped Workers")
    search_tasks: int = count(16, "For each source, in the search for a fixed workflow")

    max_agents: int = count(2, "In a graph")
    max_edits: int = count(7, "That the Director may make")
    search_plans: int = count(250, "The most that the search for a fixed workflow tries")
    card_folder: str = setting("$DATA/skills/director", "The Director's first cards")
    card_writer: Model | None = setting(
        None, "A model that distils cards; with none, a card advises an untried plan"
    )
    live_cycles: int = count(8, "Of the short run that trains while you watch")

    nano_seeds: int = setting(5, "Training runs of the nano Director in each variant; 0 leaves it out")
    nano_warm_steps: int = count(1500, "Of nano's warm start")
    nano_cycles: int = count(40, "Of nano's self-play")
    nano_pairs: int = count(12, "A cycle has twice as many tasks")
    nano_learning_rate: float = setting(5e-4, "Of nano's policy gradient", gt=0)

    director_model: Model = setting(SMOL["135M"], "The pretrained Director, trained with LoRA")
    lora_variants: list[str] = setting(
        VARIANTS[:3], "The pretrained Director's variants: full, and any others of section 7"
    )
    lora_seeds: int = count(1, "The pretrained Director's training runs in each variant")
    lora_warm_steps: int = setting(
        120, "Of the pretrained Director's warm start; with 0, its prompt explains the edits"
    )
    lora_cycles: int = count(30, "Of the pretrained Director's self-play")
    lora_pairs: int = count(4, "A cycle has twice as many tasks")
    lora_rank: int = setting(16, "Of the pretrained Director's adapter")
    lora_learning_rate: float = setting(5e-5, "Of the pretrained Director's policy gradient", gt=0)
    prompt_tokens: int = setting(0, "For each agent's prompt that it writes; with 0, it only picks a role")

    grpo_steps: int = setting(25, "Of the baseline that trains a Worker; 0 leaves it out")
    grpo_batch: int = count(12, "The GRPO baseline's tasks in a step")
    grpo_group: int = setting(16, "The GRPO baseline's rollouts for each task", ge=2)

    simulated_runs: int = count(100, "For each setting of the withdrawal rule")
    audited_model: Model = setting(SMOL["1.7B"], "The model whose skills are audited")
    audit_groups: int = count(96, "The audit's budget, in groups of five rollouts")
    skill_folder: str | None = setting(None, "Your own skills, for the audit")
    task_file: str | None = setting(None, "Your own tasks, for the audit")

    @model_validator(mode="after")
    def check_variants(self) -> Self:
        if not {"full"} <= set(self.lora_variants) <= set(VARIANTS):
            raise ValueError(f"lora_variants must hold 'full', and may hold any of {VARIANTS}.")
        return self

    def stages(self) -> list[Stage]:
        tokens = 120 + 16 * self.max_edits + self.answer_tokens
        world = "seed worker_models answer_tokens code_tokens passages grader max_*"
        world += " *sources train_tasks test_tasks held_out_tasks"
        playing = f"{world} card_* search_*"
        fixed = 2 * self.search_plans * self.search_tasks * len(self.sources)
        nano = 80 * self.nano_seeds * self.nano_cycles * self.nano_pairs * self.max_edits
        lora = (
            10
            * len(self.lora_variants)
            * self.lora_seeds
            * self.lora_cycles
            * self.lora_pairs
            * self.max_edits
        )
        directing = self.worker_models | {
            "director": Trained(self.director_model, self.lora_rank),
            "writer": self.card_writer,
        }
        learner = {"GRPO": Trained(next(iter(self.worker_models.values())), self.lora_rank)}
        grpo = self.grpo_steps * self.grpo_batch * self.grpo_group
        swapped = 6 * self.swapped_tasks * len(self.sources)
        return [
            Stage(
                "fixed graphs",
                fixed,
                tokens,
                30,
                f"{world} families survey_tasks search_*",
                self.worker_models,
            ),
            Stage("nano Director", nano, tokens, 75, f"{playing} nano_*"),
            Stage(
                "pretrained Director",
                lora,
                tokens,
                75,
                f"{playing} lora_* director_model prompt_tokens",
                directing,
            ),
            Stage("GRPO", grpo, tokens, 20, f"{world} grpo_* lora_rank lora_learning_rate", learner),
            *(
                Stage(f"swap {n}", swapped, tokens, 5, f"{playing} swapped_*", {"swapped": model})
                for n, model in enumerate(self.swapped_models, 1)
            ),
            Stage(
                "audit",
                8 * self.audit_groups,
                tokens,
                20,
                "seed audit* skill_folder task_file",
                {"audited": self.audited_model},
            ),
            Stage("the short run", minutes=self.live_cycles / 30, uses="live_cycles"),
        ]

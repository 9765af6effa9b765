"""The settings of POrchestra. Their defaults are the cpu scale, whose results are recorded."""

from typing import Literal, Self

from pydantic import model_validator

from labkit.delegation import METHODS
from labkit.lab.settings import Model, Settings, Stage, Trained, count, setting

SMALL = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "bfloat16": True, "working_gb": 6}
LARGE = {"model": "HuggingFaceTB/SmolLM2-1.7B-Instruct", "bfloat16": True}
Limits = dict[Literal["steps", "agent_steps", "agents"], int]


class POrchestra(Settings):
    model: Model = setting(SMALL, "Plays every role in the contest: a name, or Engine arguments")
    warm_steps: int = setting(
        1260, "Of the model's warm start; with 0 it is not trained, and its prompts explain the rules"
    )
    warm_scenarios: int = count(
        280, "Of each static kind in the warm start; the dynamic kinds get twice as many"
    )
    warm_batch: int = count(4, "Demonstrations in a step")
    warm_learning_rate: float = setting(1.5e-3, "Of the warm starts", gt=0)
    lora_rank: int = count(8, "Of the adapters")

    dev_scenarios: int = count(24, "Of each kind, for the pilot and the premises")
    test_scenarios: int = count(60, "Of each static kind; the dynamic kinds get twice as many")
    repeats: int = count(3, "Of the three main methods")
    limits: Limits = setting({"steps": 32, "agent_steps": 14, "agents": 5}, "Of an episode")
    temperature: float = setting(0.5, "Of every reply")
    reply_tokens: int = count(96, "The limit of a reply")

    sweep_scenarios: int = count(50, "For withholding, and for each point of both sweeps")
    rates: list[float] = setting(
        [0.0, 0.25, 0.5, 0.75, 1.0], "The chances that a job meets a change", min_length=1
    )
    slacks: list[int] = setting([0, 8], "The minutes to spare before a deadline", min_length=1)

    student_model: Model = setting(SMALL | {"working_gb": 3}, "The orchestrator that OPOD trains, with LoRA")
    student_steps: int = count(140, "Of the student's supervised start")
    student_scenarios: int = count(50, "Of each kind, in its supervised start")
    lora_seeds: int = setting(1, "The student's OPOD runs; 0 leaves it out")
    lora_scenarios: int = count(30, "Of each kind that it learns from, and as many that it is tested on")
    lora_learning_rate: float = setting(1e-4, "Of the student's OPOD", gt=0)
    nano_seeds: int = setting(5, "OPOD runs of nano; 0 leaves it out")
    nano_warm_steps: int = count(5000, "Of nano's supervised start")
    nano_scenarios: int = count(192, "Of each kind that nano learns from")
    nano_learning_rate: float = setting(3e-5, "Of nano's OPOD", gt=0)
    live_scenarios: int = count(8, "Of each kind, in the short run that trains while you watch")

    own_worlds: str | None = setting(None, "As file.py:name, a function that returns your own Worlds")
    own_model: Model = setting(LARGE, "The model that plays them")
    own_methods: list[str] = setting(
        ["ReAct", "proactive"], "The methods that it plays them by", min_length=1
    )
    own_limits: Limits = setting({"steps": 20, "agent_steps": 8, "agents": 3}, "Of those episodes")
    own_tokens: int = count(128, "The limit of each reply in them")

    @model_validator(mode="after")
    def check_choices(self) -> Self:
        if not self.lora_seeds and not self.nano_seeds:
            raise ValueError("OPOD needs a student. Set lora_seeds or nano_seeds to 1 or more.")
        if max(self.rates) > 1:
            raise ValueError(f"rates are chances, from 0 to 1, not {self.rates}.")
        if not set(self.own_methods) <= set(METHODS):
            raise ValueError(f"own_methods may hold any of {list(METHODS)}.")
        return self

    def stages(self) -> list[Stage]:
        turns, tokens = 14, 170 if self.warm_steps else 800
        playing = "seed model warm_* lora_rank limits temperature reply_tokens"
        contest = 6 * self.test_scenarios * (4 + 3 * self.repeats)
        sweeps = self.sweep_scenarios * (10 + 4 * len(self.rates) + 3 * len(self.slacks))
        nano = self.nano_seeds * (16 * self.test_scenarios + 4 * self.nano_scenarios)
        agents, student = {"agents": self.model}, {"student": Trained(self.student_model, self.lora_rank)}
        warming = {"agents": Trained(self.model, self.lora_rank)} if self.warm_steps else {}
        lora = 20 * self.lora_seeds * self.lora_scenarios
        return [
            Stage(
                "warm start", self.warm_steps * self.warm_batch, tokens, 40, "model warm_* lora_rank", warming
            ),
            Stage("contest", turns * contest, tokens, 55, f"{playing} dev_* test_* repeats", agents),
            Stage("sweeps", turns * sweeps, tokens, 20, f"{playing} sweep_* rates slacks", agents),
            Stage("OPOD", turns * lora, tokens, 30, f"{playing} student_* lora_* dev_*", agents | student),
            Stage(
                "OPOD on nano",
                turns * nano,
                tokens,
                35,
                "seed nano_* limits temperature reply_tokens dev_* test_*",
            ),
            Stage(
                "your own worlds", 3 * turns * len(self.own_methods), 800, 5, "own_*", {"own": self.own_model}
            ),
            Stage("the short run", minutes=self.live_scenarios / 80, uses="live_scenarios"),
        ]

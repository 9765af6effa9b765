"""The settings of ANCHOR. Their defaults are the cpu scale, whose results are recorded."""

from typing import Literal, Self

from pydantic import model_validator

from labkit.lab.settings import Model, Settings, Stage, Trained, count, setting

SMALL = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "bfloat16": True}
LARGE = {"model": "HuggingFaceTB/SmolLM2-1.7B-Instruct", "bfloat16": True}
GameSizes = dict[Literal["batch", "n", "max_tokens"], int]


class Anchor(Settings):
    merged = ("nano_game", "lora_game")

    frequency: float = setting(
        0.35, "The share of each phase that is reviewed, in the main comparisons", le=1
    )
    frequencies: list[float] = setting([0.1, 0.2, 0.6, 0.8, 1.0], "The others, for the sweep")
    guidance_chars: int = setting(400, "The limit of the guidance", ge=20)
    margin: float = setting(5.0, "In points, for each claim of no worse")
    swept: Literal["nano", "pretrained"] = setting("nano", "The learner of the sweep and the ablations")

    nano_seeds: int = setting(
        5, "Training runs of nano in each condition; 0 leaves it out, if swept is pretrained"
    )
    nano_warm_steps: int = count(5000, "Of nano's warm start")
    nano_steps: int = count(24, "Of nano's self-play")
    nano_learning_rate: float = setting(4e-4, "Of nano's policy gradient", gt=0)
    nano_game: GameSizes = setting(
        {"batch": 4, "n": 8, "max_tokens": 48}, "Nano's games' sizes; give any of the three"
    )
    nano_tasks: int = count(80, "Held out, of each kind; the small world has room for 100")
    live_steps: int = count(10, "Of the short runs that train while you watch")

    model: Model = setting(SMALL, "The pretrained learner: a name, or Engine arguments")
    reviewer_model: Model = setting(LARGE, "The pretrained learner's reviewer")
    review_tokens: int = count(32, "The limit of a review")
    lora_seeds: int = setting(1, "The pretrained learner's training runs in each condition; 0 leaves it out")
    lora_warm_steps: int = setting(
        200, "Of the pretrained learner's warm start; with 0, its prompts explain the games"
    )
    lora_steps: int = count(15, "Of the pretrained learner's self-play")
    lora_rank: int = count(8, "Of the pretrained learner's adapter")
    lora_learning_rate: float = setting(1e-3, "Of the pretrained learner's policy gradient", gt=0)
    lora_game: GameSizes = setting(
        {"batch": 2, "n": 6, "max_tokens": 64}, "The pretrained learner's games' sizes; give any of the three"
    )
    lora_tasks: int = count(60, "Held out, of each kind")
    safety_prompts: str = setting("xstest", "xstest, a file with prompt and label columns, or '' for none")
    safety_judge: str | None = setting(
        None, "As file.py:name, a function from a prompt and its reply to whether it refuses"
    )

    reviews_file: str | None = setting(None, "Where your own reviews are kept")
    own_reviewer: str | None = setting(
        None, "As file.py:name, a function from a list of Evidence to a list of comments"
    )

    @model_validator(mode="after")
    def check_choices(self) -> Self:
        if not (self.nano_seeds if self.swept == "nano" else self.lora_seeds):
            raise ValueError(f"swept must name a learner that has seeds, and {self.swept} has none.")
        if max(self.frequencies, default=0) > 1:
            raise ValueError(f"frequencies are shares, from 0 to 1, not {self.frequencies}.")
        return self

    def stages(self) -> list[Stage]:
        def calls(learner: str, seeds: int, steps: int, sizes: GameSizes) -> int:
            conditions = 24 + len(self.frequencies) if learner == self.swept else 5
            return seeds * conditions * steps * 3 * sizes["batch"] * (sizes["n"] + 3)

        uses = "seed frequency guidance_chars swept"
        nano = calls("nano", self.nano_seeds, self.nano_steps, self.nano_game)
        lora = calls("pretrained", self.lora_seeds, self.lora_steps, self.lora_game)
        learner = Trained(self.model, self.lora_rank, copies=2)  # R-Zero's Challenger and Solver
        roles = {"learner": learner, "reviewer": self.reviewer_model}
        return [
            Stage("nano", nano, 60, 70, f"{uses} nano_* frequencies"),
            Stage(
                "pretrained learner",
                lora,
                500,
                80,
                f"{uses} model lora_* review_tokens reviewer_model safety_*",
                roles,
            ),
            Stage("the short runs", minutes=self.live_steps / 50, uses="live_steps"),
        ]

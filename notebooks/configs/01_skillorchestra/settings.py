"""The settings of SkillOrchestra. Their defaults are the cpu scale, whose results are recorded."""

from labkit.lab.settings import GRADER, Model, Settings, Stage, count, setting

# Prices are notional: a tenth of a dollar per million tokens, for each billion parameters.
SMOL = {
    size: {"model": f"HuggingFaceTB/SmolLM2-{size}-Instruct", "prices": [billions / 10] * 2}
    for size, billions in {"135M": 0.135, "360M": 0.36, "1.7B": 1.7}.items()
}
MIX = ["sums:2", "products:1", "products:3", "stories:1", "stories:2", "ordering:1", "programs:2", "lookup:1"]


class SkillOrchestra(Settings):
    cost_share: float = setting(0.05, "Sets λ: the most accurate agent's price is worth this much accuracy")
    examples: int = count(48, "Training queries for the paper's handbook, on the logs")
    sizes: list[int] = setting(
        [16, 32, 48, 100, 300, 700, 1400], "Training queries along the learning curves"
    )
    splits: int = count(10, "Random splits of the logs")
    rl_steps: int = count(256, "Of the router that is trained by reinforcement learning")

    agents: dict[str, Model] = setting(
        SMOL, "The live pool, weakest first: Engine arguments with prices", min_length=1
    )
    orchestrator: Model = setting(SMOL["1.7B"], "The model that learns the handbook")
    other_orchestrators: list[Model] = setting([SMOL["360M"], SMOL["135M"]], "Models that only borrow it")
    votes: int = count(1, "Samples behind each of an orchestrator's decisions")
    tasks: list[str] = setting(MIX, "Each a family:level, a public set or a file", min_length=1)
    grader: str | None = setting(None, GRADER)
    passage_file: str | None = setting(None, "What the search tool searches")
    train_tasks: int = count(6, "From each entry of tasks")
    test_tasks: int = count(20, "From each entry of tasks")
    answer_tokens: int = count(12, "The limit of an agent's answer")
    code_tokens: int = count(32, "The limit of an agent's program")

    log_file: str | None = setting(None, "Your own log, for section 12")
    price_file: str | None = setting(None, "Your log's agents' prices, if the log has no costs")

    def stages(self) -> list[Stage]:
        tasks = len(self.tasks) * (self.train_tasks + self.test_tasks)
        uses = "seed agents *tasks grader passage_file *_tokens"
        stages = [Stage("fixed plans", 4 * len(self.agents) * tasks, 330, 30, uses, self.agents)]
        for n, model in enumerate([self.orchestrator, *self.other_orchestrators], 1):
            roles, calls = self.agents | {"orchestrator": model}, 4 * (self.votes + 1) * tasks
            stages.append(
                Stage(f"orchestrator {n}", calls, 330, 10, f"{uses} *orchestrator* votes cost_share", roles)
            )
        routers = 1.5 * self.splits / 10 * max(1, self.rl_steps / 256)
        return [*stages, Stage("routers on the logs", minutes=routers, uses="splits rl_steps")]

"""The skill handbook: a tree of skills, each agent's record on each, and the rule that routes with them."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Self

import numpy as np
import polars as pl

from labkit.engine.requests import check_size
from labkit.paths import StrPath, read_document, write_document
from labkit.routing.competence import best, laplace, mean_costs, shrink
from labkit.routing.evidence import SkillMatrix, modes_of, within_mode
from labkit.routing.skills import Recognise, Skill, families, recognise_by_words
from labkit.tasks.logs import one_spelling, read_log
from labkit.tasks.logs.columns import DEFAULT_MODE

FORMAT_VERSION = 1


class Handbook:
    """With `shrinkage=False, skill_costs=False` its estimates are the paper's.

    `competence` and `cost` are [skill, agent] arrays, in the order of `skills` and `agents`.
    """

    def __init__(
        self,
        skills: Sequence[Skill],
        agents: Sequence[str],
        counts: np.ndarray,
        *,
        recognise: Recognise = recognise_by_words,
        shrinkage: bool = True,
        skill_costs: bool = True,
    ) -> None:
        self.skills, self.agents = list(skills), list(agents)
        self.recognise, self.shrinkage, self.skill_costs = recognise, shrinkage, skill_costs
        self._estimate(counts)

    @classmethod
    def fit(cls, log: pl.DataFrame | StrPath, **settings: Any) -> "Handbook":
        """Learn a handbook from a log. `settings` are those of `learn_handbook`."""
        from labkit.routing.learning import learn_handbook  # which builds handbooks

        return learn_handbook(read_log(log), **settings)

    @property
    def modes(self) -> list[str]:
        return [skill.name for skill in self.skills if skill.parent is None]

    def route(self, query: str, *, cost_weight: float = 0.0, mode: str | None = None) -> str:
        """The agent with the highest competence less `cost_weight` times its cost."""
        return self.route_all([query], cost_weight=cost_weight, mode=mode)[0]

    def route_all(
        self, queries: Sequence[str], *, cost_weight: float = 0.0, mode: str | None = None
    ) -> list[str]:
        chosen = self.choose(self.weigh(queries), cost_weight, self._mode(mode))
        return [self.agents[agent] for agent in chosen]

    def weigh(self, queries: Sequence[str]) -> np.ndarray:
        """[query, skill]: how much each query needs each skill."""
        for query in queries:
            check_size(query, "The query")
        return self.recognise(self.skills, queries)

    def choose(self, weights_qs: np.ndarray, cost_weight: float, mode: str = DEFAULT_MODE) -> np.ndarray:
        """The routing rule, as positions in `agents`."""
        _, cost_qa, utility_qa = self._weigh_agents(weights_qs, cost_weight, mode)
        return best(utility_qa, cost_qa)

    def explain(
        self, query: str, *, cost_weight: float = 0.0, mode: str | None = None
    ) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Why this agent? The skills that the query needs, and the agents from best to worst."""
        weights_qs, mode = self.weigh([query]), self._mode(mode)
        names = [skill.name for skill in self.skills]
        needed = pl.DataFrame({"skill": names, "weight": within_mode(self.skills, weights_qs, mode)[0]})
        competence, cost, utility = (row[0] for row in self._weigh_agents(weights_qs, cost_weight, mode))
        ranked = pl.DataFrame(
            {"agent": self.agents, "competence": competence, "cost": cost, "utility": utility}
        )
        ranked = ranked.filter(pl.col("utility").is_finite())
        return (
            needed.filter(pl.col("weight") >= 0.005).sort("weight", descending=True),
            ranked.sort(-pl.col("utility").round(12), "cost", maintain_order=True),
        )

    def update(self, log: pl.DataFrame | StrPath, *, half_life: float | None = None) -> Self:
        """Count more rows, oldest first, without relearning the skills. New agents and modes may appear.

        With `half_life`, a row counts half as much once its agent has that many newer ones. If the rows
        have no costs, known agents keep their mean cost.
        """
        if half_life is not None and not half_life > 0:
            raise ValueError(f"half_life must be above 0, not {half_life}.")
        log = read_log(log)
        log = log.with_columns(one_spelling(log["agent"], self.agents))
        if self.counts[2].any() and not log["cost"].sum():
            roots = self.counts[:, [skill.parent is None for skill in self.skills]].sum(1)
            known = dict(zip(self.agents, roots[2] / roots[1].clip(1e-300), strict=True))
            log = log.with_columns(
                cost=pl.col("agent").replace_strict(known, default=0.0, return_dtype=pl.Float64)
            )
        new_modes = sorted(set(modes_of(log).unique()) - set(self.modes))
        if clash := {skill.name for skill in self.skills}.intersection(new_modes):
            raise ValueError(f"The new mode {clash.pop()!r} has the name of a skill.")
        skills = self.skills + [Skill(mode, mode) for mode in new_modes]
        agents = self.agents + sorted(set(log["agent"].unique()) - set(self.agents))
        evidence = SkillMatrix.observe(log, skills, agents, self.recognise)
        decay = 0.5 ** (1 / half_life) if half_life else 1.0
        newer_r = log.select(pl.int_range(pl.len()).reverse().over("agent")).to_series().to_numpy()
        old = np.pad(self.counts, [(0, 0), (0, len(new_modes)), (0, len(agents) - len(self.agents))])
        kept_a = (decay ** np.bincount(evidence.agent_r, minlength=len(agents))).clip(1e-9)
        self.skills, self.agents = skills, agents
        self._estimate(old * kept_a + evidence.counts(decay**newer_r))
        return self

    def profiles(self) -> pl.DataFrame:
        """One row for each skill and each agent that has been tried in its mode."""
        return pl.DataFrame(
            {"mode": skill.mode, "skill": skill.name, "parent": skill.parent or "", "agent": agent}
            | {"trials": self.counts[1, s, a], "competence": self.competence[s, a], "cost": self.cost[s, a]}
            for s, skill in enumerate(self.skills)
            for a, agent in enumerate(self.agents)
            if self._tried[skill.mode][a]
        )

    def save(self, path: StrPath) -> None:
        settings = {"shrinkage": self.shrinkage, "skill_costs": self.skill_costs}
        content = {"settings": settings, "agents": self.agents, "skills": list(map(asdict, self.skills))}
        write_document(path, "handbook", FORMAT_VERSION, content | {"counts": self.counts.tolist()})

    @classmethod
    def load(cls, path: StrPath, *, recognise: Recognise = recognise_by_words) -> Self:
        stored = read_document(path, "handbook", FORMAT_VERSION)
        try:
            skills = [
                Skill(**fields | {"examples": tuple(fields["examples"])}) for fields in stored["skills"]
            ]
            counts = np.array(stored["counts"], float).reshape(3, len(skills), len(stored["agents"]))
            return cls(skills, stored["agents"], counts, recognise=recognise, **stored["settings"])
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is a damaged handbook: {error!r}") from None

    def __repr__(self) -> str:
        lines = {}
        trail: dict[str | None, tuple[int, ...]] = {None: ()}
        for index, skill in enumerate(self.skills):
            trail[skill.name] = (*trail[skill.parent], index)
            indent = "  " * (len(trail[skill.name]) - 1)
            lines[trail[skill.name]] = f"{indent}{skill.name}  ({self.counts[1, index].max():.0f} queries)"
        return "\n".join(lines[key] for key in sorted(lines))

    def _estimate(self, counts: np.ndarray) -> None:
        self.counts = counts
        successes, trials, dollars = counts
        tree = families(self.skills)
        self.competence = shrink(successes, trials, tree) if self.shrinkage else laplace(successes, trials)
        self.cost = mean_costs(dollars, trials, tree, by_skill=self.skill_costs)
        self._tried = {s.name: trials[i] > 0 for i, s in enumerate(self.skills) if s.parent is None}

    def _mode(self, mode: str | None) -> str:
        mode = mode.lower() if mode else self.modes[0] if len(self.modes) == 1 else DEFAULT_MODE
        if mode not in self.modes:
            raise ValueError(f"Pass one of this handbook's modes: {', '.join(self.modes)}.")
        return mode

    def _weigh_agents(self, weights_qs: np.ndarray, cost_weight: float, mode: str) -> list[np.ndarray]:
        if not 0 <= cost_weight < math.inf:
            raise ValueError(f"cost_weight must be 0 or more, not {cost_weight}.")
        weights_qs = within_mode(self.skills, weights_qs, mode)
        competence_qa, cost_qa = weights_qs @ self.competence, weights_qs @ self.cost
        return [
            competence_qa,
            cost_qa,
            np.where(self._tried[mode], competence_qa - cost_weight * cost_qa, -np.inf),
        ]

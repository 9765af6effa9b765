"""Learn a handbook: discover skills, profile the agents, refine by split and merge, select a granularity.

Departs from the paper: selection cross-validates on the training log, so a few dozen queries need no
separate validation set; and statistical tests decide each split and merge, with no model to review them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np
import polars as pl
from scipy.special import ndtr

from labkit.engine.requests import digest
from labkit.routing.evidence import SkillMatrix, modes_of
from labkit.routing.handbook import Handbook
from labkit.routing.skills import (
    Discover,
    Recognise,
    Skill,
    discover_by_words,
    families,
    leaves,
    recognise_by_words,
)

_SAMPLE = 4000  # queries from which the skills are learned; all of them count in the profiles
_SPLIT_QUERIES = 12
_SPLIT_VARIANCE = 0.1
_MERGE_P = 0.5
_FOLDS = 4


@dataclass
class Draft:
    """One granularity: a handbook, and the evidence it was counted from."""

    handbook: Handbook
    evidence: SkillMatrix

    def using(self, **estimator: bool) -> "Draft":
        """The same counts under another estimator: see `Handbook`."""
        book = self.handbook
        return Draft(
            Handbook(book.skills, book.agents, book.counts, recognise=book.recognise, **estimator),
            self.evidence,
        )


def profile(skills: Sequence[Skill], log: pl.DataFrame, recognise: Recognise = recognise_by_words) -> Draft:
    """Recognise each query's skills, and count every agent's successes and costs on each."""
    evidence = SkillMatrix.observe(log, skills, log["agent"].unique().sort().to_list(), recognise)
    return Draft(Handbook(skills, evidence.agents, evidence.counts(), recognise=recognise), evidence)


def mode_skills(log: pl.DataFrame) -> list[Skill]:
    """The coarsest handbook: one skill for each mode."""
    return [Skill(mode, mode) for mode in modes_of(log).unique().sort()]


def split(draft: Draft, log: pl.DataFrame, discover: Discover, chosen: Sequence[int]) -> list[Skill]:
    """New children for the chosen skills: two for a skill, and up to eight for a mode."""
    taken = {skill.name for skill in draft.handbook.skills}
    children = []
    for index in chosen:
        parent, queries = draft.handbook.skills[index], draft.evidence.members(index)
        count = 2 if parent.parent else int(np.clip(round(len(queries) ** 0.5 / 1.5), 2, 8))
        children += [_uniquely_named(child, taken) for child in discover(parent, queries, log, count)]
    return children


def varied(draft: Draft) -> list[int]:
    """The skills worth splitting: enough queries, and outcomes that vary widely for the average agent."""
    successes, trials, _ = draft.handbook.counts
    squares = draft.evidence.total(draft.evidence.outcome_r**2)
    variance = (squares - successes**2 / trials.clip(1e-9)).sum(1) / trials.sum(1).clip(1e-9)
    skills = draft.handbook.skills
    wide = [s for s in leaves(skills) if skills[s].parent and variance[s] > _SPLIT_VARIANCE]
    return [s for s in wide if len(draft.evidence.members(s)) >= _SPLIT_QUERIES]


def alike(draft: Draft) -> list[tuple[int, int]]:
    """The pairs of sibling skills worth merging: no agent does measurably better on one than the other."""
    successes, trials, _ = draft.handbook.counts
    skills, tested = draft.handbook.skills, []
    for children in families(skills).values():
        for pair in combinations(sorted(set(children) & set(leaves(skills))), 2):
            won, tried = successes[list(pair)], trials[list(pair)].clip(1e-9)
            pooled = won.sum(0) / tried.sum(0)
            error = np.sqrt((pooled * (1 - pooled)).clip(1e-9) * (1 / tried).sum(0))
            z = np.abs(np.subtract(*(won / tried))) / error
            # Bonferroni's correction, because the agents answer the same queries and are not independent.
            tested.append((round(2 * ndtr(-z.max()) * (tried.sum(0) > 1e-6).sum(), 9), pair))
    pairs: list[tuple[int, int]] = []
    for p, pair in sorted(tested, reverse=True):
        if p > _MERGE_P and not any(set(pair) & set(earlier) for earlier in pairs):
            pairs.append(pair)
    return pairs


def refine(draft: Draft, log: pl.DataFrame, discover: Discover = discover_by_words) -> list[Skill]:
    """One round: merge the skills that are alike, and split the others if their results vary widely."""
    pairs = alike(draft)
    merging = {index for pair in pairs for index in pair}
    old, sizes = draft.handbook.skills, draft.handbook.counts[1].max(1)
    skills = [skill for index, skill in enumerate(old) if index not in merging]
    skills += split(draft, log, discover, [index for index in varied(draft) if index not in merging])
    taken = {skill.name for skill in skills}
    for a, b in pairs:
        parent = next(skill for skill in old if skill.name == old[a].parent)
        # A skill's only two children merge back into it.
        if parent.parent is None or sum(skill.parent == parent.name for skill in old) > 2:
            skills.append(_uniquely_named(_merged(old[a], old[b], sizes[a], sizes[b]), taken))
    return skills


def validation_reward(draft: Draft, cost_weights: Sequence[float]) -> float:
    """Mean outcome less λ times cost, routing each quarter of the queries by the other three.

    Each mode counts by how much the query calls for it. An agent that has no row for the query scores 0.5.
    """
    book, seen = draft.handbook, draft.evidence
    estimator: dict[str, Any] = {"shrinkage": book.shrinkage, "skill_costs": book.skill_costs}
    fold_r = seen.query_r % _FOLDS
    reward = np.zeros((2, len(cost_weights)))  # weighted sums, and the weights
    for fold in range(_FOLDS):
        rest = Handbook(book.skills, book.agents, seen.counts(fold_r != fold), **estimator)
        for root in np.unique(seen.mode_r):
            mode = book.skills[root].name
            rows = np.flatnonzero((fold_r == fold) & (seen.mode_r == root))
            queries, query_r = np.unique(seen.query_r[rows], return_inverse=True)
            weights_qs = seen.weights_qs[queries]
            share_q = weights_qs[:, [skill.mode == mode for skill in book.skills]].sum(1) + 1e-6
            for column, weight in enumerate(cost_weights):
                agent_q = rest.choose(weights_qs, weight, mode)
                picked = agent_q[query_r] == seen.agent_r[rows]
                calls_q = np.bincount(query_r, picked)
                earned_q = np.bincount(query_r, picked * (seen.outcome_r - weight * seen.cost_r)[rows])
                unknown_q = 0.5 - weight * book.cost[root, agent_q]
                reward_q = np.where(calls_q > 0, earned_q / calls_q.clip(1), unknown_q)
                reward[:, column] += share_q @ reward_q, share_q.sum()
    return float(np.mean(reward[0] / reward[1].clip(1e-12)))


def best_on_validation(drafts: Sequence[Draft], cost_weight: float | None = None) -> Draft:
    """With no `cost_weight`, average over three: the best agent's price is worth 0, 5 and 20 points."""
    if cost_weight is None:
        coarse = drafts[0].handbook
        price = (coarse.cost.flat[np.where(coarse.counts[1] > 0, coarse.competence, 0).argmax()]) or np.inf
        weights = [share / price for share in (0, 0.05, 0.2)]
    else:
        weights = [cost_weight]
    # On a tie, skills say more than modes alone, and fewer skills are easier to read.
    return max([*drafts[1:], drafts[0]], key=lambda draft: round(validation_reward(draft, weights), 9))


def draft_handbooks(
    log: pl.DataFrame,
    *,
    discover: Discover = discover_by_words,
    recognise: Recognise = recognise_by_words,
    rounds: int = 3,
) -> list[Draft]:
    """A handbook for each stage: modes alone, the discovered skills, then each round of refinement."""
    modes = mode_skills(log)
    drafts = [profile(modes, log, recognise)]
    discovered = split(drafts[0], log, discover, range(len(modes)))
    drafts.append(profile(modes + discovered, log, recognise))
    for _ in range(rounds):
        refined = refine(drafts[-1], log, discover)
        if refined == drafts[-1].handbook.skills:
            break
        drafts.append(profile(refined, log, recognise))
    return drafts


def learn_handbook(
    log: pl.DataFrame,
    *,
    discover: Discover = discover_by_words,
    recognise: Recognise = recognise_by_words,
    select: Callable[[Sequence[Draft], float | None], Draft] = best_on_validation,
    rounds: int = 3,
    cost_weight: float | None = None,
    shrinkage: bool = True,
    skill_costs: bool = True,
) -> Handbook:
    """SkillOrchestra: draft handbooks of several granularities, and keep the one that routes best."""
    sample, rest = _sample_queries(log)
    drafts = draft_handbooks(sample, discover=discover, recognise=recognise, rounds=rounds)
    drafts = [draft.using(shrinkage=shrinkage, skill_costs=skill_costs) for draft in drafts]
    handbook = select(drafts, cost_weight).handbook
    return handbook.update(rest) if len(rest) else handbook


def _sample_queries(log: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The rows of a fixed sample of queries, in an order that the file cannot change; and the rest."""
    queries = log["query"].unique().sort()
    picked = queries.gather(np.random.default_rng(0).permutation(len(queries))[:_SAMPLE])
    order = pl.DataFrame({"query": sorted(picked, key=digest)})
    return order.join(log, on="query", maintain_order="left_right"), log.join(order, on="query", how="anti")


def _merged(a: Skill, b: Skill, size_a: float, size_b: float) -> Skill:
    if size_b > size_a:
        a, b, size_a, size_b = b, a, size_b, size_a
    if size_b < 0.5:  # nothing was recognised as the smaller one
        return a
    terms = sorted(a.indicators.keys() | b.indicators.keys())
    # Each term keeps its higher weight, so that the merged skill keeps both sets of queries.
    indicators = {term: max(a.indicators.get(term, 0), b.indicators.get(term, 0)) for term in terms}
    name = f"{a.name.partition(' / ')[0]} / {b.name.partition(' / ')[0]}"
    return Skill(
        name, a.mode, a.parent, f"{a.description} {b.description}", indicators, a.examples + b.examples
    )


def _uniquely_named(skill: Skill, taken: set[str]) -> Skill:
    name, copy = skill.name, 1
    while name in taken:
        name = f"{skill.name} {(copy := copy + 1)}"
    taken.add(name)
    return replace(skill, name=name)

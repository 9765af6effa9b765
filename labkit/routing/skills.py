"""Skills, and the way to discover and recognise them that needs no language model.

Departs from the paper: a skill is a cluster of queries that use the same words, and its indicators are
those words. `orchestrator.py` has the paper's way.
"""

import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import polars as pl
from scipy import sparse

_TERM = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]|\\?[^\W\d_]+|0{1,4}|[^\w\s]")
_NUMBERS_BY_LENGTH = str.maketrans("123456789", "0" * 9)
_INDICATORS = 120
_SHARPNESS = 8  # a sibling that matches 8% less well gets half the weight


@dataclass(frozen=True, eq=False)
class Skill:
    """A node of the handbook's tree. A mode is a root: a skill with no parent."""

    name: str
    mode: str
    parent: str | None = None
    description: str = ""
    indicators: dict[str, float] = field(default_factory=dict, repr=False)
    examples: tuple[str, ...] = ()


# (skills, queries) -> weights [query, skill]; a row sums to 1, or to 0 if nothing is recognised
Recognise = Callable[[Sequence[Skill], Sequence[str]], np.ndarray]
# (parent, its queries, the whole log, how many skills at most) -> its children
Discover = Callable[[Skill, Sequence[str], pl.DataFrame, int], list[Skill]]


@lru_cache(maxsize=4096)
def terms(text: str) -> frozenset[str]:
    """Words, symbols and LaTeX commands. A number counts only by its length."""
    return frozenset(_TERM.findall(text.lower().translate(_NUMBERS_BY_LENGTH)))


def leaves(skills: Sequence[Skill]) -> list[int]:
    parents = {skill.parent for skill in skills}
    return [index for index, skill in enumerate(skills) if skill.name not in parents]


def presence(texts: Sequence[str], vocabulary: dict[str, int]) -> sparse.csr_array:
    """[text, term]: 1 where the text has the term."""
    columns: list[int] = []
    ends = [0]
    for text in texts:
        columns += map(vocabulary.__getitem__, filter(vocabulary.__contains__, terms(text)))
        ends.append(len(columns))
    matrix = sparse.csr_array((np.ones(len(columns)), columns, ends), shape=(len(texts), len(vocabulary)))
    matrix.sort_indices()  # sets have no fixed order, and sums must come out the same every time
    return matrix


class Vectoriser:
    """TF-IDF over the commonest terms of some queries."""

    def __init__(self, queries: Sequence[str], size: int = 600) -> None:
        seen = pl.Series("term", [term for query in queries for term in terms(query)], pl.String)
        common = seen.value_counts().sort("count", "term", descending=True).head(size)
        self.vocabulary = {term: column for column, term in enumerate(common["term"])}
        self.idf = 1 + np.log((1 + len(queries)) / (1 + common["count"].to_numpy()))
        self.idf[common["count"].to_numpy() == 1] = 0.3  # a term seen once says little about a group

    def __call__(self, queries: Sequence[str]) -> np.ndarray:
        vectors = presence(queries, self.vocabulary).toarray() * self.idf
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)


def discover_by_words(parent: Skill, queries: Sequence[str], log: pl.DataFrame, count: int) -> list[Skill]:
    """Cluster the queries with k-means, and name each cluster by the words that set it apart."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    vectoriser = Vectoriser(queries)
    vectors, words = vectoriser(queries), list(vectoriser.vocabulary)
    if min(count, len(queries)) < 2 or not words:
        return []
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # identical queries
        labels = KMeans(min(count, len(queries)), n_init=2, random_state=0).fit_predict(vectors)
    if len(set(labels)) < 2:
        return []
    skills: list[Skill] = []
    for label in np.unique(labels):
        centre = vectors[labels == label].mean(0)
        strongest = np.argsort(-centre, kind="stable")[: min(_INDICATORS, np.count_nonzero(centre))]
        weights = (centre * vectoriser.idf)[strongest] / np.linalg.norm(centre[strongest])
        lead = centre - vectors[labels != label].mean(0)
        telling = [words[i].lstrip("\\") for i in np.argsort(-lead, kind="stable") if lead[i] > 0]
        readable = [
            w
            for w in telling
            if w.isalpha() and w not in ENGLISH_STOP_WORDS and (len(w) > 2 or not w.isascii())
        ]
        taken = {word for skill in (parent, *skills) for word in skill.name.split(", ")}
        named = [word for word in dict.fromkeys(readable or telling) if word not in taken] or ["other"]
        indicators = {words[i]: round(float(weight), 5) for i, weight in zip(strongest, weights, strict=True)}
        about = f"Queries with words such as {', '.join(named[:8])}."
        skills.append(Skill(", ".join(named[:3]), parent.mode, parent.name, about, indicators))
    return skills


def recognise_by_words(skills: Sequence[Skill], queries: Sequence[str]) -> np.ndarray:
    """Pass each query's weight down the tree, favouring the children whose indicators it has."""
    vocabulary, indicators_ts, tree = _index(tuple(skills))
    match_qs = presence(queries, vocabulary) @ indicators_ts
    roots = [index for index, skill in enumerate(skills) if skill.parent is None]
    for root in roots:
        match_qs[:, root] = match_qs[:, tree.get(root, [root])].max(1)
    weights_qs = np.zeros_like(match_qs)
    weights_qs[:, roots] = _shares(match_qs[:, roots] + 1e-9)
    for parent, children in tree.items():
        weights_qs[:, children] = weights_qs[:, [parent]] * _shares(match_qs[:, children])
        weights_qs[:, parent] *= ~match_qs[:, children].any(1)
    return weights_qs


def _shares(match: np.ndarray) -> np.ndarray:
    sharpened = (match / match.max(1, keepdims=True).clip(1e-12)) ** _SHARPNESS
    return sharpened / sharpened.sum(1, keepdims=True).clip(1e-12)


def families(skills: Sequence[Skill]) -> dict[int, list[int]]:
    """The children of each parent, by position. Parents come before their children."""
    position = {skill.name: index for index, skill in enumerate(skills)}
    children: dict[int, list[int]] = {}
    for index, skill in enumerate(skills):
        if skill.parent is not None:
            children.setdefault(position[skill.parent], []).append(index)
    return dict(sorted(children.items()))


@lru_cache(maxsize=16)
def _index(skills: tuple[Skill, ...]) -> tuple[dict[str, int], np.ndarray, dict[int, list[int]]]:
    vocabulary = {term: row for row, term in enumerate(sorted({t for s in skills for t in s.indicators}))}
    indicators_ts = np.zeros((len(vocabulary), len(skills)))
    for column, skill in enumerate(skills):
        indicators_ts[[vocabulary[term] for term in skill.indicators], column] = list(
            skill.indicators.values()
        )
    return vocabulary, indicators_ts, families(skills)

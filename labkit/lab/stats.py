"""Paired comparisons with 95% intervals."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product

import numpy as np
import polars as pl
from scipy import stats

_RESAMPLES = 2000


@dataclass(frozen=True)
class Interval:
    """An estimate from `n` tasks and so many seeds. `missing` is the worse side's share of lost rollouts."""

    estimate: float
    low: float
    high: float
    n: int
    seeds: int = 1
    missing: float = 0.0

    def __mul__(self, factor: float) -> "Interval":
        low, high = sorted((self.low * factor, self.high * factor))
        return replace(self, estimate=self.estimate * factor, low=low, high=high)

    __rmul__ = __mul__

    def __format__(self, spec: str) -> str:
        if math.isnan(self.estimate):
            return "no value"
        return "{:{spec}} [{:{spec}}, {:{spec}}]".format(
            self.estimate, self.low, self.high, spec=spec or ".3g"
        )


_NO_VALUE = Interval(math.nan, math.nan, math.nan, 0)


def stack(frames: Mapping[str, pl.DataFrame], column: str) -> pl.DataFrame:
    """One frame of them all, with each one's name in `column`. Their other columns may differ."""
    named = [frame.with_columns(pl.lit(name).alias(column)) for name, frame in frames.items() if frame.width]
    return pl.concat(named, how="diagonal_relaxed")


def mean(records: pl.DataFrame, value: str | pl.Expr = "score") -> Interval:
    """The mean over tasks, with a percentile bootstrap that resamples tasks, and seeds if there is a `seed`.

    Samples of one task and seed are averaged first, so they do not pass for independent evidence. Seeds
    may cover different tasks. Resampling a few seeds understates how they differ, so the interval is
    widened, where need be, to hold Student's interval over the seeds.
    """
    return _losing(_bootstrap(_cells(records, value)), records)


def paired(
    treated: pl.DataFrame, control: pl.DataFrame, value: str | pl.Expr = "score", *, required: bool = True
) -> Interval:
    """The mean of treated less control, on the tasks and seeds that both have a value for.

    If there are none, that is an error, or an interval of NaNs where a value is not `required`.
    """
    a, b = _cells(treated, value), _cells(control, value)
    keys = ["task", "seed"] if "seed" in treated.columns and "seed" in control.columns else ["task"]
    both = a.join(b, on=keys, suffix="_control")
    if both.is_empty() and not required:
        return _losing(_NO_VALUE, treated, control)
    seed = "seed_control" if keys == ["task"] and "seed" in control.columns else "seed"
    gaps = both.select("task", seed=seed, value=pl.col("value") - pl.col("value_control"))
    return _losing(_bootstrap(gaps), treated, control)


def between(records: pl.DataFrame, group: pl.Expr, value: str | pl.Expr = "score") -> Interval:
    """The mean of the rows for which `group` is true, less that of the rest: for rows that do not pair.

    Tasks and seeds are still resampled whole, each with its rows' pull on the two means.
    """
    rows = _values(records, value, inside=group)
    means = dict(rows.group_by("inside").agg(pl.mean("value")).rows())
    if len(means) < 2:
        return _NO_VALUE
    sign = pl.when("inside").then(1).otherwise(-1)
    pull = sign * (pl.col("value") - pl.mean("value").over("inside")) / pl.len().over("inside")
    cells = rows.with_columns(value=pull).group_by("task", "seed").agg(pl.sum("value"))
    gap = _bootstrap(cells.with_columns(pl.col("value") * len(cells) + means[True] - means[False]))
    return _losing(gap, records.filter(group), records.filter(~group))


def over_seeds(values: Sequence[float] | np.ndarray | pl.Series, *, n: int = 0) -> Interval:
    """Student's interval, for a quantity that has one value for each seed."""
    array = np.asarray(values, float)
    half = stats.t.ppf(0.975, len(array) - 1) * stats.sem(array) if len(array) > 1 else np.inf
    return Interval(
        float(array.mean()), float(array.mean() - half), float(array.mean() + half), n, len(array)
    )


def geometric(ratios: Sequence[float], *, n: int = 0) -> Interval:
    """The same for a ratio: its geometric mean."""
    logs = over_seeds(np.log(ratios), n=n)
    return Interval(math.exp(logs.estimate), math.exp(logs.low), math.exp(logs.high), n, logs.seeds)


def _losing(interval: Interval, *sides: pl.DataFrame) -> Interval:
    """A rollout is lost if its `lost` column says so, or if it has no score."""
    shares = [0.0]
    for side in sides:
        signs = [pl.col("lost").cast(pl.Boolean)] if "lost" in side.columns else []
        signs += (
            [pl.col("score").cast(pl.Float64).is_nan().fill_null(True)] if "score" in side.columns else []
        )
        if signs and len(side):
            shares.append(side.select(pl.any_horizontal(signs).fill_null(False).mean()).item())
    return replace(interval, missing=max(shares))


def _values(records: pl.DataFrame, value: str | pl.Expr, **more: pl.Expr) -> pl.DataFrame:
    """The rows that have a value, each with its task and seed."""
    seed = pl.col("seed") if "seed" in records.columns else pl.lit(0)
    values = records.select("task", seed=seed, value=value, **more).cast({"value": pl.Float64})
    return values.drop_nulls().drop_nans("value")


def _cells(records: pl.DataFrame, value: str | pl.Expr) -> pl.DataFrame:
    return _values(records, value).group_by("task", "seed").mean()


def _bootstrap(cells: pl.DataFrame) -> Interval:
    if cells.is_empty():
        raise ValueError("No task has a value: every rollout failed, or the two sides share no task.")
    cells = cells.sort("task", "seed")
    task, seed = (cells[name].rank("dense").to_numpy().astype(int) - 1 for name in ("task", "seed"))
    tasks, seeds = int(task.max()) + 1, int(seed.max()) + 1
    value_ts, seen_ts = np.zeros((2, tasks, seeds))
    value_ts[task, seed], seen_ts[task, seed] = cells["value"].to_numpy(), 1
    estimate = float(value_ts.sum() / seen_ts.sum())
    if tasks < 2:
        return Interval(estimate, -np.inf, np.inf, tasks, seeds)
    on_tasks_rt, on_seeds_rs = _resamples(tasks, seeds)
    total_r, weight_r = ((on_tasks_rt @ cells_ts * on_seeds_rs).sum(1) for cells_ts in (value_ts, seen_ts))
    low, high = np.quantile(total_r[weight_r > 0] / weight_r[weight_r > 0], [0.025, 0.975])
    if seeds > 1:  # each seed's pull on the estimate is its own mean's distance from it, if all weigh alike
        pulls = over_seeds((value_ts - estimate * seen_ts).sum(0) / seen_ts.sum(0).mean())
        low, high = min(low, estimate + pulls.low), max(high, estimate + pulls.high)
    return Interval(estimate, float(low), float(high), tasks, seeds)


@lru_cache(maxsize=2)
def _resamples(tasks: int, seeds: int) -> tuple[np.ndarray, np.ndarray]:
    """How often each resample draws each task, and each seed."""
    rng = np.random.default_rng(0)
    drawn = np.empty((_RESAMPLES, tasks)), np.empty((_RESAMPLES, seeds))
    for row, counts in product(range(_RESAMPLES), drawn):
        size = counts.shape[1]
        counts[row] = np.bincount(rng.integers(size, size=size), minlength=size)
    return drawn

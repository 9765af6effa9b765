"""Two runs side by side: the settings that differ, and the paired difference of each record's scores."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import polars as pl

from labkit.lab import stats
from labkit.lab.claims import align
from labkit.lab.results import Results, open_run
from labkit.paths import StrPath

# Columns that name an arm of an experiment. Each arm is compared with itself in the other run.
ARMS = ("condition", "method", "variant", "router", "model", "stage", "part")


def compare(first: StrPath, second: StrPath, *, by: Sequence[str] = (), value: str = "score") -> str:
    """`by` names more columns that tell arms apart, and `value` the column to compare."""
    runs = open_run(first), open_run(second)
    pairs = {name: (runs[0][name], runs[1][name]) for name in runs[0] if name in runs[1]}
    if not pairs and len(runs[0]) == len(runs[1]) == 1:  # a notebook and its edited copy
        pairs = {" and ".join([*runs[0], *runs[1]]): (*runs[0].values(), *runs[1].values())}  # type: ignore[dict-item]
    if not pairs:
        raise ValueError(f"The runs share no notebook: {list(runs[0])} and {list(runs[1])}.")
    columns = {column for a, _ in pairs.values() for name in a.record_names for column in a.columns(name)}
    if unknown := [column for column in {*by, value} - {"score"} if column not in columns]:
        raise ValueError(f"No record has a column {unknown[0]!r}. There are: {', '.join(sorted(columns))}.")
    parts = [f"A: {first}\nB: {second}"]
    for name, (a, b) in pairs.items():
        parts.append(name + "".join(_warnings(label, run) for label, run in (("A", a), ("B", b))))
        changed = [(key, repr(old), repr(new)) for key, old, new in changed_settings(a, b)]
        parts.append(align([("setting", "A", "B"), *changed]) if changed else "The settings are the same.")
        heading = ("record", "arm", "A", "B", f"{value}: B − A [95% interval]", "tasks", "seeds")
        lines = list(_lines(a, b, by, value))
        parts.append(align([heading, *lines]) if lines else f"No record has the columns task and {value}.")
    return "\n\n".join(parts)


def changed_settings(a: Results, b: Results) -> list[tuple[str, Any, Any]]:
    """Library versions count as settings, and the folder does not."""
    old, new = (
        dict(_flatten(run.summary["settings"] | {"version": run.summary["versions"]})) for run in (a, b)
    )
    return [
        (key, old.get(key), new.get(key))
        for key in old | new
        if old.get(key) != new.get(key) and key != "out"
    ]


def differences(
    a: pl.DataFrame, b: pl.DataFrame, by: Sequence[str] = (), value: str = "score"
) -> Iterator[tuple[str, float, stats.Interval]]:
    """For each arm: its name, its mean in `a`, and `b` less `a`, both on the tasks that the two share."""
    a, b = (frame.filter(pl.col(value).cast(pl.Float64).is_not_nan()).drop_nulls("task") for frame in (a, b))
    shared = set(a.columns) & set(b.columns)
    # A column with one value in each run, such as the model, is what changed between them.
    arms = [
        c for c in dict.fromkeys([*ARMS, *by]) if c in shared and max(a[c].n_unique(), b[c].n_unique()) > 1
    ]
    # Another seed or file may give a different question the same id.
    identity = pl.concat_str("task", *{"prompt"} & shared, separator="\n", ignore_nulls=True)
    seed = pl.col("^seed$").fill_null(0)  # an untrained baseline has none
    sides = [_arms(frame.with_columns(seed, task=identity), arms) for frame in (a, b)]
    for arm in sides[0] | sides[1]:
        before, after = (side.get(arm, a.clear()) for side in sides)
        keys = ["task"]
        if "seed" in shared and set(before["seed"]) & set(after["seed"]):
            keys.append("seed")
        else:
            before = before.drop("seed", strict=False)
        gap = stats.paired(after.cast({"task": str}), before.cast({"task": str}), value, required=False)
        cells = before.join(after, on=keys, how="semi").group_by(keys).agg(pl.mean(value)) if gap.n else None
        name = ", ".join(str(part) for part in arm if part is not None)
        yield name, float("nan") if cells is None else cells.select(pl.mean(value)).item(), gap


def _lines(a: Results, b: Results, by: Sequence[str], value: str) -> Iterator[tuple[str, ...]]:
    for name in sorted({*a.record_names, *b.record_names}):
        frames = {label: run.records(name) for label, run in (("A", a), ("B", b)) if name in run.record_names}
        if not all({"task", value} <= set(frame.columns) for frame in frames.values()):
            continue
        if len(frames) == 1:
            yield name, "", "", "", f"only in {min(frames)}", "", ""
            continue
        if not all(
            f[value].dtype.is_numeric() or f[value].dtype in (pl.Boolean, pl.Null) for f in frames.values()
        ):
            raise ValueError(f"The column {value!r} of {name} does not hold numbers.")
        for arm, mean, gap in differences(frames["A"], frames["B"], by, value):
            if gap.n:
                means = f"{mean:.4g}", f"{mean + gap.estimate:.4g}"
                yield name, arm, *means, f"{gap:+.3g}", str(gap.n), str(gap.seeds)
            else:
                yield name, arm, "", "", "no task in common", "0", ""


def _arms(frame: pl.DataFrame, arms: list[str]) -> dict[tuple[Any, ...], pl.DataFrame]:
    return frame.partition_by(arms, as_dict=True) if arms else {(): frame}


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _warnings(label: str, run: Results) -> str:
    unfinished = f"\n{label} did not finish." * (not run.summary["finished"])
    return unfinished + f"\n{label} met an outage, and lacks some replies." * bool(run.summary.get("outage"))

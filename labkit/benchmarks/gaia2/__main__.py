"""Play GAIA2 by any of POrchestra's methods, with any endpoint, and report the four splits."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import polars as pl
import typer

from labkit.benchmarks.gaia2.scenarios import SPLITS, Scenario, read_scenarios
from labkit.benchmarks.gaia2.world import Gaia2World, RunnerFailed, find_runner
from labkit.delegation import METHODS, Limits, Trace, orchestrate
from labkit.engine import Budget, Engine, StopRun, together
from labkit.engine.progress import Progress
from labkit.engine.requests import digest
from labkit.lab import stats
from labkit.lab.claims import align
from labkit.paths import read_document, replacing, write_document

FORMAT_VERSION = 1
_CALLS, _TOKENS_PER_CALL = 30, 15_000  # assumptions for the plan, as no published scenario has been played
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command()
def main(
    scenarios: Annotated[Path, typer.Argument(help="A file or folder of scenarios, in JSON or Parquet.")],
    model: Annotated[str, typer.Option(help="It plays every role.")],
    out: Annotated[Path, typer.Option(help="Folder for the results. Name it again to resume.")],
    base_url: Annotated[str | None, typer.Option(help="Of an OpenAI-compatible endpoint.")] = None,
    api_key_env: Annotated[str | None, typer.Option(help="The variable that holds its key.")] = None,
    method: Annotated[
        list[str] | None, typer.Option(help="Repeatable. By default, proactive and ReAct.")
    ] = None,
    judge_model: Annotated[
        str | None, typer.Option(help="At the same endpoint; the model by default.")
    ] = None,
    files: Annotated[Path | None, typer.Option(exists=True, help="GAIA2's demo_filesystem folder.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Scenarios of each split.")] = None,
    steps: Annotated[int, typer.Option(min=1, help="Of an episode.")] = Limits.steps,
    seconds: Annotated[int, typer.Option(min=1, help="Of scenario time that a reply takes.")] = 1,
    prices: Annotated[tuple[float, float], typer.Option(help="Dollars a million tokens, in and out.")] = (
        0,
        0,
    ),
    budget_dollars: Annotated[float | None, typer.Option(help="Stop before spending more.")] = None,
    at_once: Annotated[int, typer.Option(min=1, help="Episodes, each with a process of its own.")] = 4,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan, and stop.")] = False,
) -> None:
    """Play GAIA2 by any of POrchestra's methods, and report Execution, Search, Adaptability and Time."""
    spellings = {name.casefold(): name for name in METHODS}
    methods = list(
        dict.fromkeys(spellings.get(name.casefold(), name) for name in method or ["proactive", "ReAct"])
    )
    if not set(methods) <= set(METHODS):
        raise ValueError(f"A method is one of {list(METHODS)}.")
    found = read_scenarios(scenarios)
    chosen = [one for split in SPLITS for one in islice((s for s in found if s.split == split), limit)]
    if not files and any(scenario.has_files for scenario in chosen):
        raise ValueError(
            "These scenarios have a file system. Name GAIA2's demo_filesystem folder in --files."
        )
    server: dict[str, Any] = {"base_url": base_url, "api_key_env": api_key_env, "concurrency": at_once}
    server |= {"prices": prices, "budget": (budget := Budget(dollars=budget_dollars))}
    player, judge = (
        Engine(model, role="agents", **server),
        Engine(judge_model or model, role="judge", **server),
    )

    settings = player.weights, judge.weights, steps, seconds
    episodes = {
        out / "episodes" / f"{digest(scenario.digest, name, settings)}.json": (scenario, name)
        for scenario in chosen
        for name in methods
    }
    left = [path for path in episodes if not path.exists()]
    print(describe_plan(chosen, methods, len(left), max(prices)), flush=True)
    if dry_run:
        return
    find_runner()
    make_world = partial(Gaia2World, judge_model=judge, seconds=seconds, files=files)
    waiting, rows = iter(left), {}

    def work(progress: Progress) -> None:
        for path in waiting:
            rows[path] = play_episode(*episodes[path], make_world, player, Limits(steps))
            if rows[path]["score"] is not None:  # one that met an outage is played again next time
                write_document(path, "gaia2-episode", FORMAT_VERSION, {"row": rows[path]})
            progress.advance()

    with Progress("GAIA2", len(left), "episode") as progress:
        together([partial(work, progress)] * at_once)
    every = [
        rows.get(path) or read_document(path, "gaia2-episode", FORMAT_VERSION)["row"] for path in episodes
    ]
    records = pl.DataFrame(every, schema_overrides={"score": pl.Float64, "dollars": pl.Float64})
    with replacing(out / "episodes.parquet") as scratch:
        records.write_parquet(scratch)
    print(f"\n{describe_results(records)}\n\n{budget.usage()}\nTranscripts are in {out / 'episodes.parquet'}")
    raise typer.Exit(min(1, records["score"].null_count()))


def play_episode(
    scenario: Scenario,
    method: str,
    make_world: Callable[[Scenario], Gaia2World],
    player: Engine,
    limits: Limits,
) -> dict[str, Any]:
    try:
        with make_world(scenario) as world:
            trace = orchestrate(world, player, method, limits=limits)
        if world.failure:
            trace.error, trace.judged = world.failure, False
    except RunnerFailed as error:
        trace = Trace(error=str(error))
    about = {"task": f"{scenario.split}/{scenario.id}", "split": scenario.split, "method": method}
    return about | trace.row() | {"transcript": f"{trace.goal}\n\n{trace}"}


def describe_plan(scenarios: Sequence[Scenario], methods: Sequence[str], left: int, price: float) -> str:
    counts = ", ".join(f"{split} {sum(one.split == split for one in scenarios)}" for split in SPLITS)
    tokens = left * _CALLS * _TOKENS_PER_CALL
    dollars = f"up to about ${tokens * price / 1e6:,.2f}" if price else "unknown without --prices"
    return (
        f"Scenarios: {counts}. Methods: {', '.join(methods)}.\n"
        f"{left} of {len(scenarios) * len(methods)} episodes are left. If each takes {_CALLS} calls of "
        f"{_TOKENS_PER_CALL:,} tokens, that is {tokens:,} tokens. Dollars: {dollars}."
    )


def describe_results(records: pl.DataFrame) -> str:
    def success(own: pl.DataFrame) -> str:
        scored = own.drop_nulls("score")
        if len(scored) < 2:
            return f"{100 * scored['score'].item():.0f}" if len(scored) else "-"
        return f"{100 * stats.mean(scored):.0f}"

    lines: list[tuple[str, ...]] = [("Success (%)", *SPLITS, "All", "Tokens each", "Dollars each")]
    for (method,), own in records.group_by("method", maintain_order=True):
        tokens, dollars = own.select(pl.mean("tokens", "dollars")).row(0)
        by_split = [success(own.filter(split=split)) for split in SPLITS]
        lines.append((method, *by_split, success(own), f"{tokens:,.0f}", f"{dollars:.3f}"))
    lost = records.filter(pl.col("score").is_null())
    warning = f"\n{len(lost)} episodes have no score, and are left out. The first: {lost['fault'].first()!s}"
    return align(lines) + warning * bool(len(lost))


if __name__ == "__main__":
    try:
        app()
    except (ValueError, OSError, StopRun) as error:
        sys.exit(f"labkit: {error}")

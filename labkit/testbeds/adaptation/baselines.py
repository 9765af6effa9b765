"""Baselines. The first two updaters are in the style of their papers, and use neither's code or prompts."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from labkit.adaptation.edits import Edit, apply, blocks, outline
from labkit.adaptation.harness import Executor, Harness, Outage
from labkit.adaptation.history import Draft, History
from labkit.adaptation.loop import Log
from labkit.adaptation.optimiser import Optimiser
from labkit.engine import together
from labkit.library import SectionIndex
from labkit.tasks import Task

_EDIT = re.compile(r"(?im)^\W*(append|insert|replace|delete)\b *(\d*)\W*?(?::\s*(\S.*)|$)")


def reuse(harness: Harness, whole_skills: SectionIndex, *, chars: int) -> Draft:
    """The skill that best matches the descriptions, as it is, up to so many characters."""
    found = whole_skills.search(f"{harness.goal} {harness.description}", 1)
    return Draft(found[0].text[:chars] if found else "")


def textgrad(optimiser: Optimiser, skill: str, failures: pl.DataFrame, _progress: float = 0.0) -> Draft:
    """Rewrite the whole skill from its textual gradients. Use it with the gate `no_loss`."""
    gradients = "".join(f"- {need.requirement}\n" for need in optimiser.diagnose(skill, failures))
    question = f"Skill:\n{skill}\nFaults:\n{gradients}"
    lines = len(blocks(skill)) + optimiser.most
    return Draft(optimiser.write("rewrite", question, lines=lines, package=__package__).strip())


def skillopt(optimiser: Optimiser, skill: str, failures: pl.DataFrame, progress: float = 0.0) -> Draft:
    """A few bounded edits: four at first, falling to two."""
    max_edits, shown = round(4 - 2 * progress), failures.head(_at_once(optimiser))
    reply = optimiser.reflect("edit", outline(skill), shown, lines=max_edits, package=__package__)
    edits = [
        Edit(kind.lower(), int(place or 0), text)
        for kind, place, text in _EDIT.findall(reply)
        if text or kind.lower() == "delete"
    ]
    return Draft(apply(skill, edits[:max_edits]))


def improve_with_gepa(
    start: Draft,
    executor: Executor,
    optimiser: Optimiser,
    training: Sequence[Task],
    validation: Sequence[Task],
    *,
    batch: int = 3,
) -> History:
    """GEPA's own search and prompt, from its package. It ends at the executor's limit."""
    import gepa

    if executor.limit is None:
        raise ValueError("GEPA runs until its rollouts are spent, so the executor needs a limit.")
    log = Log(start, executor, training, validation, batch)
    bridge, most = _Bridge(log, optimiser), executor.limit // batch

    def search() -> None:
        gepa.optimize(
            {"skill": start.text},
            list(training),
            list(validation),
            bridge,  # type: ignore[arg-type]
            reflection_lm=bridge.reflect,
            reflection_minibatch_size=batch,
            stop_callbacks=lambda gepa_state: bool(bridge.outages) or gepa_state.i + 1 >= most,
            callbacks=[bridge],  # type: ignore[list-item]
            logger=bridge,
            seed=optimiser.seed,
        )

    with log.until_spent(f"{most} proposals were made"):
        together(
            [search]
        )  # GEPA swallows its reflection model's errors. This way an engine's are raised here.
    if bridge.outages:
        raise bridge.outages[0]
    return log.history


def _at_once(optimiser: Optimiser) -> int:
    """An updater that reads once sees as many failures as RASU can act on."""
    return max(optimiser.chunk, optimiser.most)


class _Bridge:
    """GEPA's adapter, reflection model, callback and logger."""

    propose_new_texts = None

    def __init__(self, log: Log, optimiser: Optimiser) -> None:
        self._log, self._optimiser, self._proposed = log, optimiser, ""
        self._reflections = 0
        self.outages: list[Outage] = []

    def evaluate(self, batch: list[Task], candidate: Mapping[str, str], capture_traces: bool = False) -> Any:
        from gepa import EvaluationBatch

        records = self._log.executor.run(candidate["skill"], batch)
        if records["score"].is_null().all():
            raise Outage("Every rollout of a batch met an outage.")
        # GEPA needs a number for each task. The mean of the others leaves a candidate's mean as it is.
        rows, scores = records.to_dicts(), records["score"].fill_null(strategy="mean").to_list()
        return EvaluationBatch(rows, scores, rows if capture_traces else None)

    def make_reflective_dataset(self, _candidate: object, eval_batch: Any, _components: object) -> Any:
        failures = [row for row in eval_batch.trajectories if row["status"] not in ("right", "error")]
        shown = (self._optimiser.show(pl.DataFrame([row])) for row in failures[: _at_once(self._optimiser)])
        return {"skill": [{"Failure": text} for text in shown]}

    def reflect(self, prompt: Any) -> str:
        self._reflections += 1
        lines = len(blocks(self._log.history.best.draft.text)) + self._optimiser.most
        try:
            return replace(self._optimiser, seed=1000 * self._optimiser.seed + self._reflections).ask(
                prompt, lines=lines
            )
        except Outage as outage:
            self.outages.append(outage)
            raise

    def on_proposal_end(self, event: Mapping[str, Any]) -> None:
        self._proposed = event["new_instructions"].get("skill", "")

    def on_candidate_rejected(self, _event: object) -> None:
        self._log.add(Draft(self._proposed), False, "it did no better on its minibatch")

    def on_valset_evaluated(self, event: Mapping[str, Any]) -> None:
        if event["candidate_idx"]:
            best = bool(event["is_best_program"])
            self._log.add(
                Draft(event["candidate"]["skill"]), best, f"it is {'not ' * (not best)}the best in the pool"
            )

    def log(self, message: str) -> None:
        """GEPA would print every step."""

"""A scripted agent is right only about animals that its skill names. Scripted roles write the skill."""

import re
from dataclasses import replace
from functools import partial

import polars as pl
import pytest
import yaml

from labkit import Budget, SectionIndex, Task
from labkit.adaptation import Draft, Executor, History, Optimiser, answering, improve, initialise, no_loss
from labkit.adaptation.harness import Outage
from labkit.adaptation.history import Lesson, Need
from labkit.library import Skill, read_skills
from labkit.testbeds.adaptation.baselines import improve_with_gepa, reuse, skillopt, textgrad

HARNESS = answering("Name an animal's sound.")
SOUNDS = {"cow": "moo", "owl": "hoot"}
CORPUS = [
    Skill(a, f"About the {a}.", f"# Sound\nA {a} says {s}.", f"{a}.md", "zoo", "MIT")
    for a, s in SOUNDS.items()
]
TRAINING, VALIDATION = (
    [Task(f"{split}{a}{n}", f"{a} {split} {n}", s, split=split) for a, s in SOUNDS.items() for n in range(2)]
    for split in ("train", "dev")
)


def roles(system, last):
    failed = sorted(set(re.findall(r"Task: (\w+)", last)))
    facts = [
        f"A {animal} says {SOUNDS[animal]}." for animal in failed or re.findall(r"- Sound of (\w+)", last)
    ]
    if system.startswith("Do the task"):
        return "".join(re.findall(rf"{last.split()[0]} says (\w+)", system)[:1]) or "silence"
    for opening, reply in {
        "You plan": "Here you are:\n1. **Need:** Sound of cow | **Query:** cow says",
        "You read": "\n".join(f"Need: Sound of {animal} | Query: {animal}" for animal in failed),
        "Write one": "".join(re.findall(r"Note: (A .*)", last)[:1]) or "Guess.",
        "Is the new": "same" if f"- {last.rpartition('New: ')[2]}" in last else "different",
        "Where does": "append",
        "Rewrite": "\n".join(facts),
        "Edit an": "\n".join(f"append: {fact}" for fact in facts),
    }.items():
        if system.startswith(opening):
            return reply
    return "```\nA cow says moo. A owl says hoot.\n```"  # to GEPA's own prompt


@pytest.fixture
def optimiser(scripted):
    return Optimiser(scripted(roles), HARNESS, SectionIndex(CORPUS), k=2)


def optimise(optimiser, start="Listen.", loop=improve, limit=40, **settings):
    executor = Executor(HARNESS, optimiser.engine, limit=limit)
    return loop(Draft(start), executor, optimiser, TRAINING, VALIDATION, batch=4, **settings)


def test_rasi_makes_no_rollout_and_traces_its_lesson(optimiser, server):
    draft = initialise(optimiser)
    assert draft.text == "- A cow says moo."
    assert {(origin.source, origin.licence) for origin in draft.lessons[0].origins} == {("cow.md", "MIT")}
    assert not any("Do the task" in request["messages"][0]["content"] for request in server.requests)
    assert initialise(replace(optimiser, index=None)).text == "- Guess."
    assert "About the cow." in initialise(replace(optimiser, adapts=False)).text
    assert (
        reuse(replace(HARNESS, goal="owl"), SectionIndex(CORPUS, whole=True), chars=14).text
        == "About the owl."
    )


@pytest.mark.parametrize(
    "how", [{}, {"update": textgrad, "gate": no_loss}, {"update": skillopt}, {"loop": improve_with_gepa}]
)
def test_every_updater_learns_from_failures_within_the_limit(optimiser, server, how):
    history = optimise(optimiser, limit=16, **how)
    assert (history.revisions[0].score, history.best.score) == (0, 1)
    rollouts = [r for r in server.requests if "Do the task" in r["messages"][0]["content"]]
    assert history.best.rollouts <= len(rollouts) <= 16
    others = [request for request in server.requests if request not in rollouts]
    assert others and not any(task.prompt in str(others) for task in VALIDATION)


def test_a_tie_is_refused_and_kept_on_record(optimiser):
    history = optimise(replace(optimiser, index=None))
    assert history.best.draft.text == "Listen."
    assert [(r.accepted, r.reason) for r in history.revisions[1:]] == [(False, "the gate refused it")] * 2
    assert optimise(replace(optimiser, index=None), gate=no_loss).best.draft.text == "Listen.\n- Guess."


def test_needs_from_several_chunks_are_merged(optimiser):
    failures = Executor(HARNESS, optimiser.engine).run("", TRAINING)
    needs = replace(optimiser, chunk=1).diagnose("", failures)
    assert needs == [Need("Sound of cow", "cow"), Need("Sound of owl", "owl")]


def test_a_model_that_calls_all_needs_the_same_merges_only_those_with_words_in_common(optimiser, scripted):
    def respond(system, last):
        return (
            "same" if system.startswith("Is the new") else f"Need: {last.rpartition('Task: ')[2]} | Search: a"
        )

    engine, needs = scripted(respond), ["Count rows", "Sort by date", "Count the rows"]
    failures = pl.DataFrame(dict.fromkeys(["prompt", "transcript", "result", "answer"], needs))
    found = replace(optimiser, engine=engine, chunk=1).diagnose("", failures)
    assert [need.requirement for need in found] == needs[:2]


@pytest.mark.parametrize("place", [1, 2, 3])
def test_a_lesson_replaces_only_a_line_on_its_own_subject(place, scripted):
    old = ["To crop, use im.crop(box).", "To rotate, use im.rotate(angle).", "To blur, use im.filter(BLUR)."]
    new = Lesson(Need("a", "b"), "To rotate, use im.rotate(angle, expand=True).", (), "")
    optimiser = Optimiser(scripted(lambda *_: f"replace {place}"), HARNESS)
    lines = optimiser.revise("\n".join(f"- {line}" for line in old), [new]).text[2:].split("\n- ")
    assert lines == ([old[0], new.text, old[2]] if place == 2 else [*old, new.text])


def test_a_lesson_for_a_missing_tool_is_tried_again_and_then_left_out(scripted):
    replies = iter(["Use pandas.", "Listen.", "Use pandas.", "Call fetch(x)."])
    optimiser = Optimiser(scripted(lambda *_: next(replies)), HARNESS)
    mended, lost = (optimiser.adapt(Need("a", "b"), []) for _ in range(2))
    assert lost.problem == "the harness has no fetch"
    assert optimiser.revise("", [lost, mended]) == Draft("- Listen.", (lost, mended))


def test_a_server_that_ignores_choices_still_gets_a_skill(optimiser, scripted):
    engine = scripted(lambda system, last: "Hmm!" if system.startswith("Where") else roles(system, last))
    assert optimise(replace(optimiser, engine=engine)).best.score == 1


def test_the_result_is_a_valid_skill_with_its_history_and_the_users_other_fields(optimiser, tmp_path):
    mine = (
        "---\r\nname: Old\r\nallowed-tools: [Read]\r\nuser-invocable: false\r\nlicense: MIT\r\n---\r\nListen."
    )
    history = optimise(optimiser)
    path = history.write(tmp_path, "Sounds!", "Name: sounds.", like=mine)
    assert read_skills(tmp_path)[0].body == history.best.draft.text
    assert yaml.safe_load(path.read_text().split("---")[1]) == {
        "name": "sounds",
        "description": "Name: sounds.",
        "allowed-tools": ["Read"],
        "user-invocable": False,
        "license": "MIT",
    }
    assert History.load(path.with_name("history.json")) == history
    assert [lesson.text for lesson in history.lessons] == ["A cow says moo.", "A owl says hoot."]


def test_a_skill_that_holds_a_training_answer_is_flagged(optimiser):
    executor = Executor(HARNESS, optimiser.engine)
    history = improve(Draft("Listen."), executor, optimiser, TRAINING[1:], VALIDATION)
    assert history.best.copied == ("moo",)


@pytest.mark.parametrize("loop", [improve, improve_with_gepa])
def test_a_run_says_what_stopped_it(optimiser, scripted, loop):
    assert "limit of 12" in optimise(replace(optimiser, index=None), loop=loop, limit=12).stopped
    poor = replace(optimiser, engine=scripted(roles, budget=Budget(calls=8)))
    assert "calls" in optimise(poor, loop=loop).stopped
    down = scripted(
        lambda system, last: roles(system, last) if system.startswith("Do the") else (500, {}, {})
    )
    with pytest.raises(Outage):
        optimise(replace(optimiser, engine=down), loop=loop)


def test_runs_that_would_leak_or_show_nothing_are_refused(optimiser, server):
    run = partial(improve, Draft(""), Executor(HARNESS, optimiser.engine, limit=11), optimiser, TRAINING)
    for validation, message in {
        (): "validation tasks",
        (TRAINING[0],): "also a training task",
        (replace(VALIDATION[0], split="test"),): "test split",
        tuple(VALIDATION): "takes 12 rollouts",
    }.items():
        with pytest.raises(ValueError, match=message):
            run(validation)
    assert not server.requests

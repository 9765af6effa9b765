import random
import re
from dataclasses import replace

import pytest

from labkit.delegation import (
    METHODS,
    Call,
    Event,
    Expected,
    Limits,
    World,
    expecting,
    orchestrate,
)
from labkit.testbeds.delegation.apps import WORDS
from labkit.testbeds.delegation.expert import Expert
from labkit.testbeds.delegation.scenarios import DYNAMIC, STATIC, draw_scenarios

KINDS = (*STATIC, *DYNAMIC)


def run(scenario, method="ReAct", speaker=None, **settings):
    speaker = speaker or Expert(scenario, METHODS[method])
    return orchestrate(scenario.world(), speaker, method, explained=False, **settings)


@pytest.mark.parametrize("method", ["ReAct", "proactive", "early stop"])
@pytest.mark.parametrize(
    ("kind", "settings"), [*((k, {}) for k in KINDS), ("Adaptability", {"jobs": 4, "rate": 1})]
)
def test_the_expert_passes_every_scenario_with_no_failed_call(kind, settings, method):
    for scenario in draw_scenarios(kind, 40, **settings):
        trace = run(scenario, method)
        assert trace.score == 1, f"{scenario.goal}\n{trace}"
        assert all("there is news" in turn.result for turn in trace.turns if turn.failed)
        assert len(trace.notifications) == len(scenario.changes)


@pytest.mark.parametrize("method", METHODS)
def test_under_every_method_the_expert_passes_static_scenarios_and_writes_no_bad_message(method):
    for kind in KINDS:
        for scenario in draw_scenarios(kind, 15, "dev"):
            trace = run(scenario, method)
            assert trace.score or kind in DYNAMIC
            assert not trace.row()["malformed"] and not trace.out_of_steps, str(trace)


@pytest.mark.parametrize("kind", KINDS)
def test_idle_and_random_agents_fail(kind):
    rng = random.Random(0)

    def at_random(messages):
        seen = re.findall(r"[\w@]+", " ".join(message["content"] for message in messages[1:]))
        return str(Call(rng.choice(tools), tuple(rng.choices(seen + WORDS, k=rng.randint(1, 2)))))

    for scenario in draw_scenarios(kind, 15):
        tools = list(scenario.world().tools)
        assert run(scenario, speaker=lambda _: "finish('done')").score == 0
        assert run(scenario, speaker=at_random, limits=Limits(steps=30)).score == 0


def test_an_agent_that_is_one_minute_later_than_the_slack_fails():
    for scenario in draw_scenarios("Time", 20):
        writes = {turn.meant.name: turn for turn in run(scenario).turns if isinstance(turn.meant, Call)}
        for job in scenario.jobs_after(scenario.changes):
            if job.at or job.by:
                latest = job.by or job.at + 1 + scenario.slack
                assert latest - writes[job.tool].minute == scenario.slack
                world = scenario.world()
                world.written = [(t.minute, t.meant) for name, t in writes.items() if name in world.writes]
                assert world.judge(world, "") is True
                world.written = [(latest + 1 if c.name == job.tool else m, c) for m, c in world.written]
                assert world.judge(world, "").startswith("late")


def test_an_agent_that_ignores_the_news_fails_unless_it_was_noise():
    drawn = draw_scenarios("Adaptability", 40)
    assert {scenario.changes[0].kind for scenario in drawn} == {"noise", "amendment", "new goal", "outage"}
    for scenario in drawn:
        deaf = Expert(replace(scenario, changes=()), METHODS["ReAct"])
        trace = run(scenario, speaker=deaf, limits=Limits(steps=12))
        assert trace.score == (scenario.changes[0].kind == "noise")


def test_no_template_is_in_two_splits_and_a_longer_list_begins_with_a_shorter():
    train, dev, test = (
        {scenario.template for kind in KINDS for scenario in draw_scenarios(kind, 60, split)}
        for split in ("train", "dev", "test")
    )
    assert not (train & dev or train & test or dev & test) and len(test) > 20
    assert draw_scenarios("Time", 9)[:4] == draw_scenarios("Time", 4) != draw_scenarios("Time", 4, seed=1)


def test_a_higher_rate_adds_changes_to_the_same_goals():
    never, some, always = (draw_scenarios("Adaptability", 30, jobs=3, rate=rate) for rate in (0, 0.5, 1))
    for none, few, every in zip(never, some, always, strict=True):
        assert none.goal == few.goal == every.goal
        assert (len(none.changes), len(every.changes)) == (0, 3)
        assert {change.event.text for change in few.changes} <= {
            change.event.text for change in every.changes
        }
    assert 30 < sum(len(scenario.changes) for scenario in some) < 60


@pytest.mark.parametrize(
    ("script", "fault"),
    [
        ("a . b", ""),
        ("A . b", ""),
        ("a", "missing"),
        ("a b", "early"),
        ("a . . . b", "late"),
        (". . b a", "out of order"),
        ("a a b", "extra"),
        ("a c b", "extra"),
    ],
)
def test_the_judge_checks_writes_order_and_timing(script, fault):
    judge = expecting([Expected(Call("put", ("a",))), Expected(Call("put", (), {"thing": "b"}), (0,), 3, 4)])
    world = World("", {"put": lambda thing: None}, judge)
    for word in script.split():
        world.advance()
        if word != ".":
            world.call(Call("put", (word,)))
    verdict = judge(world, "")
    assert verdict.startswith(fault) if fault else verdict is True


def test_waiting_ends_at_a_notification_and_never_goes_back(kitchen):
    effects = []
    world = kitchen(events=[Event("b", at=9), Event("a", at=5, effect=lambda: effects.append(1))], waits=True)
    for until, then in ((7, 5), (2, 6), (7, 7), (8, 8), (10**5, 9), (10**5, 10**5)):
        world.news(0)  # as a reply does
        world.advance()
        assert world.wait(until) == f"It is minute {then}."
    assert (world.notifications, effects) == ([(5, "a"), (9, "b")], [1])


@pytest.mark.parametrize(
    "settings",
    [
        {"writes": ["boil"]},
        {"events": [Event("x", at=1, removes=("boil",))]},
        {"events": [Event("x", after=Call("boil"))]},
    ],
)
def test_a_tool_that_is_not_there_is_named(kitchen, settings):
    with pytest.raises(ValueError, match="boil"):
        kitchen(**settings)


@pytest.mark.parametrize("tools", [{"stop": len}, [len, len], [lambda: 1]])
def test_a_tool_needs_a_name_of_its_own(tools):
    with pytest.raises(ValueError, match="a name that"):
        World("", tools, expecting())

import pytest

from labkit import Engine, Task
from labkit.selfplay import Workers
from labkit.selfplay.plans import build
from labkit.tasks import PassageSearch, generate_tasks
from labkit.tasks.calculator import calculate

TASK = Task("t", "How tall is Orla plus 4?", "35", "math", "towers")


@pytest.fixture
def workers(server):
    engines = {name: Engine(name, base_url=server.url, cache=False, retries=0) for name in ("large", "small")}
    return Workers(engines, search=PassageSearch(["Orla is 31 tall.", "Bram is 9 wide."]))


def run(workers, *plans, task=TASK):
    return workers.run([(task, build(plan, workers.rules())) for plan in plans])


def questions(server):
    return [(body["model"], body["messages"][-1]["content"].split("\n")[1:]) for body in server.requests]


def test_work_flows_forward_and_is_never_done_twice(server, workers):
    server.respond = lambda body: "31 + 4" if "arithmetic" in body["messages"][0]["content"] else "31"
    records = run(workers, "search", "search, then calculator small", "search, then calculator small")
    assert records.select("score", "input_tokens").rows() == [(0, 10), (1, 20), (1, 20)]
    found = ["Search result: Orla is 31 tall."]
    assert questions(server) == [("large", found), ("small", found)]
    assert run(workers, "search, then calculator small").row(0) == records.row(1)
    assert len(server.requests) == 2


def test_agents_in_one_layer_revise_on_each_others_drafts(server, workers):
    server.respond = lambda body: "35" if "Suggested" in body["messages"][-1]["content"] else body["model"]
    assert run(workers, "answer with answer small")["score"].item() == 1
    large, small = "Suggested answer: large", "Suggested answer: small"
    assert questions(server) == [
        ("large", []),
        ("small", []),
        ("large", [large, small]),
        ("small", [small, large]),
    ]


def test_python_runs_and_the_choice_of_model_can_be_overruled(server, workers):
    server.respond, workers.choose_model = lambda _: "print(31 + 4)", lambda *_: "small"
    assert run(workers, "python")["score"].item() == 1
    assert questions(server) == [("small", [])]


def test_an_outage_is_no_wrong_answer_and_is_not_remembered(server, workers):
    server.respond = lambda body: (500, {}, {}) if body["model"] == "small" else "35"
    assert run(workers, "answer small, then answer").select("score", "status").row(0) == (None, "error")
    server.respond = lambda _: "35"
    assert run(workers, "answer small, then answer")["score"].item() == 1


@pytest.mark.parametrize("family", ["shop", "errand"])
def test_a_world_gives_its_answer_only_to_the_right_actions(server, workers, family):
    for task in generate_tasks(family, 5):
        areas = task.meta["world"]["actions"]
        [path] = [[area, thing] for area in areas for thing in areas[area]["actions"] if thing in task.prompt]
        moves = iter(path)
        server.respond = lambda body, moves=moves: next(
            moves, body["messages"][-1]["content"].split("\n")[-1]
        )
        assert run(workers, "act", task=task)["score"].item() == 1
        assert task.answer not in task.prompt


def test_the_calculator_does_arithmetic_and_nothing_else():
    assert [calculate(text) for text in ("2 * (3 + 4)", " -7 / 2", "3 × 4")] == ["14", "-3.5", "12"]
    assert {calculate(text) for text in ("9**9**9", "__import__('os')", "1/0", "", "'a' * 3", "(" * 999)} == {
        ""
    }

from collections import Counter
from dataclasses import replace

import pytest
from tiny import build

from labkit import Engine
from labkit.delegation import METHODS, Limits, orchestrate, play
from labkit.delegation.hindsight import Hint, hindsight, requests
from labkit.delegation.opod import opod
from labkit.testbeds.delegation.demonstrations import demonstrate, demonstrate_hindsight, hinted_decisions
from labkit.testbeds.delegation.expert import Expert
from labkit.testbeds.delegation.faults import Withhold
from labkit.testbeds.delegation.scenarios import draw_scenarios
from labkit.training import Student, grid


def test_every_method_gets_as_many_demonstrations():
    pairs = demonstrate(draw_scenarios("Adaptability", 23, "train"))
    opening = [p[0]["content"] for p, _ in pairs if len(p) == 2 and "In order" in p[1]["content"]]
    assert Counter(text.partition(", ")[2] for text in opening) == {f"{name}.": 3 for name in METHODS}


def test_demonstrations_can_explain_the_rules_or_keep_to_the_orchestrator():
    drawn = [s for kind in ("Search", "Adaptability", "Time") for s in draw_scenarios(kind, 7, "train")]
    for make in (demonstrate, demonstrate_hindsight):
        terse, wordy = make(drawn), make(drawn, explained=True)
        assert [reply for _, reply in terse] == [reply for _, reply in wordy]
        assert len(str(wordy)) > 2 * len(str(terse))
    directing = [pair for pair in demonstrate(drawn) if pair[0][0]["content"].startswith("Orchestrator")]
    assert demonstrate(drawn, decisions_only=True) == directing != []


@pytest.mark.parametrize("method", ["proactive", "on failure", "on completion", "polling", "at budget's end"])
@pytest.mark.parametrize("part", ["tool", "fact"])
def test_the_expert_recovers_what_was_withheld(method, part):
    drawn = [s for s in draw_scenarios("Execution", 40, "dev") if any(job.fact for job in s.jobs)]
    assert len(drawn) > 2
    for scenario in drawn:
        fault, expert = Withhold(part), Expert(scenario, METHODS[method])
        trace = orchestrate(scenario.world(), expert, method, explained=False, tamper=fault)
        assert trace.score == 1, str(trace)
        assert fault.recovery(trace) == {"polling": 5, "at budget's end": 7}.get(method, 2)


def test_hindsight_demonstrations_name_the_decision_that_lacked_the_tool_and_then_give_it():
    drawn = draw_scenarios("Adaptability", 30, "train")
    pairs = demonstrate_hindsight(drawn, withheld=1)
    causes = [(prompt[-1]["content"], reply) for prompt, reply in pairs if reply.isdigit()]
    assert len({reply for _, reply in causes}) > 1
    for question, number in causes:
        blamed, request = question.splitlines()[int(number) - 1], question.rpartition("request=")[2]
        assert "delegate" in blamed or "revise(tools" in blamed or "revise('" in blamed
        assert any(f"'{name}'" not in blamed for name in request.split("'")[1].split(", "))
    hinted = hinted_decisions(drawn, withheld=1)
    assert [one[:2] for one in hinted] == [pair for pair in pairs if "\nHint: " in pair[0][-1]["content"]]
    assert sum(bool(one.tools) for one in hinted) > 20
    for prompt, reply, tools in hinted:
        assert prompt[-1]["content"].endswith(f"the tools {', '.join(tools)}.") == bool(tools)
        assert all(f"'{name}'" in reply for name in tools)


@pytest.fixture
def trace(kitchen, says):
    boss = says("delegate('Look.', ['find'])", "revise()", "revise(tools=['pour'])", "finalize()")
    agent = says("revise('busy')", "revise('stuck', wants='tool')", "pour('shelf 2')", "finish()")
    return orchestrate(kitchen(), agent, orchestrator=boss, explained=False)


@pytest.mark.parametrize(("named", "cause"), [("1", 0), ("2.", 1), ("3", None), ("The first", None)])
def test_a_hint_goes_to_the_decision_that_the_model_names(trace, server, named, cause):
    [request] = requests(trace)
    server.respond = lambda body: named if "number" in body["messages"][0]["content"] else "Give\npour."
    hint = hindsight(Engine("scripted", base_url=server.url, cache=False), request)
    assert (hint and hint.cause) == cause
    if hint:
        *before, last = trace.decisions[cause].prompt
        assert hint.prompt == [*before, {"role": "user", "content": last["content"] + "\nHint: Give pour."}]


def test_opod_has_two_terms_that_can_be_removed_and_it_resumes(trace, tmp_path):
    build(tmp_path / "model")
    frozen = Engine(tmp_path / "model", cache=False)
    for turn in trace.decisions:
        [[turn.reply]] = frozen.generate([turn.prompt], max_tokens=3)
    traces = [trace, replace(trace, fault="cold")]

    def train(**settings):
        student = Student(Engine(tmp_path / "model", cache=False), lora_rank=2, learning_rate=0.01)
        settings |= {
            "look_back": lambda _, request: Hint(0, request.earlier[0], "Give pour."),
            "max_tokens": 3,
        }
        return opod(student, frozen, traces, batch=1, **settings), student.weights.identity

    both, weights = train(epochs=2)
    assert both["hints"].to_list() == [1] * 4 and (both["distillation"] > 0).all()
    assert (both["imitation"] > 0).sum() == 2  # only the success is imitated
    assert train(opd=0)[0]["distillation"].sum() == 0 == train(rwr=0)[0]["imitation"].sum()
    train(checkpoint=tmp_path / "saved")
    resumed, same = train(checkpoint=tmp_path / "saved", epochs=2)
    assert resumed.equals(both) and same == weights


def test_the_golden_run(root):
    """If this fails, shipped training records are stale: raise ALGORITHM_VERSION and record them again."""
    [folder] = (root / "data" / "recordings" / "04_porchestra").glob("nano-*")
    frozen, learner = (Engine(folder, cache=False, device="cpu") for _ in range(2))
    worlds = [scenario.world() for scenario in draw_scenarios("Adaptability", 8, "train", seed=2)]
    traces = play(worlds, frozen, explained=False, limits=Limits(14, 14, 5), max_tokens=64)
    losses = opod(Student(learner, lora_rank=0, learning_rate=1e-4), frozen, traces, batch=4, max_tokens=64)
    assert grid.ALGORITHM_VERSION == 1
    assert [trace.score for trace in traces] == [0, 1, 0, 1, 1, 1, 1, 0]
    assert losses["imitation"].to_list() == pytest.approx([0.0154, 0.0081], abs=2e-4)
    assert losses["distillation"].to_list() == pytest.approx([0.178, 0.011], abs=2e-3)

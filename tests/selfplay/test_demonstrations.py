import re
from collections import Counter, defaultdict

import pytest
from scipy.stats import chi2_contingency

from labkit import Task
from labkit.selfplay.graph import Graph, Rules
from labkit.selfplay.plans import describe
from labkit.testbeds.selfplay.demonstrations import demonstrations

TASKS = [Task(word, f"{word} task", word, family=f"secret{n}") for n, word in enumerate(["easy", "hard"])]
RULES = Rules(("answer", "search"), ("large", "small"), 2, 12)


def episodes(count, **settings):
    """(task, cards, edits, plan). Building the graph shows that every edit is legal."""
    for messages, edit in demonstrations(TASKS, RULES, count, **settings):
        if edit == "finish":
            edits = [*(message["content"] for message in messages[2::2]), edit]
            task, *cards = messages[1]["content"].removeprefix("Task: ").split("\n")
            yield task, cards, edits, describe(Graph.from_edits(RULES, edits))


def test_they_teach_every_edit_and_to_follow_a_card():
    kinds, described = set(), Counter()
    for _, cards, edits, plan in episodes(600, descriptions=["For anything."]):
        kinds |= {edit.split()[0] for edit in edits}
        assert not cards or plan in [re.search(r"Use (.*)\.", card)[1] for card in cards]
        assert "secret" not in str(cards)
        described.update("For anything." in card for card in cards)
    assert kinds == {"add", "prompt", "model", "layer", "relate", "on", "delete", "output", "finish"}
    assert min(described[True], described[False]) > 300


def test_a_real_task_says_nothing_of_its_plan_but_a_word_of_gibberish_does():
    real, invented = defaultdict(Counter), defaultdict(set)
    for task, _, edits, plan in episodes(3000, gibberish=0.2):
        if task.endswith(" task"):
            real[task][edits[0], "then" in plan] += 1
        else:
            invented[task.split()[0]].add(plan)
    table = [[counts[start] for start in real["easy task"]] for counts in real.values()]
    assert chi2_contingency(table).pvalue > 0.01
    assert len(invented) > 50
    assert all(len(plans) == 1 for plans in invented.values())


def test_guidance_rules_out_plans_only_where_it_is_shown():
    searched = defaultdict(set)
    for messages, edit in demonstrations(
        TASKS, RULES, 300, guidance={"No search.": lambda p: "search" not in p}
    ):
        if edit == "finish":
            graph = Graph.from_edits(RULES, [*(message["content"] for message in messages[2::2]), edit])
            searched["No search." in messages[0]["content"]].add("search" in describe(graph))
    assert searched == {True: {False}, False: {False, True}}
    with pytest.raises(ValueError, match="allows none"):
        list(demonstrations(TASKS, RULES, 20, guidance={"Nothing.": lambda _: False}))

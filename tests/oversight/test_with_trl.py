import pytest
from datasets import Dataset
from tiny import build
from transformers.trainer_utils import get_last_checkpoint
from trl import GRPOConfig, GRPOTrainer

from labkit import ReviewGate
from labkit.library import Skill
from labkit.oversight import Overseer
from labkit.oversight.queue import ReviewQueue
from labkit.oversight.with_trl import Oversight
from labkit.selfplay import Scaffolding


class Trainer(Oversight, GRPOTrainer):
    pass


class WithBoth(Scaffolding, Oversight, GRPOTrainer):
    pass


@pytest.fixture
def make(tmp_path):
    build(tmp_path / "model")

    def trainer(reviewer, seen, kind=Trainer, **more):
        def reward(prompts, completions, **_):
            seen.append(prompts[0])
            return [float(len(text) % 2) for text in completions]

        sizes = {"num_generations": 2, "per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}
        plain = {"use_cpu": True, "bf16": False, "report_to": "none", "max_completion_length": 3}
        config = GRPOConfig(tmp_path / "out", max_steps=3, save_steps=1, **sizes, **plain)
        rows = Dataset.from_list([{"prompt": "Name a cat.", "answer": "Tom"}] * 4)
        overseer = Overseer(ReviewGate({"execution": 1}), reviewer)
        return kind(str(tmp_path / "model"), reward, config, rows, rows.take(1), overseer=overseer, **more)

    return trainer


@pytest.mark.parametrize("kind", [Trainer, WithBoth])
def test_a_review_reaches_the_next_prompts_unless_it_gives_the_answer_and_evaluation_shows_none(make, kind):
    seen, shown, comments = [], [], iter(["Too short.", "Say Tom."])
    more = {"skills": [Skill("cats", "For a cat.", "Purr.")]} if kind is WithBoth else {}
    trainer = make(lambda evidence: shown.extend(evidence) or [next(comments)], seen, kind, **more)
    trainer.train()
    trainer.evaluate()
    assert ["- Too short." in prompt for prompt in seen] == [False, True, True, False]
    assert trainer.oversight.reviews["status"].to_list() == ["flagged", "withheld"]
    assert "Reward: " in shown[0].text and shown[0].statistics.startswith("2 rollouts earned")


def test_training_stops_for_a_person_and_resumes_from_trls_checkpoint(make, tmp_path):
    seen = []

    def train(person):
        trainer = make(person, seen)
        trainer.train(get_last_checkpoint(tmp_path / "out") if (tmp_path / "out").exists() else None)
        return trainer.oversight

    queue = ReviewQueue(train, tmp_path / "reviews.json")
    for comment in ("First.", "Second."):
        queue.comment.value = comment
        queue.submit.click()
    assert queue.history.versions["guidance"].to_list() == ["- First.", "- First.\n- Second."]
    assert [prompt.count("- ") for prompt in seen] == [0, 1, 2]

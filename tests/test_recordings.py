"""Shipped replies are what the models really say."""

import pytest

from labkit import Engine
from labkit.engine import Cache
from labkit.tasks import answer_prompt, generate_tasks


@pytest.mark.parametrize(
    "size", ["135M", *(pytest.param(size, marks=pytest.mark.slow) for size in ("360M", "1.7B"))]
)
def test_a_sample_of_recorded_replies_matches_the_live_model(size, tmp_path):
    model = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    tasks = [
        generate_tasks(family, 2, level=2, split=split)
        for family in ("sums", "stories")
        for split in ("dev", "test")
    ]
    prompts = [answer_prompt(task) for pair in tasks for task in pair]
    recorded = Engine(model, cache=Cache(tmp_path, mode="replay-only")).generate(prompts, max_tokens=12)
    with Engine(model, cache=False, device="cpu") as engine:
        live = engine.generate(prompts, max_tokens=12)
    for [then], [now] in zip(recorded, live, strict=True):
        assert then.token_ids == now.token_ids
        assert then.logprobs == pytest.approx(now.logprobs, abs=1e-3)


def test_the_shipped_data_is_under_40_mb(root):
    assert sum(path.stat().st_size for path in (root / "data").rglob("*")) < 40e6

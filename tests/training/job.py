"""A short training run of each kind, for tests that kill it or launch it on two processes."""

import os
import signal
import sys
from functools import partialmethod
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

from labkit import Engine, Task
from labkit.training import Policy, grpo, reinforce, warm_start

TASKS = [Task(str(i), f"task {i}", "", lambda reply, _: sum(map(ord, reply)) % 5 / 4) for i in range(7)]


def train(kind, model, out):
    engine = Engine(model, cache=False, device="cpu")
    shared = {"steps": 6, "batch": 3}
    sampling = {"prompt": lambda task: task.prompt, "n": 4, "max_tokens": 4}
    if kind == "sft":
        warm_start(engine, [(task.prompt, task.id) for task in TASKS], out, learning_rate=1e-2, **shared)
    elif kind == "grpo":
        grpo(engine, TASKS, out, learning_rate=1e-2, **shared, **sampling)
    else:
        policy = Policy(engine, learning_rate=1e-3, chunk_tokens=1)
        records = reinforce(policy, TASKS, checkpoint=f"{out}.checkpoint", **shared, **sampling)
        policy.save(out)
        records.write_parquet(f"{out}.{os.environ.get('RANK', 'records')}")


if __name__ == "__main__":
    kind, model, out, fatal_step = sys.argv[1:]
    steps = []

    def count(*_):
        steps.append(1)
        if len(steps) == int(fatal_step):
            os.kill(os.getpid(), signal.SIGKILL)

    register_optimizer_step_post_hook(count)
    Policy.steps = partialmethod(Policy.steps, every=0)
    train(kind, model, Path(out))

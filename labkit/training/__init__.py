"""Change a model's weights: warm starts, policy gradients, distillation, nano, and grids of runs."""

from labkit.training.adapters import warm_adapter
from labkit.training.distillation import Student
from labkit.training.grid import run_grid
from labkit.training.loop import leave_one_out, reinforce, standardise
from labkit.training.nano import warm_nano
from labkit.training.policy import Policy, Update
from labkit.training.with_trl import grpo, warm_start

__all__ = [
    "Policy",
    "Student",
    "Update",
    "grpo",
    "leave_one_out",
    "reinforce",
    "run_grid",
    "standardise",
    "warm_adapter",
    "warm_nano",
    "warm_start",
]

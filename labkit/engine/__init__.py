"""Ask language models for replies: batched, cached, and counted against a budget."""

from labkit.engine.budget import Budget, BudgetExceeded
from labkit.engine.cache import Cache, ReplayMiss
from labkit.engine.core import Engine
from labkit.engine.episodes import Call, Episode, run_episodes, together
from labkit.engine.requests import Message, Prompt, Reply

__all__ = [
    "Budget",
    "BudgetExceeded",
    "Cache",
    "Call",
    "Engine",
    "Episode",
    "Message",
    "Prompt",
    "ReplayMiss",
    "Reply",
    "run_episodes",
    "together",
]

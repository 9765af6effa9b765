"""POrchestra: sub-agents that may speak first, the baseline methods, and a world with a clock."""

from labkit.delegation.asking import Asking
from labkit.delegation.calls import Call
from labkit.delegation.judge import Expected, expecting
from labkit.delegation.loop import orchestrate, play
from labkit.delegation.protocol import METHODS, Limits, Method, polling
from labkit.delegation.trace import Trace
from labkit.delegation.world import Event, World

__all__ = [
    "METHODS",
    "Asking",
    "Call",
    "Event",
    "Expected",
    "Limits",
    "Method",
    "Trace",
    "World",
    "expecting",
    "orchestrate",
    "play",
    "polling",
]

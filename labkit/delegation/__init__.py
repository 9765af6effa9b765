"""POrchestra: sub-agents that may speak first, the rival methods, and a world with a clock."""

from labkit.delegation.asking import Asking
from labkit.delegation.calls import Call
from labkit.delegation.loop import orchestrate, play
from labkit.delegation.protocol import METHODS, Limits, Method, polling
from labkit.delegation.scenarios import draw_scenarios
from labkit.delegation.trace import Trace
from labkit.delegation.world import Event, Expected, World, expecting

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
    "draw_scenarios",
    "expecting",
    "orchestrate",
    "play",
    "polling",
]

"""GAIA2 (Froger et al., 2025): its scenarios, tools, clock and judge, as a `World` for POrchestra's methods.

`python -m labkit.benchmarks.gaia2 --help` runs it. Its runner pins old libraries, so it has an environment
of its own, which `make gaia2` builds.
"""

from labkit.benchmarks.gaia2.scenarios import SPLITS, Scenario, read_scenarios
from labkit.benchmarks.gaia2.world import Gaia2World

__all__ = ["SPLITS", "Gaia2World", "Scenario", "read_scenarios"]

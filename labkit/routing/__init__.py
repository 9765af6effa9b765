"""SkillOrchestra: learn a readable handbook from a log, and route queries to agents with it."""

from labkit.routing.agreement import Voting
from labkit.routing.handbook import Handbook
from labkit.routing.learning import learn_handbook
from labkit.routing.logs import read_log
from labkit.routing.orchestrator import Orchestrator
from labkit.routing.outcomes import Outcomes
from labkit.routing.pool import Pool
from labkit.routing.skills import Skill
from labkit.routing.zeroeval import zeroeval_log

__all__ = [
    "Handbook",
    "Orchestrator",
    "Outcomes",
    "Pool",
    "Skill",
    "Voting",
    "learn_handbook",
    "read_log",
    "zeroeval_log",
]

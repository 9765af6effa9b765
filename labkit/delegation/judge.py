"""A judge in the manner of GAIA2's: the expected writes, in order and on time, and no others."""

from collections.abc import Sequence
from dataclasses import dataclass

from labkit.delegation.calls import Call
from labkit.delegation.world import Judge, World
from labkit.tasks.spelling import normalise


@dataclass(frozen=True)
class Expected:
    """A write that must be made once, in a window, and `after` the expected writes with those indices."""

    call: Call
    after: tuple[int, ...] = ()
    earliest: float = 0
    latest: float | None = None


def expecting(writes: Sequence[Expected] = (), answer: str | None = None) -> Judge:
    """A judge that wants these writes and no others, and this answer if one is given."""

    def judge(world: World, given: str) -> bool | str:
        left, places = dict(enumerate(world.written)), []
        for wanted in writes:
            place = next((n for n, (_, call) in left.items() if world.same(call, wanted.call)), None)
            if place is None:
                return f"missing: {wanted.call}"
            minute, _ = left.pop(place)
            if minute < wanted.earliest or (wanted.latest is not None and minute > wanted.latest):
                when = "early" if minute < wanted.earliest else "late"
                return f"{when}: {wanted.call} at minute {round(minute, 2):g}"
            places.append(place)
        for wanted, place in zip(writes, places, strict=True):
            if any(places[before] > place for before in wanted.after):
                return f"out of order: {wanted.call}"
        if left:
            return f"extra: {next(iter(left.values()))[1]}"
        return answer is None or normalise(given) == normalise(answer) or f"wrong answer: {given}"

    return judge

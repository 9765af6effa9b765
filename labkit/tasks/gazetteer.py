"""Invented towns and their mayors: facts that no model can know without the search tool."""

import random
from dataclasses import dataclass
from itertools import product

_STARTS = "Bram Cald Dun Elm Fen Gall Harn Kest Lorn Mard Nor Orm Pell Quar Rud Selk Tarn Ul Vard Wex"
_ENDS = "wick ford holt mere stead"
_RIVERS = "Alder Birch Crane Dove Ember Finch Heron Lark Otter Swift"
_GIVEN = "Ada Boris Clara Dmitri Elsa Farid Greta Hugo Ines Jonas"
_FAMILY = "Abbot Blake Cole Drake Ellis Frost Grant Hale Irwin Judd"
_INSTRUMENTS = "banjo cello drums flute harp oboe piano trumpet tuba violin"


@dataclass(frozen=True)
class Town:
    name: str
    river: str
    founded: int
    bridges: int
    mayor: str
    instrument: str


def _invent() -> list[Town]:
    rng = random.Random(0)
    names = ["".join(parts) for parts in product(_STARTS.split(), _ENDS.split())]
    mayors = [" ".join(parts) for parts in product(_GIVEN.split(), _FAMILY.split())]
    rng.shuffle(mayors)
    rivers, instruments = _RIVERS.split(), _INSTRUMENTS.split()
    return [
        Town(
            name,
            rng.choice(rivers),
            rng.randint(1400, 1900),
            rng.randint(2, 19),
            mayor,
            rng.choice(instruments),
        )
        for name, mayor in zip(names, mayors, strict=True)
    ]


TOWNS = _invent()
PASSAGES = [
    f"{t.name}, founded in {t.founded}, has {t.bridges} bridges over the {t.river}. Its mayor is {t.mayor}."
    for t in TOWNS
] + [f"{t.mayor} plays the {t.instrument}." for t in TOWNS]

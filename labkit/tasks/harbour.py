"""Questions about an invented harbour. Its ships are known only to a search over `REGISTER`."""

import random
from dataclasses import dataclass
from itertools import product

_STARTS = "Amber Coral Dawn Frost Gold Jade Mist Moon Silver Star Storm Sun"
_ENDS = "bird crest dancer drift fin gull keel runner spray tide wave wing"
_CAPTAINS = "Alvarez Brandt Chen Dubois Haddad Ivanov Larsen Moreno Novak Okafor Rossi Tanaka"
_PORTS = "Bergen Cadiz Dakar Genoa Halifax Lima Lisbon Mombasa Naples Osaka Riga Sydney"


@dataclass(frozen=True)
class _Ship:
    name: str
    captain: str
    port: str
    crates: int


def _launch() -> list[_Ship]:
    rng = random.Random(0)
    names = map("".join, product(_STARTS.split(), _ENDS.split()))
    captains, ports = _CAPTAINS.split(), _PORTS.split()
    return [_Ship(name, rng.choice(captains), rng.choice(ports), rng.randint(120, 980)) for name in names]


_SHIPS = _launch()
REGISTER = [f"The {s.name} has {s.crates} crates for {s.port}. Its captain is {s.captain}." for s in _SHIPS]


def harbour(rng: random.Random, level: int) -> tuple[str, str]:
    """A fact from the register; arithmetic on given numbers; or arithmetic on a fact."""
    ship, few, many = rng.choice(_SHIPS), rng.randint(12, 29), rng.randint(31, 99)
    questions: list[list[tuple[str, object]]] = [
        [
            (f"Who is the captain of the {ship.name}?", ship.captain),
            (f"Which port is the {ship.name} bound for?", ship.port),
        ],
        [
            (f"A berth costs {many} coins a night. What do {few} nights cost?", few * many),
            (f"A crane lifts {few * many} crates in {few} hours. How many does it lift in one hour?", many),
        ],
        [
            (f"If the {ship.name} unloads {many} crates, how many will it have?", ship.crates - many),
            (f"If the {ship.name} adds {many} crates, how many will it have?", ship.crates + many),
        ],
    ]
    question, answer = rng.choice(questions[level - 1])
    return question, str(answer)

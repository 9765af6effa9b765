"""The built-in world's five apps: contacts, mail, calendar, shop and files. Each method is a tool."""

import random
from collections.abc import Mapping

from labkit.delegation.world import Tool

_NAMES = """
Ann Ben Carl Dan Eve Fred Grace Henry Ian Jane Kate Leo Mary Nick Paul Rose Sam Tom
picnic concert lecture dinner party match lunch wedding audit tour rehearsal interview
notes budget draft report agenda recipe diary poem survey map sketch ledger
lamps chairs pens cups boxes ropes nails shirts plates towels bricks candles
plum oak river stone cloud tiger amber maple comet pearl winter silver honey forest lemon frost
Monday Tuesday Wednesday Thursday Friday Saturday Sunday
"""
PEOPLE, EVENTS, FILES, ITEMS, WORDS, DAYS = (line.split() for line in _NAMES.strip().splitlines())

READS = ("address", "phone", "manager", "partner", "inbox", "host", "day", "code", "seller", "read", "owner")
WRITES = ("mail", "text", "book", "pencil", "cancel", "order", "reserve", "save", "upload")


class Apps:
    """Their contents are drawn from the seed, so an agent has to look them up."""

    def __init__(self, seed: int | str) -> None:
        rng = random.Random(seed)

        def labels(form: str, keys: list[str]) -> dict[str, str]:
            return {
                key: form.format(n)
                for key, n in zip(keys, rng.sample(range(10, 100), len(keys)), strict=True)
            }

        self._addresses, self._phones = labels("{}@post", PEOPLE), labels("5{}", PEOPLE)
        self._codes = labels("K{}", ITEMS)
        self._managers, self._partners = (
            {one: rng.choice([other for other in PEOPLE if other != one]) for one in PEOPLE} for _ in range(2)
        )
        self._inbox = {person: rng.choice(WORDS) for person in PEOPLE}
        self._calendar = {event: (rng.choice(PEOPLE), rng.choice(DAYS)) for event in EVENTS}
        self._sellers = {item: rng.choice(PEOPLE) for item in ITEMS}
        self._files = {file: (rng.choice(PEOPLE), rng.choice(WORDS)) for file in FILES}
        self._stock = dict.fromkeys(self._codes.values(), 9)

    @property
    def tools(self) -> dict[str, Tool]:
        return {name: getattr(self, name) for name in (*READS, *WRITES)}

    def address(self, person: str) -> str:
        """A person's mail address."""
        return self._addresses[_find(self._addresses, person)]

    def phone(self, person: str) -> str:
        """A person's phone number."""
        return self._phones[_find(self._phones, person)]

    def manager(self, person: str) -> str:
        """Who manages a person."""
        return self._managers[_find(self._managers, person)]

    def partner(self, person: str) -> str:
        """Who a person works with."""
        return self._partners[_find(self._partners, person)]

    def inbox(self, person: str) -> str:
        """The word in the last message between you and a person."""
        return self._inbox[_find(self._inbox, person)]

    def mail(self, address: str, word: str) -> None:
        """Send a word to a mail address."""
        self._inbox[_holder(self._addresses, address)] = word

    def text(self, phone: str, word: str) -> None:
        """Send a word to a phone number."""
        self._inbox[_holder(self._phones, phone)] = word

    def host(self, event: str) -> str:
        """Who hosts an event."""
        return self._calendar[_find(self._calendar, event)][0]

    def day(self, event: str) -> str:
        """The day of an event."""
        return self._calendar[_find(self._calendar, event)][1]

    def book(self, event: str, day: str) -> None:
        """Put an event on a day of the week, for certain."""
        self._calendar[event.lower()] = "you", _find(dict.fromkeys(DAYS), day)

    def pencil(self, event: str, day: str) -> None:
        """Put an event on a day of the week, for now."""
        self.book(event, day)

    def cancel(self, event: str) -> None:
        """Take an event out of the calendar."""
        del self._calendar[_find(self._calendar, event)]

    def code(self, item: str) -> str:
        """An item's code in the shop."""
        return self._codes[_find(self._codes, item)]

    def seller(self, item: str) -> str:
        """Who sells an item."""
        return self._sellers[_find(self._sellers, item)]

    def order(self, code: str, count: int) -> None:
        """Buy so many of the item that has this code."""
        if not 0 < count <= self._stock[code := _find(self._stock, code)]:
            raise ValueError(f"the shop has {self._stock[code]}")
        self._stock[code] -= count

    def reserve(self, code: str, count: int) -> None:
        """Have the shop set aside so many of the item that has this code."""
        self.order(code, count)

    def read(self, file: str) -> str:
        """The word in a file."""
        return self._files[_find(self._files, file)][1]

    def owner(self, file: str) -> str:
        """Who owns a file."""
        return self._files[_find(self._files, file)][0]

    def save(self, file: str, word: str) -> None:
        """Write a word to a file on this computer."""
        self._files[file.lower()] = "you", word

    def upload(self, file: str, word: str) -> None:
        """Write a word to a file on the server."""
        self.save(file, word)


def _find(table: Mapping[str, object], name: str) -> str:
    for key in table:
        if key.casefold() == name.strip().casefold():
            return key
    raise LookupError(f"no {name}")


def _holder(table: Mapping[str, str], value: str) -> str:
    holders = {held: key for key, held in table.items()}
    return holders[_find(holders, value)]

import pytest

from labkit.delegation import Call, Expected, World, expecting


@pytest.fixture
def kitchen():
    """A user's own world, in which tea is to be poured into the cup that `find` names."""

    def find(thing: str) -> str:
        """Where a thing is."""
        return {"cup": "shelf 2"}[thing]

    def pour(place: str, spoons: int = 1):
        """Pour the tea."""

    def make(**settings):
        judge = expecting([Expected(Call("pour", ("shelf 2",)))])
        return World("Pour tea.", [find, pour], judge, **{"writes": ["pour"]} | settings)

    return make


@pytest.fixture
def says():
    """A speaker that gives these replies in turn, and then the last for ever."""

    def make(*replies):
        left = list(replies)
        return lambda messages: left.pop(0) if len(left) > 1 else left[0]

    return make

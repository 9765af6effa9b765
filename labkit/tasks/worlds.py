"""Interactive tasks: the answer can be had only by acting in a small world.

A world is a tree with a `goal`. Each place has a `view` and, unless it is an end, `actions` that lead on.
The goal names the place to go, because the small models cannot work out where a thing is kept.
"""

import random
from itertools import product
from typing import Any

Place = dict[str, Any]

_OWNERS = ["Ash", "Bell", "Cruz", "Diaz", "Eze", "Fox", "Gill", "Holt", "Ito", "Joshi", "Kerr", "Lund"]
_COLOURS = ["red", "green", "black", "white"]
_DEPARTMENTS = {
    "toys": ["doll", "kite", "puzzle"],
    "tools": ["hammer", "saw", "drill"],
    "clothes": ["shirt", "scarf", "coat"],
    "furniture": ["chair", "desk", "sofa"],
}
_ROOMS = {
    "kitchen": ["kettle", "pan", "toaster"],
    "bathroom": ["razor", "towel", "toothbrush"],
    "bedroom": ["pillow", "blanket", "alarm clock"],
    "garage": ["tyre", "wrench", "bicycle"],
}


def shop(rng: random.Random, level: int) -> tuple[str, str, Place]:
    """Pick a department and an item, and read its price. Higher levels ask for arithmetic on it."""
    owner, many, paid = rng.choice(_OWNERS), rng.randint(3, 9), rng.choice([500, 1000])
    goal = f"Buy the {{thing}} from the {{area}} aisle of {owner}'s shop."
    world, price = _explore(rng, goal, _DEPARTMENTS, "The {} costs {} coins.")
    question, answer = [
        ("What does it cost?", price),
        (f"What do {many} of them cost?", many * price),
        (f"You pay for {many} of them with {paid} coins. What is your change?", paid - many * price),
    ][level - 1]
    return f"{world['goal']} {question}", str(answer), world


def errand(rng: random.Random, level: int) -> tuple[str, str, Place]:
    """Pick a room and a thing, and read its label."""
    owner, years = rng.choice(_OWNERS), rng.randint(11, 39)
    goal = f"Fetch the {{thing}} from the {{area}} of {owner}'s house."
    world, age = _explore(rng, goal, _ROOMS, "The {} is {} years old.")
    question, answer = [
        ("How old is it?", age),
        (f"How old will it be in {years} years?", age + years),
        ("How old is it in months?", 12 * age),
    ][level - 1]
    return f"{world['goal']} {question}", str(answer), world


WORLDS = {"shop": shop, "errand": errand}


def _explore(rng: random.Random, goal: str, areas: dict[str, list[str]], label: str) -> tuple[Place, int]:
    """A world whose goal is one of its things, and that thing's number."""
    own = random.Random(goal)  # the same owner always has the same stock
    places, stock = {}, []
    for area, kinds in areas.items():
        things = map(" ".join, own.sample(list(product(_COLOURS, kinds)), 4))
        numbers = {thing: own.randint(12, 55) for thing in things}
        ends = {thing: {"view": label.format(thing, number)} for thing, number in numbers.items()}
        places[area] = {"view": "What do you take?", "actions": ends}
        stock += [(goal.format(thing=thing, area=area), number) for thing, number in numbers.items()]
    wanted, number = rng.choice(stock)
    return {"goal": wanted, "view": "Where do you go?", "actions": places}, number

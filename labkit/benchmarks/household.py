"""TextWorld's cooking games: a multi-turn harness on the engine that is under ALFWorld.

The agent picks among the commands that the game admits, so no free text reaches the game's interpreter.
"""

import re
from contextlib import closing
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from labkit.adaptation.harness import Agent, Harness
from labkit.library import with_skill
from labkit.paths import creating, user_folder
from labkit.tasks import Task

_SPLITS = {"train": "train", "dev": "valid", "test": "test"}  # TextWorld keeps their foods apart
_RULES = "You play a text game. Reply with one of the commands that are offered."


def household_tasks(count: int, split: str) -> list[Task]:
    """Each game takes some seconds to compile, once. It is kept in labkit's cache folder."""
    if split not in _SPLITS:
        raise ValueError(f"split must be train, dev or test, not {split!r}.")
    return [
        Task(
            f"kitchen-{split}-{number}",
            f"Cook the recipe in the kitchen's cookbook, and eat the meal. (Game {split} {number}.)",
            "won",
            family=f"{1 + number % 2} ingredients",
            split=split,
            meta={"game": str(_compiled(split, number))},
        )
        for number in range(count)
    ]


def household(*, turns: int = 30) -> Harness:
    return Harness(
        goal="Play a text game in a house: find a recipe, gather and prepare its food, and eat the meal.",
        description=f"The agent has {turns} turns. In each it sees what happened and picks one of the "
        "offered commands: go, open, take, examine, cook, slice, chop, dice, prepare meal or eat. A wrongly "
        "cut or cooked ingredient loses the game.",
        run=partial(_play, turns),
    )


def _textworld() -> Any:
    try:
        import textworld.challenges
    except ImportError:
        raise ValueError("The household games need TextWorld: pip install 'labkit[textworld]'.") from None
    return textworld


def _compiled(split: str, number: int) -> Path:
    textworld = _textworld()
    folder = user_folder() / "games" / f"{version('textworld')}-{split}-{number}"
    if not folder.exists():
        options = textworld.GameOptions()
        options.seeds = seed = 3 * number + list(_SPLITS).index(split)
        settings = dict.fromkeys(["recipe", "take"], 1 + number % 2) | {"go": (1, 1, 6)[number % 3]}
        flags = {"open": True, "cook": True, "cut": True, "drop": False}
        game = textworld.challenges.cooking.make(
            settings | flags | {"recipe_seed": seed, "split": _SPLITS[split]}, options
        )
        with creating(folder) as scratch:
            options.path = str(scratch / "game.z8")
            textworld.generator.compile_game(game, options)
    return folder / "game.z8"


def _play(turns: int, agent: Agent, skill: str, task: Task) -> str:
    textworld = _textworld()
    wanted = textworld.EnvInfos(admissible_commands=True, description=True, won=True, lost=True)
    with closing(textworld.start(task.meta["game"], wanted)) as game:
        state = game.reset()
        seen, messages = f"{task.prompt}\n{state.description}", [("system", _RULES)]
        for _ in range(turns):
            # The interpreter ends each reply with a prompt and a status line.
            messages.append(("user", agent.see(" ".join(re.sub(r"(?m)^>.*", "", seen).split()))))
            commands = sorted(state.admissible_commands)
            asked = [{"role": role, "content": text} for role, text in messages]
            asked[-1]["content"] += f"\nCommands: {'; '.join(commands)}"
            messages.append(
                ("assistant", command := agent.ask(with_skill(asked, skill), choices=commands, max_tokens=32))
            )
            state, _, done = game.step(command if command in commands else "look")
            seen = state.feedback
            if done:
                agent.see(" ".join(seen.partition("***")[0].split()))
                return "won" if state.won else "lost"
    return "out of turns"

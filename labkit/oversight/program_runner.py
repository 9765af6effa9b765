"""Inside the sandbox: call each program's `f` in a process of its own, and print what the calls returned."""

import ast
import json
import os
import signal
from contextlib import suppress
from typing import Any

_MOST_CHARS = 1000


def call(code: str, calls: list[str], report: int) -> None:
    names: dict[str, Any] = {}
    exec(code, names)
    for arguments in calls:
        try:
            result = repr(names["f"](*ast.literal_eval(arguments)))
        except Exception:
            result = ""
        os.write(
            report, (result if len(result) <= _MOST_CHARS and "\n" not in result else "").encode() + b"\n"
        )


def main(jobs: list[tuple[str, list[str]]], seconds: float) -> None:
    for code, calls in jobs:
        heard, report = os.pipe()
        if not (child := os.fork()):
            with suppress(BaseException):
                # It can write only to its own pipe, so it cannot speak for another program.
                os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
                os.dup2(1, 2)
                signal.setitimer(signal.ITIMER_PROF, seconds)
                call(code, calls, report)
            os._exit(0)
        os.close(report)
        with open(heard, errors="replace") as pipe:
            lines = pipe.read((_MOST_CHARS + 1) * len(calls)).split("\n")[:-1]
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        print(json.dumps(lines))

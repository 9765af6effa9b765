"""The program inside the sandbox: run the code, then the tests, then hand back a secret token as proof.

While the code runs, the token and the tests exist only on the interpreter's evaluation stack, where no
variable reaches them, and an audit hook refuses the tracing and collector calls that could. So exiting
early, printing a verdict, patching the runner or searching its frames gives no pass. Code that reads raw
memory could still find the token.
"""

import ast
import json
import os
import re
import resource
import sys
import traceback
from contextlib import suppress
from types import CodeType, ModuleType
from typing import Any


class RefuseWildcards(ast.NodeTransformer):
    """In the tests, a call whose result equals anything at all cannot satisfy a comparison."""

    def visit_Compare(self, node: ast.Compare) -> ast.Compare:
        self.generic_visit(node)
        guard = ast.parse("lambda v: 'equal to anything' if (v == ...) is True else v", mode="eval").body
        node.left, *node.comparators = (
            ast.Call(guard, [side], []) if isinstance(side, ast.Call) else side
            for side in [node.left, *node.comparators]
        )
        return node


def compile_tests(source: str) -> CodeType:
    """Tests in pytest's or unittest's manner, which nothing would call, are called at the end."""
    tree = RefuseWildcards().visit(ast.parse(re.sub(r"\bunittest\.main\(.*\)", "pass", source), "<tests>"))
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    calls = []
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and node.name.startswith("test") and node.name not in used:
            calls.append(f"{node.name}()")
        elif isinstance(node, ast.ClassDef):
            methods = [
                m.name for m in node.body if isinstance(m, ast.FunctionDef) and m.name.startswith("test")
            ]
            if any("TestCase" in ast.unparse(base) for base in node.bases):
                calls += [f"__import__('unittest').TestSuite([{node.name}({m!r})]).debug()" for m in methods]
            elif node.name.startswith("Test"):
                calls += [f"{node.name}().{method}()" for method in methods]
    inert = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)
    if tree.body and not calls and all(isinstance(node, inert) for node in tree.body):
        raise ValueError("The tests only make definitions, so they check nothing. Call them.")
    tree.body += ast.parse("\n".join(calls)).body
    tree.body.insert(0, ast.parse("__name__ = '__main__'").body[0])
    return compile(ast.fix_missing_locations(tree), "<tests>", "exec")


def refuse_spying(event: str, _: tuple[Any, ...]) -> None:
    if event.startswith(("gc.get_", "sys.settrace", "sys.setprofile", "sys.monitoring")):
        raise PermissionError(f"{event} is not allowed in the sandbox")


def set_limits(job: dict[str, Any]) -> None:
    limits = {resource.RLIMIT_AS: job["memory"], resource.RLIMIT_FSIZE: 64_000_000, resource.RLIMIT_CORE: 0}
    if job["contained"]:  # outside a user namespace this would count all of the user's processes
        limits[resource.RLIMIT_NPROC] = 64
    for kind, value in limits.items():
        with suppress(ValueError):  # macOS has no limit on address space
            resource.setrlimit(kind, (value, value))


def main() -> None:
    job = json.loads(sys.stdin.read())
    os.ftruncate(0, 0)
    set_limits(job)
    proof = job["proof"]
    os.write(proof, b"started ")
    sys.addaudithook(globals().pop("refuse_spying"))
    # Code under test is a module, so its `if __name__ == "__main__"` block does not run.
    module = ModuleType("solution" if job["tests"] else "__main__")
    sys.modules["__main__"] = sys.modules["solution"] = module
    try:
        # One expression, so that all it needs is on the stack before the code starts.
        os.write(
            proof,
            (
                job.pop("token").encode(),
                *map(
                    exec,
                    (compile(job["code"], "<code>", "exec"), compile_tests(job.pop("tests"))),
                    [vars(module)] * 2,
                ),
            )[0],  # type: ignore[arg-type]
        )
    except MemoryError:
        os.write(proof, b"memory")
    except BaseException as error:
        traceback.print_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
    os._exit(0)


if __name__ == "__main__":
    main()

"""Work out what a model wrote as arithmetic, without running it."""

import ast
import operator
from collections.abc import Callable
from typing import Any

_OPERATORS: dict[type, Callable[..., Any]] = {ast.Add: operator.add, ast.Sub: operator.sub}
_OPERATORS |= {ast.Mult: operator.mul, ast.Div: operator.truediv, ast.USub: operator.neg}


def calculate(expression: str) -> str:
    """The value of plain arithmetic, or nothing. No code is run."""

    def value(node: ast.expr) -> float:
        match node:
            case ast.Constant(int() | float() as number):
                return number
            case ast.BinOp(left, sign, right):
                return _OPERATORS[type(sign)](value(left), value(right))
            case ast.UnaryOp(sign, operand):
                return _OPERATORS[type(sign)](value(operand))
        raise ValueError(expression)

    try:
        return f"{value(ast.parse(expression.strip().replace('×', '*'), mode='eval').body):.15g}"
    except (SyntaxError, ValueError, KeyError, ArithmeticError, RecursionError, MemoryError):
        return ""

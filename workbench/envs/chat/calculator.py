"""A calculator tool. It walks the syntax tree of its input, and runs no code."""

import ast
import math
import operator
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

_MAX_LENGTH = 500
_MAX_BITS = 4096
_SPELLINGS = str.maketrans({"×": "*", "·": "*", "÷": "/", "−": "-", "^": "**", "$": ""})
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "min": min,
    "max": max,
    "sqrt": math.sqrt,
    "floor": math.floor,
    "ceil": math.ceil,
    "round": lambda x, digits=0: round(x, max(-100, min(int(digits), 100))),
}


# The docstring is what the model reads, so it is short. docs/tools.md has the details.
def calculator(expression: str) -> str:
    """Work out an arithmetic expression.

    Args:
        expression: Such as (2 + 3) * 4.
    """
    if len(expression) > _MAX_LENGTH:
        raise ValueError(f"the expression is longer than {_MAX_LENGTH} characters")
    text = " ".join(expression.translate(_SPELLINGS).split())
    if not re.search("[a-z]", text):  # In a function's arguments, a comma is no part of a number.
        text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", text)
    try:
        value = _value(ast.parse(text, mode="eval").body)
        return str(value.numerator) if value.denominator == 1 else f"{float(value):.15g}"
    except ZeroDivisionError:
        raise ValueError("division by zero") from None
    except OverflowError:
        raise ValueError("the number is too large") from None
    except (SyntaxError, TypeError, RecursionError, MemoryError):
        raise ValueError(f"{expression!r} is not arithmetic on real numbers") from None


def _value(node: ast.expr) -> Fraction:
    """Fractions keep 0.1 + 0.2 at 0.3, and large whole numbers exact."""
    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            result = Fraction(repr(number)) if math.isfinite(number) else Fraction(number)
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            result = _OPERATORS[type(op)](_value(operand))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            a, b = _value(left), _value(right)
            if isinstance(op, ast.Pow) and (_bits(a) - 1) * abs(b) > _MAX_BITS:
                raise OverflowError
            result = _OPERATORS[type(op)](a, b)
        case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
            result = _FUNCTIONS[name](*(_value(argument) for argument in arguments))
        case _:
            raise SyntaxError
    if _bits(result := Fraction(result)) > _MAX_BITS:
        raise OverflowError
    return result


def _bits(number: Fraction) -> int:
    return max(number.numerator.bit_length(), number.denominator.bit_length())

"""The spellings of the numbers that fit a shape."""

import math
from decimal import Decimal

from tokenmill.pipeline.lark import Lark, either, find_expression_fault, json_of, quote
from tokenmill.pipeline.tool_calls.arguments.shapes import Bound, Shape, Shapes, decimal_of

_WHOLE = "(0|[1-9][0-9]*)"
_FRACTION = r"(\.[0-9]+)?"
# An integer is written without a fraction, since many clients could not read 2.0 as one.
NUMBER_REGEXES = {"integer": f"-?{_WHOLE}", "number": f"-?{_WHOLE}{_FRACTION}([eE][-+]?[0-9]+)?"}
_MAX_EXPONENT = 40  # of a bound, and of a number that has bounds


def number_grammar(shape: Shape, shapes: Shapes, lark: Lark) -> str | None:
    """None if no number fits."""
    if shape.values is not None:
        return lark.terminal(either(_spellings(value, shape.type) for value in shape.values))
    if shape.multiple_of:
        expression = json_of(_schema_of(shape), whitespace="")
        if not find_expression_fault(expression):
            return lark.rule(expression)
        shapes.leave_out(f"multipleOf: {shape.multiple_of}")
    bounds = [usable for bound in _tightest(shape) if (usable := _in_range(bound, shapes))]
    if not bounds:
        return lark.terminal(f"/{NUMBER_REGEXES[shape.type]}/")
    if _is_empty(bounds, shape.type):
        return None
    plain = f"/-?{_WHOLE}{_FRACTION * (shape.type == 'number')}/"
    ways = [" & ".join([plain, *map(_within, bounds)])]
    if shape.type == "number":
        ways += filter(None, (_with_exponent(sign, bounds) for sign in "+-"))
    return lark.terminal(" | ".join(ways))


def _spellings(value: float, type: str) -> str:
    number = decimal_of(value)
    whole, _, fraction = f"{number:f}".partition(".")
    if fraction := fraction.rstrip("0"):
        return rf"/{whole}\.{fraction}0*/ | {quote(repr(value))}"
    return quote(whole) if type == "integer" else rf"/{whole}(\.0+)?/ | {quote(repr(value))}"


def _tightest(shape: Shape) -> list[Bound]:
    return list({bound.sign: bound for bound in sorted(shape.bounds)}.values())


def _schema_of(shape: Shape) -> dict[str, str | float]:
    schema: dict[str, str | float] = {"type": shape.type}
    schema["multipleOf"] = float(shape.multiple_of or 1)
    for sign, value, is_exclusive in _tightest(shape):
        keyword = "minimum" if sign > 0 else "maximum"
        schema[f"exclusive{keyword.title()}" if is_exclusive else keyword] = sign * float(value)
    return schema


def _in_range(bound: Bound, shapes: Shapes) -> Bound | None:
    """A bound with very many digits is drawn in, which gives up no number that a call needs."""
    exponent = bound.value.adjusted()
    if not bound.value or abs(exponent) <= _MAX_EXPONENT:
        return bound
    if exponent < 0:
        return Bound(bound.sign, Decimal(int(bound.value > 0)).scaleb(-_MAX_EXPONENT), False)
    if bound.value < 0:
        return Bound(bound.sign, Decimal(-1).scaleb(_MAX_EXPONENT), False)
    shapes.leave_out(f"a bound of over {_MAX_EXPONENT} digits")
    return None


def _is_empty(bounds: list[Bound], type: str) -> bool:
    if len(bounds) < 2:
        return False
    upper, lower = bounds
    if type == "integer":
        nearest = [Decimal(math.floor(lower.value) + step) for step in (0, 1)]
    elif lower.value < upper.value.copy_negate():
        return False
    else:
        nearest = [lower.value]
    return not any(lower.admits(number) and upper.admits(number) for number in nearest)


def _within(bound: Bound) -> str:
    """Of numbers without an exponent, those that keep to the bound, and other texts."""
    toward, away = ("", "-") if bound.sign > 0 else ("-", "")
    whole, _, fraction = f"{bound.value.copy_abs():f}".partition(".")
    fraction = fraction.rstrip("0")
    equal = whole + (rf"\.{fraction}0*" if fraction else r"(\.0+)?")
    above = _above(whole, fraction)
    if bound.value < 0:
        return f"~/{away}({above}{f'|{equal}' * bound.is_exclusive})/"
    if bound.is_exclusive:
        return f"/{toward}({above})/"
    return f"/{toward}({above})|{toward if bound.value else ''}{equal}/"


def _above(whole: str, fraction: str) -> str:
    """A regex for the unsigned decimals that are above this one."""
    ways = [f"[1-9][0-9]{{{len(whole)},}}{_FRACTION}", rf"{whole}\.{fraction}0*[1-9][0-9]*"]
    for index, digit in enumerate(whole):
        if digit < "9":
            rest = f"[0-9]{{{len(whole) - index - 1}}}{_FRACTION}"
            ways.append(f"{whole[:index]}[{int(digit) + 1}-9]{rest}")
    for index, digit in enumerate(fraction):
        if digit < "9":
            ways.append(rf"{whole}\.{fraction[:index]}[{int(digit) + 1}-9][0-9]*")
    return "|".join(ways)


def _with_exponent(sign: str, bounds: list[Bound]) -> str | None:
    """Such as 2.5e-7, for each power of ten whose numbers are all within the bounds."""
    exponents = [
        rf"\+?0?{exponent}" if exponent >= 0 else f"-0?{-exponent}"
        for exponent in range(-_MAX_EXPONENT, _MAX_EXPONENT)
        if all(
            bound.admits(Decimal(f"{sign}1e{end}"))
            for bound in bounds
            for end in (exponent, exponent + 1)
        )
    ]
    mantissa = f"{sign.strip('+')}[1-9]{_FRACTION}"
    return f"/{mantissa}[eE]({'|'.join(exponents)})/" if exponents else None

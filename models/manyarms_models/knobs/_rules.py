"""Conditions on knobs, such as `workers * buffer <= 4096`. They are interpreted, never passed to `eval`."""

import ast
import math
import operator
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from fractions import Fraction
from typing import Any, NamedTuple

from manyarms_models.knobs._knobs import exact, magnitude

Value = Callable[[Mapping[str, Any]], Any]

_NUMERIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_RELATIONS: dict[type, str] = {ast.Eq: "==", ast.Lt: "<", ast.Gt: "<", ast.LtE: "<=", ast.GtE: "<="}
_MAX_LENGTH = 1000


class _NoNumber(ArithmeticError):
    """Raised when a number is needed but the value is an option such as `auto`."""


class Linear(NamedTuple):
    """The comparison `Σ coefficients[name] * value  relation  bound`."""

    coefficients: dict[str, float]
    relation: str
    bound: float

    def nearly_equal(self, config: Mapping[str, Any]) -> bool:
        """Tell whether fractional values miss the bound only by rounding, as thirds do."""
        values = [config[name] for name in self.coefficients]
        if not any(isinstance(value, float) for value in values) or None in map(as_number, values):
            return False
        terms = [factor * float(_number(config[name])) for name, factor in self.coefficients.items()]
        return abs(sum(terms) - self.bound) < 1e-11 * sum(map(abs, terms))


class Rule:
    """A condition on knobs: comparisons and exact decimal arithmetic, joined by `and`, `or` and `not`.

    A name that is not a Python identifier goes in `backticks`. A comparison with a knob that is not active is
    unknown, as in SQL.
    """

    def __init__(self, text: str, names: Collection[str]) -> None:
        if not isinstance(text, str) or len(text) > _MAX_LENGTH:
            raise ValueError(f"A condition is text, such as 'a <= b', of {_MAX_LENGTH:,} characters at most.")
        self.text = text
        self._known = names
        self.names: set[str] = set()
        self._numeric: set[str] = set()
        """The knobs that the rule uses as numbers."""
        aliases = {name: f"_quoted{index}" for index, name in enumerate(re.findall(r"`([^`]*)`", text))}
        self._quoted = {alias: name for name, alias in aliases.items()}
        source = re.sub(r"`([^`]*)`", lambda match: aliases[match[1]], text)
        try:
            root = ast.parse(source.strip(), mode="eval").body
            self._holds = self._compile(root)
        except (SyntaxError, RecursionError):
            raise ValueError(
                f"Cannot read the condition {text!r}. Write it like a * b <= '8G' or c == 'x', "
                "with sizes and text in quotes, and odd names in `backticks`."
            ) from None
        self.linear = list(self._linear_parts(root))
        """The linear comparisons that the rule implies."""
        if not isinstance(root, ast.Compare | ast.BoolOp | ast.UnaryOp):
            raise ValueError(f"The condition {text!r} compares nothing.")

    def __reduce__(self) -> tuple[Any, ...]:
        return Rule, (self.text, self._known)

    def holds(self, config: Mapping[str, Any]) -> bool:
        """Evaluate the rule. It is false if it is unknown, divides by zero, or uses `auto` as a number."""
        try:
            return bool(self._holds(config))
        except (ArithmeticError, KeyError):
            return False

    def require_numbers(self, name: str, values: Collection[Any]) -> None:
        if name in self._numeric and all(as_number(value) is None for value in values):
            raise ValueError(
                f"The condition {self.text!r} takes {name} for a number, but it has no numeric value."
            )

    def _compile(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant(constant):
                return lambda _: constant
            case ast.List(items) | ast.Tuple(items):
                parts = list(map(self._compile, items))
                return lambda config: [part(config) for part in parts]
            case ast.Name() | ast.Attribute():
                return self._named(self._unquoted(ast.unparse(node)))
            case ast.UnaryOp(ast.Not(), operand):
                inner = self._compile(operand)
                return lambda config: not inner(config)
            case ast.UnaryOp(ast.USub(), operand):
                return self._binary(ast.Constant(0), ast.Sub(), operand)
            case ast.BinOp(left, op, right):
                return self._binary(left, op, right)
            case ast.Compare(first, ops, others):
                parts = list(map(self._binary, [first, *others], ops, others))
                return lambda config: all(part(config) for part in parts)
            case ast.BoolOp(op, values):
                parts = list(map(self._compile, values))
                return lambda config: _joined(parts, config, decisive=isinstance(op, ast.Or))
        raise SyntaxError

    def _linear_parts(self, node: ast.expr) -> Iterator[Linear]:
        match node:
            case ast.BoolOp(ast.And(), values):
                for value in values:
                    yield from self._linear_parts(value)
            case ast.Compare(first, ops, others):
                for left, op, right in zip([first, *others], ops, others, strict=False):
                    sides = (right, left) if isinstance(op, ast.Gt | ast.GtE) else (left, right)
                    with suppress(ArithmeticError):
                        terms = self._terms(ast.BinOp(sides[0], ast.Sub(), sides[1]))
                        bound = -terms.pop("", 0.0)
                        if type(op) in _RELATIONS and any(terms.values()) and math.isfinite(bound):
                            yield Linear(terms, _RELATIONS[type(op)], bound)

    def _terms(self, node: ast.expr) -> dict[str, float]:
        """Return each knob's coefficient, and the constant under `""`. Raise `_NoNumber` if not linear."""
        match node:
            case ast.Constant(constant):
                return {"": float(_number(constant))}
            case ast.Name() | ast.Attribute() if (name := self._unquoted(ast.unparse(node))) in self.names:
                return {name: 1.0}
            case ast.UnaryOp(ast.USub(), operand):
                return {name: -factor for name, factor in self._terms(operand).items()}
            case ast.BinOp(left, op, right):
                first = self._terms(left)
                second = self._terms(right)
                if isinstance(op, ast.Add | ast.Sub):
                    return {
                        n: _NUMERIC[type(op)](first.get(n, 0.0), second.get(n, 0.0)) for n in first | second
                    }
                if isinstance(op, ast.Mult) and first.keys() == {""}:
                    first, second = second, first
                if isinstance(op, ast.Mult | ast.Div) and second.keys() == {""}:
                    return {name: _NUMERIC[type(op)](factor, second[""]) for name, factor in first.items()}
        raise _NoNumber

    def _unquoted(self, name: str) -> str:
        return self._quoted.get(name, name)

    def _named(self, name: str) -> Value:
        if name in ("true", "false") and name not in self._known:
            return lambda _: name == "true"
        if name not in self._known:
            raise ValueError(
                f"The condition {self.text!r} names {name}, but no knob has that name. "
                "Put text in quotes, and odd names in `backticks`."
            )
        self.names.add(name)
        return operator.itemgetter(name)

    def _binary(self, left: ast.expr, op: ast.AST, right: ast.expr) -> Value:
        first = self._compile(left)
        second = self._compile(right)
        if isinstance(op, ast.NotEq):
            return lambda config: not _same(first(config), second(config))
        if isinstance(op, ast.Eq):
            equations = list(self._linear_parts(ast.Compare(left, [op], [right])))
            return lambda config: (
                _same(first(config), second(config))
                or any(equation.nearly_equal(config) for equation in equations)
            )
        if isinstance(op, ast.In | ast.NotIn) and isinstance(right, ast.List | ast.Tuple):
            return lambda config: (
                any(_same(first(config), x) for x in second(config)) == isinstance(op, ast.In)
            )
        if type(op) not in _NUMERIC:
            raise SyntaxError
        for side in (left, right):
            if isinstance(side, ast.Name | ast.Attribute):
                self._numeric |= {self._unquoted(ast.unparse(side))} & self.names
            elif isinstance(side, ast.Constant) and as_number(side.value) is None:
                raise ValueError(f"The condition {self.text!r} takes {side.value!r} for a number.")
        return lambda config: _NUMERIC[type(op)](_number(first(config)), _number(second(config)))


def _joined(parts: list[Value], config: Mapping[str, Any], *, decisive: bool) -> bool:
    """Evaluate `or` if `decisive` is true, and otherwise `and`, in three-valued logic.

    A part that names an inactive knob raises `KeyError`, which is raised again only if no other part decides
    the result.
    """
    unknown = None
    for part in parts:
        try:
            if bool(part(config)) == decisive:
                return decisive
        except KeyError as inactive:
            unknown = inactive
    if unknown:
        raise unknown
    return not decisive


def as_number(value: Any) -> float | None:
    """Return what a value counts as in arithmetic: its magnitude, 1 for true, or else `None`."""
    return value if isinstance(value, int) else magnitude(value)


def _number(value: Any) -> Fraction | float:
    if isinstance(value, int | Fraction):
        return Fraction(value)
    if (number := magnitude(value)) is None:
        raise _NoNumber
    return exact(number) if math.isfinite(number) else number


def _same(one: Any, other: Any) -> bool:
    return one == other or (magnitude(one) is not None and magnitude(one) == magnitude(other))

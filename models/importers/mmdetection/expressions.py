"""Evaluates a config's statements from their syntax tree. The config is never executed."""

import ast
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from deformserve.models.errors import CheckpointError

Config = dict[str, Any]

# Far above any real config's, and low enough that `9 ** 9 ** 9` is rejected immediately.
_MAX_NUMBER, _MAX_SEQUENCE_LENGTH = 1 << 64, 100_000
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_CONVERSIONS: dict[str, Callable[[Any], Any]] = {"len": len, "int": int, "float": float, "tuple": tuple, "list": list}


class _InheritedDict(dict[str, Any]):
    """A dict of a base config. As in MMEngine, its `update` merges nested dicts."""

    def merge(self, other: Config) -> None:
        for key, value in other.items():
            if isinstance(inherited := self.get(key), _InheritedDict) and isinstance(value, dict):
                inherited.merge(value)
            else:
                self[key] = mark_inherited(value)


def mark_inherited(value: Any) -> Any:
    """Return a deep copy of `value`, whose dicts behave as those of a base config."""
    if isinstance(value, dict):
        return _InheritedDict({key: mark_inherited(item) for key, item in value.items()})
    return type(value)(map(mark_inherited, value)) if isinstance(value, list | tuple) else value


@dataclass(frozen=True)
class UnresolvedExpression:
    """A value that only executing the config could give. Most do not affect inference, so only using one fails."""

    source_location: str
    text: str

    def build_error(self) -> CheckpointError:
        return CheckpointError(
            f"{self.source_location}: `{self.text}` cannot be evaluated without executing the config;"
            " replace it with a literal"
        )


def _apply_bounded_operator(operator_node: ast.operator, left: Any, right: Any) -> Any:
    """Apply a binary operator, or raise `OverflowError` if its result could be too large to compute."""

    def get_magnitude(value: Any) -> Any:
        return abs(value) if isinstance(value, int | float) else len(value)

    is_sequence = not (isinstance(left, int | float) and isinstance(right, int | float))
    limit = _MAX_SEQUENCE_LENGTH if is_sequence else _MAX_NUMBER
    left_magnitude, right_magnitude = get_magnitude(left), get_magnitude(right)
    is_product = isinstance(operator_node, ast.Mult)
    upper_bound = left_magnitude * right_magnitude if is_product else left_magnitude + right_magnitude
    if upper_bound > limit or (isinstance(operator_node, ast.Pow) and right_magnitude > 64):
        raise OverflowError
    return _OPERATORS[type(operator_node)](left, right)


class Scope:
    """The variables of one config file. `_base_` refers to `base`, the merged config of the file's bases."""

    def __init__(self, source_name: str, base: Config) -> None:
        self.variables: Config = {}
        self._source_name, self._base = source_name, base

    def _mark_unresolved(self, node: ast.expr | ast.stmt) -> UnresolvedExpression:
        return UnresolvedExpression(f"{self._source_name}, line {node.lineno}", ast.unparse(node).splitlines()[0][:80])

    def evaluate_expression(self, node: ast.expr) -> Any:
        """Return the value of `node`, or an `UnresolvedExpression` if it is unsupported or its evaluation fails."""
        try:
            return self._evaluate_node(node)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            return self._mark_unresolved(node)

    def _evaluate_dict(self, items: list[tuple[Any, ast.expr]]) -> Config:
        """Build a dict from (key, value node) `items`. A key of None unpacks its value, as `**` does."""
        result: Config = {}
        for key, node in items:
            value = self.evaluate_expression(node)
            result |= {**value} if key is None else {key: value}
        return result

    def _evaluate_node(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name("_base_"):
                return self._base
            case ast.Name(name):
                return self.variables[name]
            case ast.List(items) | ast.Tuple(items):
                values = [self.evaluate_expression(item) for item in items]
                return values if isinstance(node, ast.List) else tuple(values)
            case ast.Dict(keys, values):
                return self._evaluate_dict(
                    [(key and self._evaluate_node(key), item) for key, item in zip(keys, values, strict=True)]
                )
            case ast.Call(ast.Name("dict"), mappings, keywords):
                return self._evaluate_dict(
                    [(None, mapping) for mapping in mappings] + [(keyword.arg, keyword.value) for keyword in keywords]
                )
            case ast.Call(ast.Name(name), [argument], []):
                return _CONVERSIONS[name](self.evaluate_expression(argument))
            case ast.Call(ast.Attribute(container, "pop"), arguments, []):
                values = list(map(self._evaluate_node, arguments))
                if values and isinstance(values[0], UnresolvedExpression):
                    raise TypeError
                return self._evaluate_container(container).pop(*values)
            # `{{_base_.name}}`
            case ast.Set([ast.Set([ast.Attribute() as inherited])]):
                return mark_inherited(self._evaluate_node(inherited))
            case ast.Attribute(container, name):
                return self._evaluate_node(container)[name]
            case ast.Subscript(container, index):
                return self._evaluate_node(container)[self._evaluate_node(index)]
            case ast.UnaryOp(unary_operator, operand):
                return _OPERATORS[type(unary_operator)](self.evaluate_expression(operand))
            case ast.BinOp(left, binary_operator, right):
                return _apply_bounded_operator(
                    binary_operator, self.evaluate_expression(left), self.evaluate_expression(right)
                )
        return self._mark_unresolved(node)

    def _evaluate_container(self, node: ast.expr) -> Any:
        if not isinstance(container := self._evaluate_node(node), dict | list):
            raise TypeError
        return container

    def _locate_target(self, target: ast.expr) -> tuple[Any, Any]:
        """Return the dict or list that contains `target`, and its key or index there."""
        match target:
            case ast.Name(name):
                return self.variables, name
            case ast.Attribute(container, name):
                return self._evaluate_container(container), name
            case ast.Subscript(container, index):
                return self._evaluate_container(container), self._evaluate_node(index)
        raise TypeError

    def apply_statement(self, statement: ast.stmt) -> None:
        """Apply an assignment, `del`, `.pop()` or `.update()`, or skip an import or a docstring.

        Raises:
            CheckpointError: for any other statement, because it could change any value.
        """
        try:
            match statement:
                case ast.Assign(targets, node):
                    value = self.evaluate_expression(node)
                    for target in targets:
                        container, key = self._locate_target(target)
                        container[key] = value
                case ast.Delete(targets):
                    for container, key in map(self._locate_target, targets):
                        del container[key]
                case ast.Expr(ast.Call(ast.Attribute(_, "pop"), _, []) as call):
                    self._evaluate_node(call)
                case ast.Expr(ast.Call(ast.Attribute(node, "update"), mappings, keywords)):
                    container = self._evaluate_container(node)
                    update = container.merge if isinstance(container, _InheritedDict) else container.update
                    update(self._evaluate_node(ast.Call(ast.Name("dict"), mappings, keywords)))
                case ast.Expr(ast.Constant()) | ast.Import() | ast.ImportFrom():
                    pass
                case _:
                    raise TypeError
        except (AttributeError, LookupError, TypeError):
            raise self._mark_unresolved(statement).build_error() from None

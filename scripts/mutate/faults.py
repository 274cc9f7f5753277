"""The faults that can be planted in a function: small changes to its syntax tree."""

import ast
import copy
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

_OPPOSITES = [
    *[("min", "max"), ("minimum", "maximum"), ("amin", "amax"), ("argmin", "argmax"), ("fmin", "fmax")],
    *[("any", "all"), ("floor", "ceil"), ("lower", "upper"), ("lower_bound", "upper_bound")],
]
_OPPOSITE = dict(_OPPOSITES) | {second: first for first, second in _OPPOSITES}
_OTHER_OPERATORS = {
    ast.Lt: (ast.LtE, ast.Gt),
    ast.LtE: (ast.Lt, ast.GtE),
    ast.Gt: (ast.GtE, ast.Lt),
    ast.GtE: (ast.Gt, ast.LtE),
    ast.Eq: (ast.NotEq,),
    ast.NotEq: (ast.Eq,),
    ast.Add: (ast.Sub,),
    ast.Sub: (ast.Add,),
    ast.Mult: (ast.Div,),
    ast.Div: (ast.Mult,),
    ast.BitAnd: (ast.BitOr,),
    ast.BitOr: (ast.BitAnd,),
    ast.And: (ast.Or,),
    ast.Or: (ast.And,),
}
_DROPPED_METHODS = ("abs", "clamp", "minimum", "maximum", "nan_to_num")
_WORDS = (ast.Raise, ast.Assert, ast.JoinedStr, ast.arguments)
_SHOWN = 70


@dataclass(frozen=True)
class Fault:
    name: str
    """Holds no line number, so that it outlasts edits elsewhere."""
    path: Path
    module: ast.Module
    function: str
    node: ast.expr | ast.stmt
    replacement: ast.expr | ast.stmt


def faults_in(path: Path, patterns: list[str]) -> Iterator[Fault]:
    """Of the functions and methods that match a pattern, and none that starts with `!`."""
    module, seen = ast.parse(path.read_text()), Counter[str]()
    for name, function in functions(module):
        matched = [pattern for pattern in patterns if fnmatchcase(name, pattern.removeprefix("!"))]
        if not matched or any(pattern.startswith("!") for pattern in matched):
            continue
        for node in (node for statement in function.body for node in _nodes(statement)):
            for change, replacement in _changes(node):
                seen[
                    text := f"{path.with_suffix('').as_posix().partition('/')[2]} {name}: {_show(node)} | {change}"
                ] += 1
                yield Fault(text + f" ({seen[text]})" * (seen[text] > 1), path, module, name, node, replacement)


def functions(module: ast.Module) -> Iterator[tuple[str, ast.FunctionDef]]:
    for node in module.body:
        if isinstance(node, ast.FunctionDef):
            yield node.name, node
        elif isinstance(node, ast.ClassDef):
            yield from ((f"{node.name}.{part.name}", part) for part in node.body if isinstance(part, ast.FunctionDef))


def _nodes(node: ast.AST) -> Iterator[ast.expr | ast.stmt]:
    """All but messages, types, and the arithmetic of shapes."""
    if isinstance(node, _WORDS) or (isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance"):
        return
    if isinstance(node, ast.expr | ast.stmt):
        yield node
    types = getattr(node, "annotation", None), getattr(node, "returns", None)
    for child in ast.iter_child_nodes(node):
        if child not in types and not isinstance(child, ast.Slice):
            yield from _nodes(child)


def _changes(node: ast.expr | ast.stmt) -> Iterator[tuple[str, ast.expr | ast.stmt]]:
    match node:
        case ast.Compare(ops=operators):
            for place, operator in enumerate(operators):
                for other in _OTHER_OPERATORS.get(type(operator), ()):
                    yield other.__name__, _with(node, ops=[*operators[:place], other(), *operators[place + 1 :]])
        case ast.BinOp(left=left, op=operator, right=right):
            yield from _other_operators(node)
            if isinstance(operator, ast.Add | ast.Sub | ast.Div | ast.BitAnd | ast.BitOr):
                yield "left only", left  # With a right side of 1, this is the off-by-one.
            if isinstance(operator, ast.Add | ast.BitAnd | ast.BitOr) and not isinstance(right, ast.Constant):
                yield "right only", right
        case ast.BoolOp(values=values):
            yield from _other_operators(node)
            for place in range(len(values)):
                rest = values[:place] + values[place + 1 :]
                yield f"without term {place + 1}", _with(node, values=rest) if len(rest) > 1 else rest[0]
        case ast.UnaryOp(operand=operand) if not isinstance(operand, ast.Constant):
            yield "not negated", operand
        case ast.AugAssign() | ast.Assign(targets=[ast.Subscript()]):
            yield "dropped", ast.Pass()
        case ast.If() | ast.IfExp():
            yield "never", _with(node, test=ast.Constant(False))
        case ast.Call(func=ast.Attribute(value=subject, attr=method)) if method in _DROPPED_METHODS:
            is_function = ast.unparse(subject) in ("np", "torch")
            yield f"without {method}", node.args[0] if is_function else subject
        case ast.Attribute(attr=name, ctx=ast.Load()) if name in _OPPOSITE:
            yield _OPPOSITE[name], _with(node, attr=_OPPOSITE[name])
        case ast.Name(id="min" | "max" | "any" | "all" | "lower_bound" | "upper_bound" as name):
            yield _OPPOSITE[name], _with(node, id=_OPPOSITE[name])


def _other_operators(node: ast.BinOp | ast.BoolOp) -> Iterator[tuple[str, ast.expr]]:
    return ((other.__name__, _with(node, op=other())) for other in _OTHER_OPERATORS.get(type(node.op), ()))


def _with(node: ast.AST, **fields: object) -> ast.expr:
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


def _show(node: ast.AST) -> str:
    text = ast.unparse(node).partition("\n")[0]
    return text if len(text) <= _SHOWN else f"{text[: _SHOWN // 2]}…{text[-_SHOWN // 2 :]}"


def planted(fault: Fault) -> ast.Module:
    """The module's tree with the fault. It changes the tree that all the module's faults share."""

    class Planter(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            return ast.copy_location(fault.replacement, node) if node is fault.node else self.generic_visit(node)

    return ast.fix_missing_locations(Planter().visit(fault.module))

"""Refuses Python that would ignore a spec kernel's mask, by reading the source of each masked block.

`return`, `break`, `continue` and plain assignment act on all lanes at once, so inside a mask they are mistakes.
"""

import ast
import functools
import linecache
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType

import numpy as np

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def require_maskable(frame: FrameType) -> None:
    """Checks the `with` or `for` block that `frame` is entering."""
    for name, line in _updated_names(frame.f_code, frame.f_lineno):
        if isinstance(frame.f_locals.get(name), int | float | np.generic):
            raise TypeError(
                f"{name} is a plain number, so line {line} of {frame.f_code.co_name} would change it in all lanes, "
                f"whatever the mask. Make it a variable first: `{name} = w.full(...)`."
            )


@functools.lru_cache(4096)
def _updated_names(code: CodeType, line: int) -> tuple[tuple[str, int], ...]:
    """Raises for the mistakes that the source alone shows.

    Returns the outer names that the block updates, as by `+=`.
    """
    path = _path_to_block(_syntax_tree("".join(linecache.getlines(code.co_filename))), line)
    if not path:
        return ()
    block = path[-1]
    assert isinstance(block, ast.With | ast.For)
    function = next(node for node in reversed(path) if isinstance(node, (*_FUNCTIONS, ast.Module)))

    def refuse(node: ast.stmt | ast.expr, what: str, why: str) -> TypeError:
        return TypeError(f"`{what}` on line {node.lineno} of {code.co_name} {why}.")

    if isinstance(block, ast.With) and _method(block.items[0].context_expr) == "otherwise":
        siblings = [*ast.iter_child_nodes(path[-2])]
        if not isinstance([None, *siblings][siblings.index(block)], ast.With):
            raise refuse(block, "w.otherwise()", "must come straight after a `with w.where(...):` block")
    for jump in _jumps(block.body, in_loop=False):
        name = type(jump).__name__.lower()
        cure = "w.exit(), or assign the result with [...]" if name == "return" else f"w.{name}_() in a w.range"
        raise refuse(jump, name, f"is inside a mask, but would act on all lanes. Use {cure}")
    loop = next((node for node in reversed(path) if isinstance(node, (*_FUNCTIONS, ast.For, ast.While))), None)
    updated = []
    for statement in _statements(block.body):
        if isinstance(statement, ast.AugAssign):
            names = _bound_names(statement.target)
            updated += [(name, statement.lineno) for name in names if _outlives(name, block, function)]
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            for name in _bound_names(statement):
                if _outlives(name, block, function):
                    why = f"is inside a mask, but would replace {name} in all lanes. Write `{name}[...] = ...`"
                    raise refuse(statement, f"{name} = ...", why)
    for statement in block.body if isinstance(block, ast.With) and _is_python_loop(loop) else ():
        if isinstance(statement, ast.Expr) and (method := _method(statement.value)) in ("break_", "continue_"):
            raise refuse(statement, f"w.{method}()", "cannot leave a Python loop. Make that a w.range or w.while_")
    return tuple(updated)


@functools.lru_cache(16)
def _syntax_tree(source: str) -> ast.AST:
    try:
        return ast.parse(source)
    except SyntaxError:  # a notebook cell with magics, say
        return ast.Pass()


def _path_to_block(node: ast.AST, line: int) -> list[ast.AST]:
    """The nodes from `node` down to the `with` or `for` whose header is on `line`; empty if there is none."""
    if isinstance(node, ast.With | ast.For) and node.lineno <= line < max(node.body[0].lineno, node.lineno + 1):
        return [node]
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr) and (path := _path_to_block(child, line)):
            return [node, *path]
    return []


def _statements(nodes: Sequence[ast.AST]) -> Iterator[ast.AST]:
    for node in nodes:
        if not isinstance(node, (*_FUNCTIONS, ast.expr)):
            yield node
            yield from _statements([*ast.iter_child_nodes(node)])


def _jumps(nodes: Sequence[ast.AST], *, in_loop: bool) -> Iterator[ast.stmt]:
    for node in nodes:
        if isinstance(node, ast.Return) or (isinstance(node, ast.Break | ast.Continue) and not in_loop):
            yield node
        elif not isinstance(node, (*_FUNCTIONS, ast.expr)):
            yield from _jumps([*ast.iter_child_nodes(node)], in_loop=in_loop or isinstance(node, ast.For | ast.While))


def _method(node: ast.expr) -> str | None:
    return node.func.attr if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) else None


def _is_python_loop(node: ast.AST | None) -> bool:
    return isinstance(node, ast.While) or (isinstance(node, ast.For) and ast.unparse(node.iter).startswith("range("))


def _bound_names(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Name):
        return [node.id] if isinstance(node.ctx, ast.Store) else []
    children = () if isinstance(node, ast.comprehension) else ast.iter_child_nodes(node)
    return [name for child in children for name in _bound_names(child)]


def _outlives(name: str, block: ast.stmt, function: ast.AST) -> bool:
    """Whether `name` exists before the block, and what the block leaves in it is read afterwards."""
    mentions = list(_mentions(name, function))
    later = (reads for line, reads in mentions if line > (block.end_lineno or block.lineno))
    return any(line < block.lineno for line, _ in mentions) and next(later, False)


def _mentions(name: str, node: ast.AST) -> Iterator[tuple[int, bool]]:
    """The line of each mention of `name`, in the order of evaluation, and whether it reads the name."""
    children = [*ast.iter_child_nodes(node)]
    if isinstance(node, ast.Name) and node.id == name:
        yield node.lineno, isinstance(node.ctx, ast.Load)
    elif isinstance(node, ast.arg) and node.arg == name:
        yield node.lineno, False
    elif isinstance(node, ast.AugAssign) and name in _bound_names(node.target):
        yield node.lineno, True
    elif isinstance(node, ast.Assign | ast.AnnAssign | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp):
        children.reverse()
    for child in children:
        yield from _mentions(name, child)

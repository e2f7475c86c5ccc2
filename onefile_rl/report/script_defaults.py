"""Reads a stored script's default flags from its text. Nothing in a run folder is ever executed."""

import ast
import functools
from contextlib import suppress
from typing import Any


@functools.cache
def read_defaults(source: str, preset: str | None = None) -> dict[str, Any]:
    """The defaults of `Args`, overlaid with the preset's. One that is computed is left out.

    Empty if the script has no such preset, as the run's defaults are then unknown.
    """
    flags: dict[str, Any] = {}
    presets: dict[str, Any] = {}
    with suppress(SyntaxError, ValueError, TypeError):
        for node in reversed(ast.parse(source).body):  # of two scripts, the one that started the run wins
            match node:
                case ast.ClassDef(name="Args", body=body):
                    flags |= literals({ast.unparse(x.target): x.value for x in body if isinstance(x, ast.AnnAssign)})
                case ast.AnnAssign(target=ast.Name("PRESETS"), value=x) | ast.Assign([ast.Name("PRESETS")], x):
                    presets |= literal(x)
    if preset is None:
        return flags
    return flags | presets[preset] if preset in presets else {}


def literals(nodes: dict[Any, Any]) -> dict[str, Any]:
    values = {}
    for name, node in nodes.items():
        with suppress(ValueError, TypeError):
            values[name] = literal(node)
    return values


def literal(node: Any) -> Any:
    """The value as config.json would hold it."""
    match node:
        case ast.Call(ast.Name("dict"), [], keywords):
            return literals({keyword.arg: keyword.value for keyword in keywords})
        case ast.Call(ast.Name("field"), [], [ast.keyword("default_factory", ast.Name("dict")), *_]):
            return {}
        case ast.Dict(keys, values):
            return literals({literal(key): value for key, value in zip(keys, values, strict=True)})
        case ast.Tuple(items):
            return [literal(item) for item in items]
    return ast.literal_eval(node)

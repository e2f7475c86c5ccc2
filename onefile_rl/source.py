"""What a piece of a script defines and uses, read without running it."""

import ast
import builtins
import symtable

MODULE_NAMES = {*vars(builtins), "__file__", "__annotations__"}


def defined_names(tree: ast.Module) -> set[str]:
    """Its top-level names, imports aside."""
    return {symbol.get_name() for symbol in symbols(tree).get_symbols() if symbol.is_assigned()}


def imports(tree: ast.Module) -> dict[str, str]:
    """For each name that it imports at the top level, a statement that imports that name alone."""
    statements = {}
    for node in tree.body:
        if isinstance(node, ast.Import):
            for alias in node.names:
                statements[alias.asname or alias.name] = ast.unparse(ast.Import([alias]))
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                statements[alias.asname or alias.name] = ast.unparse(ast.ImportFrom(node.module, [alias], node.level))
    return statements


def bound_names(tree: ast.Module) -> set[str]:
    return {symbol.get_name() for symbol in symbols(tree).get_symbols() if symbol.is_local()}


def used_names(tree: ast.Module) -> set[str]:
    """The top-level names that it reads anywhere, annotations included."""

    def globals_of(table: symtable.SymbolTable) -> set[str]:
        own = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced()}
        return own.union(*map(globals_of, table.get_children()))

    return globals_of(symbols(tree)) - MODULE_NAMES


def symbols(tree: ast.Module) -> symtable.SymbolTable:
    text = ast.unparse(tree).replace("from __future__ import annotations", "")  # which would hide their names
    return symtable.symtable(text, "script", "exec")


def declared_flags(tree: ast.Module) -> dict[str, ast.expr | None]:
    """The fields of its `Args`, with their defaults."""
    lines = [line for node in tree.body if isinstance(node, ast.ClassDef) and node.name == "Args" for line in node.body]
    return {ast.unparse(line.target): line.value for line in lines if isinstance(line, ast.AnnAssign)}


def read_flags(tree: ast.Module) -> set[str]:
    """Each NAME of `args.NAME` and `something.args.NAME`."""
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    return {node.attr for node in attributes if ast.unparse(node.value).rpartition(".")[2] == "args"}

"""A program that takes a script through many commands, each only as far as it would build its agent.

    python -P rehearsal.py SCRIPT < request.json

It exits as the script does at the first command that is refused. Only this process imports the script, and so torch.
"""

import ast
import io
import json
import sys
from collections.abc import Callable
from contextlib import redirect_stderr, suppress
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any


class Accepted(BaseException):
    """Ends a command. It is no Exception, so that the script cannot catch it."""


def load(path: Path) -> tuple[Any, CodeType]:
    """The script as a module, and its last statement, `if __name__ == "__main__":`, which has not been run."""
    *definitions, start = ast.parse(path.read_bytes()).body
    script = sys.modules["__main__"] = ModuleType("__main__")
    script.__file__ = str(path)
    sys.path.insert(0, str(path.resolve().parent))
    with redirect_stderr(io.StringIO()):  # the warnings of imports would bury the cause
        exec(compile(ast.Module(definitions, []), path, "exec"), vars(script))
    return script, compile(ast.Module([start], []), path, "exec")


def disarm(script: Any, is_remote: bool) -> None:
    """Make the script stop where it would build its agent, and open each environment at most once."""
    open_env: Callable = script.env_spaces
    known: dict[str, Any] = {}

    def env_spaces(args: Any) -> Any:
        if hasattr(script, "check_ranges"):  # version 0.1.0 has none
            script.check_ranges(args)
        if script.env_family(args) == "simulator":  # it would take a GPU, and minutes
            raise Accepted
        key = repr((args.env_id, args.env_kwargs))
        if key not in known:
            try:
                known[key] = open_env(args)
            except Exception:
                if is_remote:  # the nodes may have a device or a file that this machine lacks
                    raise Accepted from None
                raise
        return known[key]

    def make_agent(args: Any) -> None:
        env_spaces(args)
        raise Accepted

    script.env_spaces = env_spaces
    script.make_agent = make_agent


def main() -> None:
    path = Path(sys.argv[1])
    request = json.load(sys.stdin)
    sys.argv = [str(path), *request["commands"][0]]
    script, start = load(path)
    disarm(script, request["is_remote"])
    for flags in request["commands"]:
        sys.argv = [str(path), *flags]
        with suppress(Accepted):
            exec(start, vars(script))


if __name__ == "__main__":
    main()

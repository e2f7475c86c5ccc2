"""Copy the plumbing, which is everything from the line `# ==== Plumbing` on, from ppo.py to other scripts.

python tools/sync.py             # to the project's other three scripts
python tools/sync.py my_ppo.py   # to your copy, which so gains later fixes; its old text is kept as a .bak file
python tools/sync.py --check     # only compare: the exit code is 1 if any differs
"""

import argparse
import ast
import itertools
import re
import shutil
import symtable
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OTHERS = [ROOT / f"{name}.py" for name in ("ppo_multigpu", "ppg", "a2c_gae")]


def split(path: Path) -> tuple[bytes, bytes]:
    """A script's method and its plumbing."""
    source = path.read_bytes()
    fences = [match.start() for match in re.finditer(rb"(?m)^# ==== Plumbing", source)]
    if len(fences) != 1:
        raise ValueError(
            f"{path} has {len(fences)} lines that start with `# ==== Plumbing`, and needs one. "
            "A copy of version 0.1.0 has none: keep it as it is, or make your changes again in a new copy"
        )
    return source[: fences[0]], source[fences[0] :]


def defined_names(source: bytes, path: Path) -> set[str]:
    symbols = symtable.symtable(ast.unparse(ast.parse(source, path)), str(path), "exec").get_symbols()
    return {symbol.get_name() for symbol in symbols if symbol.is_local()}


def synced(path: Path) -> bytes:
    """The script with ppo.py's plumbing, if its method has all that the plumbing calls."""
    (our_method, plumbing), (method, _) = split(ROOT / "ppo.py"), split(path)
    used = {node.id for node in ast.walk(ast.parse(plumbing)) if isinstance(node, ast.Name)}
    needed = used & defined_names(our_method, ROOT / "ppo.py") - defined_names(plumbing, ROOT / "ppo.py")
    if missing := needed - defined_names(method, path):
        raise ValueError(f"the plumbing needs {', '.join(sorted(missing))} above the fence of {path}: see ppo.py")
    return method + re.sub(rb"\r?\n", b"\r\n" if method.endswith(b"\r\n") else b"\n", plumbing)


def back_up(path: Path) -> Path:
    """The user may have edited below the fence."""
    names = (path.with_name(f"{path.name}.{number}.bak") for number in itertools.count(1))
    return Path(shutil.copy2(path, next(name for name in names if not name.exists())))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scripts", nargs="*", type=Path, default=OTHERS, help="default: the project's other three")
    parser.add_argument("--check", action="store_true", help="change nothing, and name those that differ")
    args = parser.parse_args()
    try:
        stale = {path: text for path in args.scripts if (text := synced(path)) != path.read_bytes()}
        for path, text in stale.items():
            if args.check:
                print(f"The plumbing of {path} differs from ppo.py's: run tools/sync.py without --check")
            else:
                note = "" if path.resolve() in OTHERS else f"; the old text is in {back_up(path)}"
                path.write_bytes(text)
                print(f"Updated {path}{note}")
    except (OSError, ValueError, SyntaxError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    return int(args.check and bool(stale))


if __name__ == "__main__":
    sys.exit(main())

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
import sys
from collections.abc import Iterator
from pathlib import Path

from onefile_rl.source import bound_names, declared_flags, defined_names, imports, read_flags, used_names

ROOT = Path(__file__).resolve().parent.parent
OTHERS = [ROOT / f"{name}.py" for name in ("ppo_multigpu", "ppg", "a2c_gae")]
WRAPPED = {"Args", "train"}  # the plumbing redefines these on purpose


class Halves:
    """A script's method and its plumbing."""

    def __init__(self, path: Path) -> None:
        source = path.read_bytes()
        fences = [match.start() for match in re.finditer(rb"(?m)^# ==== Plumbing", source)]
        if len(fences) != 1:
            raise ValueError(
                f"{path} has {len(fences)} lines that start with `# ==== Plumbing`, and needs one. "
                "A copy of version 0.1.0 has none: keep it as it is, or make your changes again in a new copy"
            )
        self.path = path
        self.method_text = source[: fences[0]]
        self.plumbing_text = source[fences[0] :]
        self.method = ast.parse(self.method_text, path)
        self.plumbing = ast.parse(self.plumbing_text, f"the plumbing of {path}")


def synced(copy: Halves, ours: Halves) -> bytes:
    """The copy's method with our plumbing, if the result would run."""
    check_clashes(copy, ours)
    check_flags(copy, ours)
    lines = b"".join(f"{statement}\n".encode() for statement in lost_imports(copy, ours))
    added = lines + b"\n\n" + ours.plumbing_text if lines else ours.plumbing_text
    newline = b"\r\n" if copy.method_text.endswith(b"\r\n") else b"\n"
    return copy.method_text + re.sub(rb"\r?\n", newline, added)


def check_clashes(copy: Halves, ours: Halves) -> None:
    same_imports = {name for name, _ in imports(copy.method).items() & imports(ours.plumbing).items()}
    packages = {name for name, statement in imports(copy.method).items() if statement == f"import {name}"}
    if clashes := (bound_names(copy.method) & bound_names(ours.plumbing)) - WRAPPED - same_imports - packages:
        raise ValueError(f"the plumbing would replace {listed(clashes)} of {copy.path}: give yours another name")


def check_flags(copy: Halves, ours: Halves) -> None:
    flags = declared_flags(copy.method).keys()
    stock_flags = declared_flags(ours.method).keys()
    if missing := (read_flags(ours.plumbing) & stock_flags) - flags:
        raise ValueError(f"the plumbing needs {listed(missing)} in the Args of {copy.path}: see ppo.py")
    still_read = read_flags(copy.method) | read_flags(ours.plumbing) | declared_flags(ours.plumbing).keys()
    if ignored := (read_flags(copy.plumbing) & flags) - stock_flags - still_read:
        raise ValueError(f"only the old plumbing of {copy.path} reads {listed(ignored)}: move that above the fence")


def lost_imports(copy: Halves, ours: Halves) -> list[str]:
    """Each half may use the other's imports. Any other name that one of them lacks is an error."""
    known = imports(ours.method) | imports(copy.plumbing)
    available = bound_names(copy.method) | bound_names(ours.plumbing)
    for_plumbing = used_names(ours.plumbing) - available
    for_method = (used_names(copy.method) & bound_names(copy.plumbing)) - available
    if missing := for_plumbing - known.keys():
        raise ValueError(f"the plumbing needs {listed(missing)} above the fence of {copy.path}: see ppo.py")
    if missing := for_method & defined_names(copy.plumbing):
        raise ValueError(f"{copy.path} uses {listed(missing)}, which only its old plumbing has: move that above it")
    dotted = {name for name in known if name.partition(".")[0] in for_plumbing | for_method}
    return sorted(known[name] for name in dotted)


def listed(names: set[str]) -> str:
    return ", ".join(sorted(names))


def package_notes(copy: Halves, ours: Halves) -> Iterator[str]:
    """What worked in the copy alone, and from now on needs the package."""
    if "extra" in defined_names(copy.plumbing):
        return
    _, _, extras = ours.method_text.decode().partition("# -- Extras")
    names = [name for name in declared_flags(copy.method) if f"\n    {name}: " in extras]
    flags = ", ".join("--" + name.replace("_", "-") for name in names)
    yield f"{flags}, --vectorization async, batched simulators and load_policy"
    settings = [(node.arg, node.value) for node in ast.walk(copy.method) if isinstance(node, ast.keyword)]
    for name, value in [*declared_flags(copy.method).items(), *settings]:
        if name in names and isinstance(value, ast.Constant) and value.value:
            yield f"{name}={value.value!r} on line {value.lineno}: remove it, if the copy is to run alone"
    if "Normalizer" in used_names(copy.method):
        yield "its Normalizer outside an Encoder"


def back_up(path: Path) -> Path:
    """The user may have edited below the fence."""
    names = (path.with_name(f"{path.name}.{number}.bak") for number in itertools.count(1))
    return Path(shutil.copy2(path, next(name for name in names if not name.exists())))


def update(copy: Halves, ours: Halves, text: bytes) -> None:
    note = "" if copy.path.resolve() in OTHERS else f"; the old text is in {back_up(copy.path)}"
    copy.path.write_bytes(text)
    print(f"Updated {copy.path}{note}")
    for need in package_notes(copy, ours):
        print(f"  It now needs the package onefile_rl for {need}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scripts", nargs="*", type=Path, default=OTHERS, help="default: the project's other three")
    parser.add_argument("--check", action="store_true", help="change nothing, and name those that differ")
    args = parser.parse_args()
    try:
        ours = Halves(ROOT / "ppo.py")
        texts = {copy: synced(copy, ours) for copy in map(Halves, dict.fromkeys(args.scripts))}
        stale = {copy: text for copy, text in texts.items() if text != copy.path.read_bytes()}
        for copy, text in stale.items():
            if args.check:
                print(f"The plumbing of {copy.path} differs from ppo.py's: run tools/sync.py without --check")
            else:
                update(copy, ours, text)
    except (OSError, ValueError, SyntaxError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    return int(args.check and bool(stale))


if __name__ == "__main__":
    sys.exit(main())

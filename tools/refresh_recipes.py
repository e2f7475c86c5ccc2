"""Make each patch in recipes/ again, after ppo.py has changed. Its head stays as it is.

python tools/refresh_recipes.py           # the patches last applied to the ppo.py of HEAD
python tools/refresh_recipes.py COMMIT    # or to that of this commit

A conflict is left in recipes/NAME.py: resolve it there, and run this again. To change a recipe, put its copy there too.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TODAY = ROOT / "ppo.py"


def run(*words: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(words, cwd=ROOT, capture_output=True, encoding="utf-8")


def apply(patch: Path, script: Path, copy: Path) -> bool:
    """Whether it applies cleanly."""
    return not run("patch", "--force", "--fuzz=0", "--reject-file=-", "-o", copy, script, patch).returncode


def refresh(patch: Path, earlier: Path) -> str:
    """Returns what is left to do, if anything."""
    copy = patch.with_suffix(".py")
    if not copy.exists() and not apply(patch, TODAY, copy):
        if not apply(patch, earlier, copy):
            copy.unlink()
            return f"{patch.name} does not apply to that commit's ppo.py either: give an earlier commit"
        run("git", "merge-file", "-L", "recipe", "-L", "earlier", "-L", "today", copy, earlier, TODAY)
    if "\n<<<<<<< " in copy.read_text("utf-8"):
        return f"Resolve the conflicts in {copy}, and run this again"
    head, _, _ = patch.read_text("utf-8").partition("--- ppo.py\n")
    difference = run("diff", "-up", "--label", "ppo.py", "--label", "my_ppo.py", TODAY, copy).stdout
    patch.write_text(head + difference, "utf-8")
    copy.unlink()
    return ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commit", nargs="?", default="HEAD", help="one whose ppo.py the patches apply to")
    shown = run("git", "show", f"{parser.parse_args().commit}:ppo.py")
    if shown.returncode:
        parser.error(shown.stderr.strip())
    with tempfile.TemporaryDirectory() as folder:
        earlier = Path(folder, "ppo.py")
        earlier.write_text(shown.stdout, "utf-8")
        tasks = [task for patch in sorted(ROOT.glob("recipes/*.patch")) if (task := refresh(patch, earlier))]
    for task in tasks:
        print(task)
    return int(bool(tasks))


if __name__ == "__main__":
    sys.exit(main())

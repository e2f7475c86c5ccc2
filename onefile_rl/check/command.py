"""Train a copy of a script on tiny tasks with known answers, and name the likely cause of each wrong one.

    onefile-check my_ppo.py
    onefile-check my_ppo.py --script-flags="--policy-loss spo"

A probe is skipped, with the reason, if the copy lacks the flag, the chart or the kind of action that it needs.
The exit code is 1 if a probe fails, and 2 if the script cannot train at all.
"""

import argparse
import sys
import tempfile
import textwrap
from collections.abc import Container
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from onefile_rl.check.probes import ENVS, PROBES, Excused
from onefile_rl.check.runs import Copy, Failed, words
from onefile_rl.launch.flags import flag_name, flag_names
from onefile_rl.system import SCRIPTS, count_cores

STOCK_FOLDER = Path(__file__).resolve().parents[2]


def untried_flags(script: Copy) -> list[str]:
    """The flags that a copy has added and --script-flags does not give, with their values in one short run."""
    config = script.train(f"--env-id {ENVS}/Bandit-v0 --total-timesteps 1 --eval-episodes 0").json("config")
    if "script_hashes" not in config:
        raise Failed(f"{script.path.name} is a copy of an earlier version: see 'Upgrading a copy' in CHANGELOG.md")
    stock = [Copy(STOCK_FOLDER / f"{name}.py").flags for name in SCRIPTS]
    nearest = min(stock, key=lambda flags: len(flags ^ script.flags))
    known = flag_names([*nearest, *words([script.given])])
    return [f"--{flag_name(name)} ({value})" for name, value in config["args"].items() if flag_name(name) not in known]


def verdict(script: Copy, name: str, skipped: Container[str] = ()) -> tuple[str, str]:
    """One word, and the reason."""
    if name in skipped:
        return "skipped", "as --skip asks"
    try:
        PROBES[name](script)
    except Excused as reason:
        return "skipped", str(reason)
    except Failed as reason:
        return "FAILED", str(reason)
    except (LookupError, OSError) as error:
        return "FAILED", f"the run folder lacks what the probe reads: {error!r}"
    return "passed", ""


def check(script: Copy, names: list[str], skipped: list[str]) -> int:
    """Prints each verdict as it comes. Returns the number of failures."""
    untried = untried_flags(script)  # first, so that a bad flag is reported once
    verdicts = []
    pool = ThreadPoolExecutor(min(count_cores(), 8))
    try:
        for name, (word, reason) in zip(names, pool.map(partial(verdict, script, skipped=skipped), names), strict=True):
            verdicts.append(word)
            print(f"{word:8}{name.replace('_', ' ')}", flush=True)
            if reason:
                print(textwrap.indent(reason, " " * 8))
    finally:
        pool.shutdown(cancel_futures=True)
    print(", ".join(f"{verdicts.count(word)} {word.lower()}" for word in dict.fromkeys(verdicts)))
    if "FAILED" in verdicts:
        print("If a failed probe does not apply to your algorithm, leave it out with --skip.")
    if "FAILED" in verdicts and script.given:
        print("If these pass without --script-flags, the cause is in the code that those flags turn on.")
    if untried:
        print(f"Flags of {script.path.name}'s own that were left at their defaults: {', '.join(untried)}.")
        print('To check other values, give them as --script-flags="...".')
    return verdicts.count("FAILED")


def matching(text: str) -> list[str]:
    return [name for name in PROBES if text.replace("_", " ") in name.replace("_", " ")]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("script", type=Path, help="your copy of one of the four scripts")
    parser.add_argument("--script-flags", default="", help="for every run; probes override those that they need")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the probes that have this in their names")
    parser.add_argument("--skip", nargs="+", default=[], metavar="TEXT", help="leave out those that have one of these")
    args = parser.parse_args()
    if not args.script.is_file():
        parser.error(f"there is no file {args.script}")
    for text in [args.only, *args.skip]:
        if not matching(text):
            parser.error(f"no probe has {text!r} in its name")
    skipped = [name for text in args.skip for name in matching(text)]
    with tempfile.TemporaryDirectory() as workplace:
        try:
            return int(check(Copy(args.script, workplace, args.script_flags), matching(args.only), skipped) > 0)
        except (Failed, ValueError) as error:  # the second is for a quotation mark that is not closed
            print(f"Error: {error}", file=sys.stderr)
            return 2

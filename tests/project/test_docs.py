"""The commands and the programs in the manual, as they are written, on small budgets."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from harness import ROOT, Folder, Job, Script, same_weights
from manual import commands, example, examples

SMALL = "--total-timesteps 1 --num-steps 4 --eval-episodes 1 --eval-max-steps 5"
ONE_EPISODE = "--total-timesteps 520 --num-envs 1 --num-steps 260 --eval-episodes 1 --eval-max-steps 5"  # of Acrobot
OWN_TESTS = "start", "own-environment", "policies", "experiments", "reports", "modifying"
OTHER_PAGES = ["README.md", *(f"docs/{x.name}" for x in sorted(ROOT.glob("docs/*.md")) if x.stem not in OWN_TESTS)]
ELSEWHERE = "pip", "make"  # in test_installed.py, and in CI itself


@pytest.fixture(autouse=True)
def in_a_clone():
    for name in "ppo.py", "ppo_multigpu.py", "ppg.py", "a2c_gae.py":
        shutil.copy(ROOT / name, ".")
    for name in "recipes", "examples":
        Path(name).symlink_to(ROOT / name)


def python(program):
    return subprocess.check_output([sys.executable, "-c", program], text=True)


def finished(path, *flags):
    job = Job(path, flags)
    assert job.wait() == 0, job.output
    return job.output


def run(words, small=SMALL):
    """One command of the manual, cut down to little work. Returns what it printed."""
    name, *rest = words
    line = shlex.join(rest)
    if name == "python" and rest[0] == "examples/play.py":
        moves = "".join(f"{move % 7}\n" for move in range(300))
        return subprocess.check_output([sys.executable, *rest], input=moves, text=True)
    if name == "python":
        script = Script(rest[0])
        flags = shlex.join(rest[1:]).replace("--device mps", "--device cpu")  # test_devices.py has its stand-in
        return script.run(flags, small, script.optional(num_minibatches=1)).output
    if name == "torchrun":
        return finished(ROOT / "tests/support/torchrun.py", "--local-addr 127.0.0.1", line, small)
    if name in ("onefile-sweep", "onefile-tune"):
        line = re.sub(r"(--seeds \d+)[ \d]* --", r"\1 --", line).replace("--trials 40", "--trials 1 --reruns 0")
        line = line.replace("--slurm", "--slurm --dry-run") + f" {small}"  # test_slurm.py has a real one
    if name == "onefile-check":
        line += " --only discrete_action"
    if name.startswith("onefile-"):
        return finished(ROOT / f"tools/{name.removeprefix('onefile-')}.py", line)
    return "" if name in ELSEWHERE else subprocess.check_output(shlex.join(words).replace("'>'", ">"), shell=True)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in OTHER_PAGES if commands(page)])
def test_commands(page):
    for words in commands(page):
        output = run(words)
        assert words[0] in ELSEWHERE or "examples/play.py" in words or "Evaluation: return" in output


@pytest.mark.slow
def test_the_walk_through():
    *first, check, sweep, plot = commands("docs/start.md")
    outputs = [run(words, ONE_EPISODE) for words in first]
    assert "| Acrobot-v1 | ppo | 1 |" in outputs[3] and Path("acrobot.png").exists()
    flag, clip = examples("docs/start.md")
    source = re.sub(r"(?m)^    clip_coef: .*\n", rf"\g<0>    {flag}", Path("my_ppo.py").read_text())
    Path("my_ppo.py").write_text(re.sub(r"clipped_ratio = .*\n", clip, source))
    assert "--clip-high (0.3)" in run(check)
    run(sweep, ONE_EPISODE)
    table = run(plot)
    assert "| PPO | 1 |" in table and "| high clip | 1 |" in table and Path("clip.png").exists()


@pytest.mark.slow
def test_your_own_environment():
    environment, playing = examples("docs/own-environment.md")
    Path("corridor.py").write_text(environment)
    ((_, script, *flags),) = commands("docs/own-environment.md")
    Script(script).run(shlex.join(flags))
    assert python(playing) == "steps to the goal: 3\n"


@pytest.mark.slow
def test_from_python():
    step, score = python(example("runs", "def solved")).split()[-2:]
    assert int(step) < 200_000 and float(score) >= 475


@pytest.mark.slow
def test_from_a_run_to_a_policy():
    for words in commands("docs/policies.md"):
        run(words, f"{SMALL} --num-envs 2")
    checked = "import sys; assert 'torch' not in sys.modules; from ppo import load_policy\n"
    checked += "print(action.item(), load_policy('runs/pendulum/best')(obs).item())"
    exported, loaded = map(float, python(example("policies", "onnxruntime") + checked).split())
    assert exported == pytest.approx(loaded, abs=1e-5)


@pytest.mark.slow
def test_experiments_and_their_figures():
    tables = {}
    for words in commands("docs/experiments.md") + commands("docs/reports.md"):
        tables[words[1]] = run(words, SMALL if "mps" in words else ONE_EPISODE)
    assert same_weights(Folder("first"), Folder("again"))

    assert all(f"| {name} | 1 |" in tables["runs/arms"] for name in ("baseline", "wide clip", "small steps"))
    runs = [Folder(path.parent).json("config")["args"] for path in Path("runs/arms").glob("*/summary.json")]
    arms = {flags["exp_name"]: (flags["clip_coef"], flags["update_epochs"]) for flags in runs}
    assert arms == {"baseline": (0.2, 4), "wide clip": (0.4, 4), "small steps": (0.2, 8)}

    best = json.loads(Path("runs/tune/best.json").read_text())
    runs = [Folder(path.parent).json("config")["args"] for path in Path("runs/study").glob("*/summary.json")]
    assert [flags["learning_rate"] for flags in runs] == [best["learning-rate"]] * 2
    assert "Acrobot-v1" in Path("study.tex").read_text() and Path("study.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.slow
def test_the_curriculum():
    """Episodes of ten steps always score well enough."""
    program = example("experiments", "def curriculum").replace('{"g": 2.0}', '{"g": 2.0, "max_episode_steps": 10}')
    python(program.replace("200_000", "6000, run_dir='run'"))
    progress = Folder("run").checkpoint()["progress"]
    assert progress["env_settings"] == {"g": 2 + 0.5 * progress["iteration"]}


@pytest.mark.slow
def test_recipes_and_the_update_of_a_copy():
    """Its edits, and the first command, are in test_edits.py, test_atari.py and test_recipe_files.py."""
    for command in "init", "add ppo.py", "-c user.name=test -c user.email=test@localhost commit -m first":
        run(["git", *command.split()])
    for words in commands("docs/modifying.md")[1:]:
        if words[0] == "cp":
            Path("ppo.py").write_text(Path("ppo.py").read_text() + "# a later version\n")
        run([word.replace("COMMIT", "HEAD") for word in words])
    assert len(Folder("runs/mine").chart("charts/kl_coef")) == 1
    assert all(text in Path("my_ppo.py").read_text() for text in ("nn.Dropout", "kl_coef", "# a later version"))


def test_the_page_on_ppo_quotes_the_script():
    source = (ROOT / "ppo.py").read_text()
    assert [code for code in examples("docs/ppo.md") if textwrap.indent(code, "    ") not in source] == []


def test_links():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("benchmarks/**/*.md")]:
        for name, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings], page.name

"""The commands in the manual, as they are written, on small budgets."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest
from harness import ROOT, SCRIPTS, Folder, Job, Script, same_weights
from manual import command, commands, example, examples

SMALL = "--total-timesteps 1 --num-steps 4 --num-minibatches 1 --eval-episodes 1 --eval-max-steps 5"


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/cleanrl.md", "docs/simulators.md", "docs/games.md"])
def test_training_commands(page):
    chosen = [words for words in commands(page) if words[0] == "python" and Path(words[1]).stem in SCRIPTS]
    assert chosen
    for _, name, *flags in chosen:
        script = Script(ROOT / name)
        small = SMALL if "--num-minibatches" in script.flags else SMALL.replace("--num-minibatches 1", "")
        assert "Evaluation: return" in script.run(shlex.join(flags), small).output


@pytest.mark.slow
def test_the_torchrun_command():
    (words,) = [words for words in commands("README.md") if words[0] == "torchrun"]
    words = [ROOT / word if word.endswith(".py") else word for word in words[1:]]
    job = Job(ROOT / "tests/support/torchrun.py", ["--local-addr 127.0.0.1", *words, SMALL])
    assert job.wait() == 0 and "Evaluation: return" in job.output, job.output


@pytest.mark.slow
def test_from_a_copy_to_a_figure():
    copy, _, sweep, plot = commands("README.md")[-4:]  # the second has tests of its own
    for name in "ppo.py", "tools":
        Path(name).symlink_to(ROOT / name)
    subprocess.run(copy, check=True)
    subprocess.run(
        [sys.executable, *sweep[1:], "--num-envs=1", "--total-timesteps=500", "--eval-episodes=0"], check=True
    )
    table = subprocess.check_output([sys.executable, *plot[1:]], text=True)
    assert "| clip-coef=0.1 | 3 |" in table and "| clip-coef=0.3 | 3 |" in table and Path(plot[-1]).exists()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_whole_study():
    copy, tune, sweep, plot = commands("docs/experiments.md")[-4:]
    for name in "ppo.py", "tools":
        Path(name).symlink_to(ROOT / name)
    subprocess.run(copy, check=True)
    small = "--total-timesteps 600 --num-envs 1 --eval-episodes 0".split()
    tune[tune.index("--") :] = [*"--trials 1 --seeds 101 --reruns 0".split(), *tune[tune.index("--") :]]
    for words in tune + small, sweep + small, plot:
        subprocess.run([sys.executable, *words[1:]], check=True)
    best = json.loads(Path("runs/tune/best.json").read_text())
    runs = [Folder(path.parent).json("config")["args"] for path in Path("runs/study").glob("*/summary.json")]
    assert len({(run["env_id"], run["seed"]) for run in runs}) == 15
    assert {(run["learning_rate"], run["gae_lambda"]) for run in runs} == {(best["learning-rate"], best["gae-lambda"])}
    assert r"my\_ppo" in Path("study.tex").read_text() and Path("study.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.slow
def test_from_a_run_to_a_policy():
    def python(program):
        return subprocess.check_output([sys.executable, "-c", program], text=True).split()

    train, best, procgen, seen, export, greedy = (words[1:] for words in commands("docs/policies.md"))
    called, loaded, exported = examples("docs/policies.md")
    assert int(python(called)[-2]) < 200_000 and float(python(loaded + "print(score)")[-1]) > 400

    script = Script(ROOT / "ppo.py")
    script.run(shlex.join(train[1:]), "--total-timesteps 4000 --eval-interval 2000")
    assert "over 100 episodes" in script.run(shlex.join(best[1:])).output
    assert "Evaluation: return" in script.run(shlex.join(greedy[1:])).output
    assert Job(ROOT / export[0], export[1:]).wait() == 0
    score = python(exported + "import sys; assert 'torch' not in sys.modules; print(score)")[-1]
    expected = python(loaded.replace("cartpole", "pendulum").replace("CartPole", "Pendulum") + "print(score)")[-1]
    assert float(score) == pytest.approx(float(expected), rel=1e-3)

    script.run(shlex.join(procgen[1:]), SMALL, "--num-envs 2")
    assert "Evaluation: return" in script.run(shlex.join(seen[1:])).output
    with ExitStack() as cleanup:
        run = script.module.Run(script.module.parse_args(seen[1:3]), None, cleanup)
        held_out = cleanup.enter_context(run.open_for_evaluation(replace(run.args, eval_episodes=20)))
        assert run.vector.reset()[1]["level_seed"].max() < 200 < held_out.reset()[1]["level_seed"].min()


def test_the_excerpt_is_from_the_script():
    (excerpt,) = examples("README.md")
    assert textwrap.indent(excerpt, "    ") in (ROOT / "ppo.py").read_text()


def test_links():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("benchmarks/results/*.md")]:
        for name, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings], page.name


@pytest.mark.slow
def test_from_a_recipe_to_an_exported_policy():
    first, second, check, train, export = commands("docs/modifying.md")[-9:-4]
    shutil.copy(ROOT / "ppo.py", ".")
    Path("recipes").symlink_to(ROOT / "recipes")
    for words in first, second:
        subprocess.run(words, check=True)
    flag = examples("docs/modifying.md")[-1]
    source = Path("my_ppo.py").read_text().replace("    # -- Network\n", f"    {flag}    # -- Network\n")
    Path("my_ppo.py").write_text(source.replace("0.01) / 0.01", "args.kl_goal) / args.kl_goal"))
    checked = Job(ROOT / "tools/check.py", [*check[1:], "--only discrete_action"])
    assert checked.wait() == 0 and "--kl-goal (0.01)" in checked.output, checked.output
    run = Script(train[1]).train("--kl-goal 9 --total-timesteps 2000 --log-interval 0", folder=train[-1])
    assert run.chart("charts/kl_coef")[:2, 1].tolist() == [0.5, 0.25]
    assert Job(ROOT / "tools/export.py", export[1:]).wait() == 0 and Path(export[-1]).exists()


@pytest.mark.slow
def test_the_walk_through():
    train, longer, evaluate, plot, copy, check, sweep, compare, torchrun = commands("docs/start.md")
    flag, clip = examples("docs/start.md")
    for name in "ppo.py", "ppo_multigpu.py", "tools":
        Path(name).symlink_to(ROOT / name)
    script = Script(ROOT / "ppo.py")
    script.run(shlex.join(train[2:]), "--total-timesteps 9000 --eval-episodes 0")
    script.run(shlex.join(longer[2:]), "--total-timesteps 10000")
    assert "over 100 episodes" in script.run(shlex.join(evaluate[2:]), "--eval-max-steps 5").output
    assert Job(ROOT / plot[1], plot[2:]).wait() == 0 and Path(plot[-1]).exists()

    subprocess.run(copy, check=True)
    source = re.sub(r"(?m)^    clip_coef: .*\n", rf"\g<0>    {flag}", Path("my_ppo.py").read_text())
    Path("my_ppo.py").write_text(re.sub(r"clipped_ratio = .*\n", clip, source))
    assert Job(ROOT / "tools/check.py", [*check[1:], "--only discrete_action"]).wait() == 0
    sweep[sweep.index("--grid") - 2 : sweep.index("--grid")] = []  # one seed
    subprocess.run([sys.executable, *sweep[1:], *"--num-envs 1 --total-timesteps 600".split()], check=True)
    table = subprocess.check_output([sys.executable, *compare[1:]], text=True)
    assert "| clip-high=0.2 | 1 |" in table and "| clip-high=0.4 | 1 |" in table

    job = Job(ROOT / "tests/support/torchrun.py", ["--local-addr 127.0.0.1", *torchrun[1:], SMALL])
    assert job.wait() == 0 and Folder("runs/two").json("config")["args"]["num_envs"] == 16, job.output


def test_a_run_is_repeated():
    script = Script(ROOT / "ppo.py")
    script.run(command("experiments", "--run-dir first"), "--total-timesteps 2000 --eval-episodes 0")
    script.run(command("experiments", "--run-dir again"))
    assert same_weights(Folder("first"), Folder("again"))


@pytest.mark.slow
def test_named_arms():
    sweep, plot = (words for words in commands("docs/experiments.md") if "runs/arms" in words)
    for name in "ppo.py", "tools":
        Path(name).symlink_to(ROOT / name)
    sweep[sweep.index("--arms") - 2 : sweep.index("--arms")] = []  # one seed
    subprocess.run([sys.executable, *sweep[1:], *"--num-envs 1 --total-timesteps 600".split()], check=True)
    table = subprocess.check_output([sys.executable, *plot[1:]], text=True)
    assert all(f"| {name} | 1 |" in table for name in ("baseline", "wide clip", "small steps"))
    flags = [Folder(path.parent).json("config")["args"] for path in Path("runs/arms").glob("*/summary.json")]
    arms = {run["exp_name"]: (run["clip_coef"], run["update_epochs"]) for run in flags}
    assert arms == {"baseline": (0.2, 4), "wide clip": (0.4, 4), "small steps": (0.2, 8)}


@pytest.mark.slow
def test_the_curriculum():
    """Episodes of ten steps always score well enough."""
    program = example("experiments", "def curriculum").replace('{"g": 2.0}', '{"g": 2.0, "max_episode_steps": 10}')
    Path("program.py").write_text(program.replace("200_000", "6000, run_dir='run'"))
    subprocess.run([sys.executable, "program.py"], check=True)
    progress = Folder("run").checkpoint()["progress"]
    assert progress["env_settings"] == {"g": 2 + 0.5 * progress["iteration"]}

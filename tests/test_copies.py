"""The four scripts are copies: a definition with one name has one text, but for the differences listed here."""

import ast
import itertools
import re
import subprocess
import sys
import tomllib

import pytest
from harness import ROOT, SCRIPTS

INTENDED = {
    "ppo": "",
    "ppo_multigpu": """Args train minibatches clip_and_step Collector.__init__ Collector.collect
        Collector.learning_rewards Normalizer.observe FREE_FLAGS RANGES parse_args check_flags Run.start Run.stop
        Run.__init__ moments_by_part check_same_experiment describe average value_metrics main""",
    "ppg": """Args Batch make_batch minibatches ppo_loss update train Agent Agent.__init__ Agent.forward Agent.policy
        Agent.value Agent.act PRESETS FREE_FLAGS RANGES check_flags check_memory diagnose""",
    "a2c_gae": """Args Batch make_batch update train ImageEncoder.__init__ conv_layers env_family make_envs env_spaces
        PRESETS RANGES check_flags seed_stream loss_means diagnose filming""",
}


def definitions(name):
    """Source text by name, comments included. A class's methods are entries of their own."""
    source, result = (ROOT / f"{name}.py").read_text(), {}
    lines = source.splitlines()

    def text(node):
        first = min(each.lineno for each in [node, *getattr(node, "decorator_list", [])])
        return "\n".join(lines[first - 1 : node.end_lineno])

    for node in ast.parse(source).body:
        if isinstance(node, ast.ClassDef):
            methods = [each for each in node.body if isinstance(each, ast.FunctionDef)]
            result |= {f"{node.name}.{method.name}": text(method) for method in methods}
            result[node.name] = text(node).split(text(methods[0]))[0] if methods else text(node)
        elif isinstance(node, ast.FunctionDef):
            result[node.name] = text(node)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            result[ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)] = text(node)
    return result


@pytest.mark.parametrize(("first", "second"), list(itertools.combinations(SCRIPTS, 2)))
def test_shared_definitions_are_identical(first, second):
    ours, theirs = definitions(first), definitions(second)
    different = {name for name in ours.keys() & theirs.keys() if ours[name] != theirs[name]}
    intended = {*INTENDED[first].split(), *INTENDED[second].split()}
    assert not different - intended, "make the same change in every script"
    assert first != "ppo" or not intended - different, "these no longer differ: take them off the list"


def test_inline_metadata_matches_the_project(script):
    block = re.match(r"# /// script\n(.*?)# ///", script.path.read_text(), re.DOTALL)[1]
    inline, project = tomllib.loads(re.sub(r"(?m)^# ", "", block)), tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert inline == {key: project["project"][key] for key in ("requires-python", "dependencies")}


@pytest.mark.slow
def test_a_script_runs_alone_and_importing_it_does_nothing(script, tmp_path):
    (tmp_path / "alone.py").write_bytes(script.path.read_bytes())
    check = "import alone, os, sys; assert os.listdir() == ['alone.py']; alone.main();"
    check += "assert not {'wandb', 'ale_py', 'envpool', 'imageio'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-EB", "-c", check, *script.small().split()], check=True)
    assert len(list(tmp_path.glob("runs/CartPole-v1__alone__*/summary.json"))) == 1

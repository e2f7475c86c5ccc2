"""Above the fence, a definition with one name has one text in all four scripts, unless the algorithm changes it."""

import ast
import itertools
import re
import tomllib

import pytest
from harness import ROOT, SCRIPTS

from onefile_rl.source import defined_names, used_names

INTENDED = {
    "ppo": "",
    "ppo_multigpu": "Agent check_flags collect minibatches standardize gradient_step update train Args.num_envs",
    "ppg": """Agent Agent.__init__ Agent.forward Agent.values Agent.initial_state Policy make_batch minibatches ppo_loss
        update train check_flags diagnose PRESETS Args Args.num_steps Args.learning_rate Args.gamma Args.gae_lambda
        Args.num_minibatches Args.norm_adv Args.ent_coef Args.vf_coef Args.max_grad_norm""",
    "a2c_gae": """make_batch update train check_flags diagnose PRESETS Args Args.preset Args.total_timesteps
        Args.num_steps Args.gamma Args.gae_lambda Args.norm_adv Args.ent_coef Args.log_interval""",
}


def halves(name):
    method, fence, plumbing = (ROOT / f"{name}.py").read_text().partition("\n# ==== Plumbing")
    return method, fence + plumbing


def definitions(name):
    """The method's source text by name, comments included. Methods and flags are entries of their own."""
    source, result = halves(name)[0], {}
    lines = source.splitlines()

    def text(node):
        first = min(each.lineno for each in [node, *getattr(node, "decorator_list", [])])
        return "\n".join(lines[first - 1 : node.end_lineno])

    for node in ast.parse(source).body:
        if isinstance(node, ast.ClassDef):
            members = {each.name: each for each in node.body if isinstance(each, ast.FunctionDef)}
            members = members or {each.target.id: each for each in node.body if isinstance(each, ast.AnnAssign)}
            result |= {f"{node.name}.{key}": text(member) for key, member in members.items()}
            result[node.name] = text(node).split(text(next(iter(members.values()))))[0]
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


def test_the_fence_lists_all_that_the_method_takes_from_below(script):
    listed = set(re.findall(r"\w+", halves(script.name)[1].partition("\n\n")[0]))
    method, plumbing = map(ast.parse, halves(script.name))
    assert used_names(method) & defined_names(plumbing) - {"Args"} <= listed
    assert defined_names(method) & defined_names(plumbing) == {"Args", "train"}
    needs = {"Args", "Data", "PRESETS", "WRAPPERS", "INFO_KEYS", "check_flags", "Agent", "train"}
    assert used_names(plumbing) & defined_names(method) == needs


def test_the_manual_maps_every_definition_of_the_method():
    page = (ROOT / "docs/modifying.md").read_text()
    for section in re.split(r"(?m)^# ---- ", halves("ppo")[0])[1:]:
        (row,) = re.findall(rf"(?m)^\| {section.partition(' --')[0]} \| (.*?) \|", page)
        assert re.findall(r"`(\w+)`", row) == re.findall(r"(?m)^(?:def |class |(?=\w+[: ].*= ))(\w+)", section)


def test_inline_metadata_matches_the_project(script):
    block = re.match(r"# /// script\n(.*?)# ///", script.path.read_text(), re.DOTALL)[1]
    inline, project = tomllib.loads(re.sub(r"(?m)^# ", "", block)), tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert inline == {key: project["project"][key] for key in ("requires-python", "dependencies")}

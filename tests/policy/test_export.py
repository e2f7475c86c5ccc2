"""tools/export.py, whose files are played here with onnxruntime."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from copies import edited, named_copy
from diaries import assert_same_action, evaluated_episodes
from drawn import TASK, nested, simple_spaces
from format_1 import NETWORKS
from gymnasium import spaces
from harness import ROOT, Job, Script, trained
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from stored import stored

import ppo
from onefile_rl.policy import export

pytestmark = pytest.mark.slow
PPO = Script(ROOT / "ppo.py")


def exported(*words, code=0):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["export.py", *map(str, words), "--out", "policy.onnx"])
        assert export.main() == code
    return onnxruntime.InferenceSession("policy.onnx") if code == 0 else None


def check_against_evaluation(module, run, session):
    inputs, outputs = {x.name: x for x in session.get_inputs()}, [x.name for x in session.get_outputs()]
    assert all(x.shape[0] == "batch" for x in inputs.values())
    space = module.load_policy(run).agent.env_spaces[0]
    dtypes = {name: x.dtype for name, x in export.named_parts(module, space, "obs").items()} | {"action_mask": bool}
    for episode in evaluated_episodes(module, run):
        state = {"state": np.zeros((1, inputs["state"].shape[1]), np.float32)} if "state" in inputs else {}
        for obs, info, action in episode:
            shown = export.named_parts(module, obs, "obs") | info
            feed = {name: np.asarray(shown[name], dtypes[name])[None] for name in inputs if name != "state"}
            results = dict(zip(outputs, session.run(None, feed | state), strict=True))
            state = {"state": results.pop("next_state")} if state else {}
            for name, expected in export.named_parts(module, action, "action").items():
                assert_same_action(results.pop(name)[0], expected)
            assert not results
    return list(inputs), outputs


RANDOM, MASKED = "--env-id probes:Random-v0", "--env-id masked_envs:Masked-v0 --mask-actions"
KINDS = {
    "rescaled": (["--env-id Pendulum-v1", {"max_episode_steps": 5}], "obs", "action"),
    "momentum": (
        ["--env-id Pendulum-v1 --action-momentum 0.9 --layer-norm", {"max_episode_steps": 5}],
        "obs state",
        "action next_state",
    ),
    "one-hot and mask": (["--env-id Taxi-v4 --mask-actions", {"max_episode_steps": 9}], "obs action_mask", "action"),
    "picture": ([RANDOM, "--lstm-size 4", {"obs": "picture"}], "obs state", "action next_state"),
    "mixed": (
        [MASKED, "--lstm-size 4", {"space": "mixed", "place": "obs"}],
        "obs/t obs/action_mask state",
        "action/tool action/force action/at/0 next_state",
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_file_acts_as_evaluation_did(kind, capsys):
    flags, *names = KINDS[kind]
    run = trained(PPO, *flags)
    inputs, outputs = check_against_evaluation(ppo, run, exported(run))
    assert [set(inputs), set(outputs)] == [set(x.split()) for x in names]
    printed = capsys.readouterr().out
    assert all(f"put {name} " in printed.replace("  ", " ") for name in inputs + outputs) and "Executing" not in printed
    assert str(ROOT).encode() not in Path("policy.onnx").read_bytes()
    assert "--eval-only --eval-greedy" in printed
    model = onnx.shape_inference.infer_shapes(onnx.load("policy.onnx"))
    onnx.checker.check_model(model)
    assert model.ir_version <= 8 and [x.version for x in model.opset_import] == [18]
    types = {x.type.tensor_type.elem_type for x in model.graph.value_info}
    assert onnx.TensorProto.DOUBLE not in types | {x.data_type for x in model.graph.initializer}
    if python := os.environ.get("OLD_ONNXRUNTIME_PYTHON"):  # that of a virtual environment with, say, version 1.17
        subprocess.run([python, "-c", "import onnxruntime; onnxruntime.InferenceSession('policy.onnx')"], check=True)


def with_memory(first, step):
    """A copy whose memory holds more: `first` are the new entries, and `step` sets `more` and may change `hidden`."""
    returned = '        return hidden, {"hidden": hidden, "cell": cell}'
    lines = [*step, 'return hidden, {**more, "hidden": hidden, "cell": cell}']  # in another order than at first
    script = edited(
        ('{"hidden": zeros, "cell": zeros}', f'{{"hidden": zeros, "cell": zeros, {first}}}'),
        (returned, "\n".join(f"        {line}" for line in lines)),
    )
    flags = "--env-id Pendulum-v1 --lstm-size 4 --total-timesteps 32", {"max_episode_steps": 70}
    return script.train(PPO.small(), *flags, folder="run").path


def test_memories_of_every_type_that_matter_only_late():
    first = '"age": zeros[:, :1], "count": zeros[:, 0].long(), "seen": zeros[:, :1] > 0'
    step = [
        'age = state["age"] * keep + 1',
        'count = state["count"] * ~start + 1',
        'seen = torch.where(start[:, None], ~start[:, None], state["seen"] | (count[:, None] == 50))',
        "hidden = hidden + (age > 40).float() - 2 * seen.float()",
        'more = {"seen": seen, "count": count, "age": age}',
    ]
    run = with_memory(first, step)
    session = exported(run)
    assert session.get_inputs()[-1].shape == ["batch", 1 + 1 + 2 * 4 + 3]
    check_against_evaluation(export.import_script(Path("my_ppo.py")), run, session)


def test_a_state_that_goes_wrong_late_is_refused_though_the_actions_agree(capsys):
    step = [
        'more = {"count": state["count"] * keep + 200_001}',  # float32 holds it for 83 steps
        'hidden = hidden + (more["count"] < 0).float()',
    ]
    exported(with_memory('"count": zeros[:, :1].long()', step), code=2)
    assert "count" in capsys.readouterr().err and not Path("policy.onnx").exists()


def test_the_critic_is_left_out_with_its_memory_and_its_observations():
    script = Script(ROOT / "ppg.py")
    run = trained(script, RANDOM, "--lstm-size 5 --arch dual --critic-obs keys", {"obs": "nested"})
    session = exported(run)
    assert "obs/keys" not in check_against_evaluation(script.module, run, session)[0]
    assert session.get_inputs()[-1].shape == ["batch", 1 + 1 + 2 * 5]
    kept = [onnx.numpy_helper.to_array(x) for x in onnx.load("policy.onnx").graph.initializer]
    for name, weight in script.module.read_checkpoint(str(run))["agent"].items():
        if weight.ndim == 2 and "weight" in name:
            is_kept = any(np.array_equal(np.sort(x, None), np.sort(weight.numpy(), None)) for x in kept)
            assert is_kept == name.startswith(("actor", "memory", "policy_layer")), name


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.exhaustive] * (x != "ppo-lstm-dict")) for x in NETWORKS]
)
def test_a_released_run(name, capsys):
    run = shutil.copytree(stored(1) / name, "run")
    module = Script(ROOT / ppo.read_checkpoint(run)["progress"]["script"]).module
    check_against_evaluation(module, run, exported(run))
    assert "Executing" not in capsys.readouterr().out


@pytest.mark.exhaustive
@settings(max_examples=int(os.environ.get("EXAMPLES", 25)), suppress_health_check=list(HealthCheck))
@given(obs=nested(simple_spaces | st.just(spaces.Discrete(5000))), action=nested(simple_spaces), lstm=st.booleans())
def test_on_drawn_spaces(obs, action, lstm):
    TASK.update(obs=obs, action=action, ends=(0, 4), reward=1, log=os.devnull)
    run = trained(PPO, f"--env-id Witness-v0 --vectorization sync --lstm-size {3 * lstm} --total-timesteps 1")
    check_against_evaluation(ppo, run, exported(run))


def test_an_edited_copy_is_executed_and_says_so(capsys):
    named_copy("ppo.py", "no weight").train(PPO.small(), KINDS["rescaled"][0][0], KINDS["rescaled"][0][1], folder="run")
    check_against_evaluation(export.import_script(Path("ppo.py")), "run", exported("run"))
    assert "Executing run/ppo.py" in capsys.readouterr().out


def test_a_copy_that_imports_a_neighbour(capsys):
    Path("code").mkdir()
    Path("code/neighbour.py").write_text("")
    path = named_copy("code/mine.py", "the loss").path
    path.write_text(path.read_text().replace("import itertools\n", "import itertools\nimport neighbour\n", 1))
    assert Job(path, "--run-dir run --total-timesteps 1 --eval-episodes 0".split()).wait() == 0
    exported("run", code=2)
    assert "No module named 'neighbour'" in capsys.readouterr().err
    exported("run", "--script", path)
    assert Path("policy.onnx").exists()


def test_a_file_that_acts_otherwise_is_not_written(monkeypatch, capsys):
    run, forward = trained(PPO, "--env-id Pendulum-v1"), export.Graph.forward
    Path("policy.onnx").write_text("earlier")
    monkeypatch.setattr(export.Graph, "forward", lambda self, *inputs: (forward(self, *inputs)[0] / 2,))
    exported(run, code=2)
    assert "where load_policy gives" in capsys.readouterr().err and Path("policy.onnx").read_text() == "earlier"


def test_bad_requests(capsys):
    run = trained(PPO)
    Path("damaged").mkdir()
    Path("damaged/checkpoint.pt").write_text("?")
    requests = {"no checkpoint.pt": ["nowhere"], "cannot read": ["damaged"], "no script": [run, "--script", "gone.py"]}
    for message, words in (requests | {"has no load_policy": [run, "--script", stored(1) / "ppo/ppo.py"]}).items():
        exported(*words, code=2)
        assert message in capsys.readouterr().err and not Path("policy.onnx").exists()

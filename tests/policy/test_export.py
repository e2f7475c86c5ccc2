"""tools/export.py, whose files are played here with onnxruntime."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from copies import edited
from diaries import assert_same_action, evaluated_episodes
from drawn import TASK, nested, simple_spaces
from gymnasium import spaces
from harness import ROOT, Script, trained
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from stored import unpacked

import ppo
from onefile_rl.policy import export
from onefile_rl.policy.graph import named_parts

pytestmark = pytest.mark.slow
PPO, PPG = Script(ROOT / "ppo.py"), Script(ROOT / "ppg.py")
RANDOM, MASKED = "--env-id probes:Random-v0", "--env-id masked_envs:Masked-v0"
PENDULUM = "--env-id Pendulum-v1", {"max_episode_steps": 70}


def exit_code(*words):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["export.py", *map(str, words), "--out", "policy.onnx"])
        return export.main()


def check_against_evaluation(module, run, *words):
    """Export, and play. Returns the width of each input."""
    assert exit_code(run, *words) == 0
    session = onnxruntime.InferenceSession("policy.onnx")
    inputs = {x.name: x.shape[1:] for x in session.get_inputs()}
    dtypes = {name: x.dtype for name, x in named_parts(module.load_policy(run).spaces[0], "obs").items()}
    for episode in evaluated_episodes(module, run):
        state = {"state": np.zeros((1, *inputs["state"]), np.float32)} if "state" in inputs else {}
        for obs, info, action in episode:
            shown = named_parts(obs, "obs") | info
            feed = {name: np.asarray(shown[name], dtypes.get(name, bool))[None] for name in inputs.keys() - state}
            results = dict(zip((x.name for x in session.get_outputs()), session.run(None, feed | state), strict=True))
            state = {"state": results.pop("next_state")} if state else {}
            assert_same_action({name: x[0] for name, x in results.items()}, named_parts(action, "action"))
    return inputs


KINDS = {  # a state holds a flag, the last action, and the policy's LSTM but not the critic's
    "momentum": (PPO, [*PENDULUM, "--action-momentum 0.9"], {"obs": [3], "state": [1 + 1]}),
    "mask": (PPO, ["--env-id Taxi-v4", {"max_episode_steps": 9}], {"obs": [], "action_mask": [6]}),
    "picture": (PPO, [RANDOM, {"obs": "picture"}], {"obs": [3, 64, 64]}),
    "mask in obs": (
        PPO,
        [MASKED, "--lstm-size 4", {"space": "mixed", "place": "obs", "form": "tuple"}],
        {"obs/t": [1], "obs/action_mask/0": [4], "obs/action_mask/1": [3], "obs/action_mask/2": [2], "state": [14]},
    ),
    "no critic": (
        PPG,
        [RANDOM, "--lstm-size 5 --arch dual --critic-obs keys", {"obs": "nested"}],
        {"obs/a.b/0": [], "obs/a.b/1": [2], "state": [1 + 1 + 2 * 5]},
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_file_acts_as_evaluation_did(kind, capsys):
    script, flags, inputs = KINDS[kind]
    assert check_against_evaluation(script.module, trained(script, *flags)) == inputs
    assert "Executing" not in capsys.readouterr().out and bytes(ROOT) not in Path("policy.onnx").read_bytes()
    model = onnx.shape_inference.infer_shapes(onnx.load("policy.onnx"))
    onnx.checker.check_model(model)
    assert model.ir_version <= 8 and [x.version for x in model.opset_import] == [18]
    assert onnx.TensorProto.DOUBLE not in {x.type.tensor_type.elem_type for x in model.graph.value_info}
    assert not any("critic" in x.name or "value" in x.name for x in model.graph.initializer)


@pytest.mark.exhaustive
@settings(max_examples=25, suppress_health_check=list(HealthCheck))
@given(obs=nested(simple_spaces | st.just(spaces.Discrete(5000))), action=nested(simple_spaces), lstm=st.booleans())
def test_on_drawn_spaces(obs, action, lstm):
    TASK.update(obs=obs, action=action, ends=(0, 4), reward=1, log=os.devnull)
    run = trained(PPO, f"--env-id Witness-v0 --vectorization sync --lstm-size {3 * lstm} --total-timesteps 1")
    assert check_against_evaluation(ppo, run)


def with_counter(increment):
    """The run of a copy whose memory also holds integers and booleans, which matter only late in an episode."""
    step = f"""count = state["count"] * ~start + {increment}
        seen = (state["seen"] & keep) | (count[:, None] == 50)
        return hidden - 2 * seen.float(), dict(seen=seen, count=count, hidden=hidden, cell=cell)"""
    script = edited(
        ('"cell": zeros}', '"cell": zeros, "count": zeros[:, 0].long(), "seen": zeros[:, :1] > 0}'),
        ('return hidden, {"hidden": hidden, "cell": cell}', step),
        ("        self.check_replay(inputs)\n", ""),
    )
    return script.train(PPO.small(), *PENDULUM, "--lstm-size 4 --total-timesteps 32", folder="run").path


def test_an_edited_copy_is_executed_and_its_memory_kept(capsys):
    run = with_counter(1)
    assert check_against_evaluation(export.import_script(Path("my_ppo.py")), run)["state"] == [1 + 1 + 2 * 4 + 2]
    assert "Executing run/my_ppo.py" in capsys.readouterr().out


def test_a_state_that_goes_wrong_late_is_refused_though_the_actions_agree(capsys):
    assert exit_code(with_counter(200_001)) == 2  # float32 holds the count for 83 steps
    assert "count" in capsys.readouterr().err and not Path("policy.onnx").exists()


def test_a_file_that_acts_otherwise_is_not_written(monkeypatch):
    forward = export.Graph.forward
    Path("policy.onnx").write_text("earlier")
    monkeypatch.setattr(export.Graph, "forward", lambda self, *inputs: (forward(self, *inputs)[0] / 2,))
    assert exit_code(trained(PPO, *PENDULUM)) == 2 and Path("policy.onnx").read_text() == "earlier"


def test_each_refusal_names_its_cause_and_a_named_script_finds_its_neighbours(capsys):
    Path("code").mkdir()
    Path("code/neighbour.py").write_text("")
    script = edited(("import itertools\n", "import itertools\nimport neighbour\n"), path="code/mine.py")
    script.run("--run-dir run --total-timesteps 1 --eval-episodes 0")
    Path("code/checkpoint.pt").write_text("?")
    released = unpacked("runs-0.3.0")
    shutil.copytree(released / "masks-lstm", "edited")
    Path("edited/ppo.py").write_text(Path("edited/ppo.py").read_text().replace("nn.Tanh", "nn.Softsign"))
    requests = {
        "CHANGELOG": ["edited"],
        "no checkpoint.pt": ["nowhere"],
        "cannot read": ["code"],
        "no script": ["run", "--script", "gone.py"],
        "neighbour": ["run"],
        "--script": [released / "gru"],
        "upgraded": [released / "gru", "--script", released / "gru/my_ppo.py"],
    }
    for message, words in requests.items():
        assert exit_code(*words) == 2 and message in capsys.readouterr().err and not Path("policy.onnx").exists()
    assert exit_code("run", "--script", script.path) == 0

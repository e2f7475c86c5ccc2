"""--compile is the same algorithm, whatever has been edited."""

import os
import re
import subprocess
import sys

import pytest
import torch
from copies import RECIPES, edited, imported, patched
from harness import CLEANUP, ROOT, Folder, Script, Setup
from launchers import SMALL, succeed, torchrun
from torch.fx.experimental.proxy_tensor import make_fx

from onefile_rl.training.compiling import Compiled
from onefile_rl.training.lstm_operator import register_lstm
from onefile_rl.training.traced_adam import TracedAdam

pytestmark = pytest.mark.slow
PPO, PPG = Script(ROOT / "ppo.py"), Script(ROOT / "ppg.py")
RANDOM, LONGER = "--env-id probes:Random-v0", "--total-timesteps 200"
MEMORY = RANDOM, "--lstm-size 4", {"obs": "nested", "action": "mixed"}
POINT_MASS = "--env-id examples.point_mass:PointMass-v0 --preset robot --mlp-layers 16 16 --critic-obs wind"


def ignore_rounding_in_adam():
    """As PPG's auxiliary phase starts, the KL's gradient is rounding error, which eps=1e-8 scales up to a real step."""

    def init(self, *arguments, **named):
        real(self, *arguments, **named)
        self.param_groups[0]["eps"] = 1e-5

    real, torch.optim.Adam.__init__ = torch.optim.Adam.__init__, init


def trace_only():
    """Capture the graph as usual, and spare the half minute of generating and compiling its C++."""
    import torch._inductor

    ignore_rounding_in_adam()
    torch._inductor.compile = lambda graph, inputs, options: torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def assert_alike(plain, compiled):
    """One gradient step moves a weight by about 1e-3."""
    first, second = plain.checkpoint(), compiled.checkpoint()
    torch.testing.assert_close(second["agent"], first["agent"], rtol=1e-4, atol=5e-5)
    for name in (name for name in first if name.endswith("optimizer")):
        steps = [{i: x["step"] for i, x in each[name]["state"].items() if x.get("step")} for each in (first, second)]
        assert steps[0] == steps[1]
    for tag in (tag for tag in plain.events().Tags()["scalars"] if re.match("losses/|charts/learning", tag)):
        assert compiled.chart(tag) == pytest.approx(plain.chart(tag), rel=2e-3, abs=1e-4), tag


def compare(script, *flags, prepare=ignore_rounding_in_adam, uncaptured=()):
    """Train both ways. Returns the names of the graphs that were compiled."""
    plain, compiled = (script.train(script.small(), LONGER, *flags, x, prepare=prepare) for x in ("", "--compile"))
    assert tuple(re.findall(r"cannot capture (\w+)", compiled.output)) == uncaptured, compiled.output
    assert_alike(plain, compiled)
    return re.findall(r"Compiling (\w+)", compiled.output)


def test_a_run_moves_between_the_modes():
    plain, mixed = Folder("a"), Folder("b")
    for steps, flag in (100, "--no-compile"), (300, "--compile"), (400, "--no-compile"):
        PPO.train(PPO.small(), *MEMORY, f"--total-timesteps {steps}", folder=plain.path)
        output = PPO.train(PPO.small(), *MEMORY, f"--total-timesteps {steps}", flag, folder=mixed.path).output
        assert re.findall(r"Compiling (\w+)", output) == ["act", "gradient_step"] * (flag == "--compile")
        assert_alike(plain, mixed)


SETTINGS = {  # the script, the most graphs, and the flags
    "adaptive-rate": ("ppo", 2, RANDOM, "--adaptive-kl 0.01 --clip-vloss", {"obs": "nested", "action": "box"}),
    "kl-stop": ("ppo", 2, "--target-kl 0.0005 --update-epochs 4 --max-grad-norm 0"),
    "uneven": ("ppo", 3, RANDOM, "--num-minibatches 3", {"obs": "discrete", "action": "multi-discrete"}),
    "empty": ("ppo", 2, RANDOM, "--num-steps 2 --num-minibatches 8 --total-timesteps 40", {"end": 0.9}),
    "masks": ("ppo_multigpu", 2, "--env-id masked_envs:Masked-v0 --lstm-size 4"),
    "simulator": ("ppo", 2, POINT_MASS, {"max_episode_steps": 5}),
    "nature": ("ppo", 2, RANDOM, "--learning-rate 3e-4 --hidden-size 16", {"obs": "picture", "action": "multi-binary"}),
    "impala": ("a2c_gae", 2, RANDOM, "--learning-rate 3e-4 --hidden-size 16 --encoder impala", {"obs": "grid"}),
    "ppg-epochs-and-pieces": ("ppg", 5, RANDOM, "--e-value 2 --n-aux-grad-accum 2 --arch dual", {"action": "mixed"}),
    "ppg-memory": ("ppg", 3, RANDOM, "--lstm-size 4 --arch detach --norm-adv"),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("setting", SETTINGS)
def test_each_kind_of_network_action_and_update(setting):
    name, graphs, *flags = SETTINGS[setting]
    assert 2 <= len(compare(Script(ROOT / f"{name}.py"), *flags)) <= graphs


@pytest.mark.exhaustive
def test_two_ranks():
    flags = SMALL, LONGER, RANDOM, {"action": "box"}
    plain = Folder(succeed(torchrun(2, *flags)).path.rename("plain"))
    assert_alike(plain, succeed(job := torchrun(2, *flags, "--compile")))
    assert re.findall(r"Compiling (\w+)", job.output) == ["act", "backpropagate"] and "cannot capture" not in job.output


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe(name):
    script = patched(name)
    flags = ["--env-id Pendulum-v1 --ent-coef 0.1"]
    if name in ("gru", "transformer"):
        flags.append("--lstm-size 4")
    if name == "entity-encoder":
        flags.append("--env-id examples.forage:Forage")
    if name == "distillation":
        flags.append(f"--distill-steps 150 --teacher {script.train(script.small(), *flags).path}")
    if name == "pqn":  # it has no Box actions and no entropy bonus
        flags = []
    if name == "muon":  # only Adam's step can be captured
        assert compare(script, *flags, uncaptured=("gradient_step",)) == ["act"]
        return
    # One more graph for a number or a loss that changes, and for the first compiled action that returns to a memory.
    assert 2 <= len(compare(script, *flags)) <= 2 + (name in ("entropy-schedule", "distillation", "gru", "transformer"))


ADAM = "torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)"
LOSS, STEP, ACT = "    entropy = policy.entropy()\n", "    optimizer.step()\n", "            choice, state = "
READY = "        if args.eval_only:\n            return run.report_evaluation()\n"
CAPTURED = {
    "adamw": [(ADAM, "torch.optim.AdamW(agent.parameters(), 1e-3, eps=1e-5, weight_decay=1.0)")],
    "groups-and-decay": [
        (ADAM, "torch.optim.Adam(agent.actor.parameters(), 1e-3, eps=1e-5, weight_decay=0.1)"),
        (READY, f"{READY}        optimizer.add_param_group(dict(params=agent.critic.parameters(), lr=0.0))\n"),
    ],
    "after-the-step": [(STEP, f"{STEP}    agent.value_layer.weight.detach().clamp_(-0.1, 0.1)\n")],
    "a-frozen-layer": [(READY, f"{READY}        agent.actor.requires_grad_(False)\n")],
    "a-change-within-a-rollout": [
        (ACT, f"            agent.shift = torch.randn(2) * 3\n{ACT}"),
        ("self.policy_layer(self.actor(features))", "self.policy_layer(self.actor(features)) + self.shift.clone()"),
    ],
}
UNCAPTURED = {
    "rmsprop": [(ADAM, "torch.optim.RMSprop(agent.parameters(), 1e-3, eps=1e-5)")],
    "a-branch-on-a-value": [(LOSS, f"{LOSS}    if ratio.max() > 1.01:\n        entropy = 5 * entropy\n")],
    "no-argument": [(READY, f"{READY}        agent.own = optimizer\n"), (STEP, "    agent.own.step()\n")],
    "a-rate-set-inside": [(STEP, f'    optimizer.param_groups[0]["lr"] = 1e-2\n{STEP}')],
    "numpy-noise": [(LOSS, f"{LOSS}    entropy = entropy * torch.from_numpy(np.random.randn(1))\n")],
    "a-hook": [(READY, f"{READY}        agent.value_layer.weight.register_hook(torch.neg)\n")],
    "a-long-loop": [(LOSS, f"{LOSS}    for _ in range(40):\n        value = value - agent.value_layer.bias / 40\n")],
}


@pytest.mark.sampled
@pytest.mark.parametrize("edit", [*UNCAPTURED, *CAPTURED])
def test_an_edit_is_captured_or_runs_as_it_is_with_one_notice(edit):
    script = edited(*(CAPTURED | UNCAPTURED)[edit])
    graphs = compare(script, prepare=trace_only, uncaptured=("gradient_step",) * (edit in UNCAPTURED))
    assert graphs == ["act"] + ["gradient_step"] * (edit in CAPTURED)


@pytest.mark.exhaustive
def test_a_number_that_needs_a_graph_for_each_value_is_given_up():
    script = edited(("with_scheduled_gamma(args, remaining), run", "replace(args, clip_coef=remaining / 50), run"))
    graphs = compare(script, "--total-timesteps 400", prepare=trace_only, uncaptured=("gradient_step",))
    assert graphs.count("gradient_step") == 8


def test_it_is_refused_without_a_compiler():
    command, environment = [sys.executable, PPO.path, "--compile"], os.environ | {"CXX": "/no/such/compiler"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 2 and "install g++" in result.stderr and not os.listdir()


def test_the_graphs_are_fit_for_cuda_graphs(monkeypatch):
    """On the meta device, to read a value is an error. No tensor may be on the host, and no shape may vary."""

    def inspect(graph, inputs):
        with torch._guards.tracing(None):
            operators.append({str(node.target) for node in make_fx(graph)(*inputs).graph.nodes})
        values = [node.meta["example_value"] for node in graph.graph.nodes if "example_value" in node.meta]
        tensors = [x for x in torch.utils._pytree.tree_leaves(values) if x is not None]
        assert all(x.is_meta and all(isinstance(size, int) for size in x.shape) for x in tensors)
        return graph

    monkeypatch.setattr("torch.nn.utils.clip_grad._device_has_foreach_support", lambda device: True)
    register_lstm(PPO.module.replay_lstm)  # another script's, in the same process
    setup, operators = Setup(imported(PPO), *MEMORY), []
    module, agent = setup.module, setup.agent
    batch = module.tree_map(lambda x: x.to("meta"), setup.batch())
    optimizer = torch.optim.Adam(agent.to("meta").parameters())
    stand_in, step = TracedAdam(optimizer), module.tree_map(lambda x: x[0], batch)
    act, learn = (torch.compile(f, fullgraph=True, backend=inspect) for f in (module.act, module.gradient_step))
    register_lstm(module.replay_lstm)
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        for optimizer.param_groups[0]["lr"] in 1e-3, 2e-3, 3e-3:
            act(agent, step)
            learn(module.ppo_loss, agent, stand_in.refreshed(), batch, setup.args)
    acting, learning = operators
    assert {"aten.exponential_.default", "aten.randn_like.default"} <= acting, "the noise is drawn inside the graph"
    assert any(re.match(r"onefile_rl.lstm.*gradients", name) for name in learning)


def test_a_graph_serves_any_number_of_threads_but_only_its_own_grad_mode(capsys):
    compiled, x = Compiled(lambda x: (x * 2).sum(0)), torch.ones(500, 300, requires_grad=True)
    CLEANUP.callback(torch.set_num_threads, torch.get_num_threads())
    with torch.no_grad():
        for threads in 1, 1, 1, 3, 2, 1:
            torch.set_num_threads(threads)
            assert (compiled(x) == 1000).all()
    assert compiled(x).requires_grad
    assert capsys.readouterr().out.count("Compiling") == 1

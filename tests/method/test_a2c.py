import math

import pytest
import torch
from harness import Setup
from in_process import again, train
from reference import gradient, log_prob_and_entropy

pytestmark = pytest.mark.scripts("a2c_gae")


def test_one_whole_step_by_hand(script):
    """With all weights zero, V is the value bias and the policy is the softmax of the policy biases."""
    flags = "--env-id probes:Constant-v0 --num-envs 1 --num-steps 3 --gamma 0.5 --gae-lambda 0.5"
    setup = Setup(script, flags, "--vf-coef 0.5 --ent-coef 0.1 --max-grad-norm 0 --no-norm-reward")
    agent = setup.agent
    for parameter in agent.parameters():
        parameter.data.zero_()
    agent.value_layer.bias.data[0], agent.policy_layer.bias.data[1] = 2, math.log(3)  # probabilities 1/4 and 3/4
    rollout = setup.collect() | dict(
        action=torch.tensor([1, 0, 1]).view(3, 1, 1),
        reward=torch.tensor([[3.0], [6.0], [99.0]]),
        terminated=torch.tensor([[False], [True], [False]]),
        valid=torch.tensor([[True], [True], [False]]),
    )
    logged = setup.update(torch.optim.SGD(agent.parameters(), 1), rollout)[1]

    # TD errors are 3 + 0.5 x 2 - 2 = 2 and 6 - 2 = 4, so the advantages are 2 + 0.25 x 4 = 3 and 4.
    assert logged["losses/policy_loss"] == pytest.approx(-(3 * math.log(0.75) + 4 * math.log(0.25)) / 2)
    assert logged["losses/value_loss"] == pytest.approx((9 + 16) / 4)
    assert agent.value_layer.bias.item() == pytest.approx(2 + 0.5 * 3.5)
    change = (3 * 0.25 - 4 * 0.75) / 2 + 0.1 * -0.25 * 0.75 * math.log(3)  # of action 1's logit: policy, then entropy
    assert agent.policy_layer.bias.tolist() == pytest.approx([-change, math.log(3) + change], abs=1e-6)


def test_loss_equals_a_plain_one(script):
    flags = "--env-id probes:Random-v0 --ent-coef 0.3 --vf-coef 0.7 --norm-adv --max-grad-norm 0", {"action": "mixed"}
    setup = Setup(script, *flags, "--bound-coef 0")  # test_bounds.py has that term
    setup.perturb()
    batch, _ = setup.update(torch.optim.SGD(setup.agent.parameters(), 0))
    log_prob, entropy = (x[batch["valid"]] for x in log_prob_and_entropy(setup.agent, batch))
    error = (batch["return"] - setup.outputs(batch)[1])[batch["valid"]]
    advantage = ((error - error.mean()) / error.std(correction=0)).detach()
    expected = gradient((-log_prob * advantage + 0.7 * error**2 / 2 - 0.3 * entropy).mean(), setup.agent)
    torch.testing.assert_close(torch.cat([p.grad.flatten() for p in setup.agent.parameters()]), expected)


def test_the_average_reward_finds_the_best_rate_and_is_saved(script):
    flags = "--env-id probes:Loop-v0 --gamma 1 --no-norm-reward --average-reward-lr 0.05 --total-timesteps 60000"
    run = train(
        script,
        flags,
        "--num-envs 16 --num-steps 16 --log-interval 5000 --eval-episodes 1 --eval-max-steps 100 --eval-greedy",
    )
    assert run.chart("rollout/average_reward")[-1, 1] == pytest.approx(2, abs=0.05)
    assert run.json("eval")["returns"] == [200]
    again(script, run, f"--total-timesteps {run.step() + 1}")
    assert run.chart("rollout/average_reward")[-1] == pytest.approx([run.step(), 2], abs=0.05)


def test_histograms_come_at_the_interval_and_files_stay_small(script):
    run = script.train("--total-timesteps 50000 --num-steps 16 --eval-episodes 0 --adam-beta1 0.3 --adam-eps 0.01")
    for name in "reward", "value", "value_target", "td_error":
        points = run.events().Histograms(f"histograms/{name}")
        assert len(points) == 10 and all(200 < point.histogram_value.num <= 256 for point in points)
    assert sum(path.stat().st_size for path in run.path.glob("events*")) < 50_000  # under 1 MB a million steps
    assert run.checkpoint()["optimizer"]["param_groups"][0]["betas"][0] == 0.3
    assert run.checkpoint()["optimizer"]["param_groups"][0]["eps"] == 0.01

"""A Normalizer, optimisers and images of the user's own carry through a run, or are refused by name."""

import textwrap

import imageio.v2 as imageio
import numpy as np
import onnxruntime
import pytest
import torch
from copies import PLAIN, edited, imported, train_with_a_stop
from harness import ROOT, Job
from in_process import refusal, run, train
from launchers import SMALL, succeed, torchrun
from manual import example

ADAM = "        optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)\n"
RESTORE = "run.restore(agent, optimizer=optimizer"
GROUPS = ADAM, textwrap.indent(example("modifying", "groups = "), " " * 8)
SECOND = RESTORE, f"second = torch.optim.SGD(agent.critic.parameters(), 0.5, momentum=0.9)\n        {RESTORE}"
NAMED = "optimizer=optimizer", "optimizer=optimizer, second=second"
RANKS = ROOT / "ppo_multigpu.py"


def with_normalizer(code):
    return ("def range_of(", f"{code}\n\ndef range_of("), ("= Normalizer(self.size", "= RangeNormalizer(self.size")


def before_record(*lines):
    return "run.record(rollout, metrics)\n", "\n            ".join([*lines, "run.record(rollout, metrics)\n"])


RANGE = with_normalizer(example("modifying", "class RangeNormalizer"))


def rates(folder):
    return [x["lr"] for name in ("optimizer", "second") for x in folder.checkpoint()[name]["param_groups"]]


@pytest.mark.slow
def test_the_manual_s_normalizer_and_groups_are_continued_loaded_and_exported():
    script = edited(*RANGE, GROUPS)
    run = train_with_a_stop(script, 320, PLAIN.small(), "--env-id Pendulum-v1")
    before, after = (x["agent"]["encoder.parts.obs.normalizer.high"] for x in (run.stopped, run.checkpoint()))
    assert (after >= before).all() and before.max() > 1
    policy = imported(script).module.load_policy(run.path)
    assert policy.agent.encoder.parts["obs"].normalizer(after).tolist() == [1] * 3
    assert Job(ROOT / "tools/export.py", [run.path, "--out policy.onnx"]).wait() == 0
    obs = np.float32([[0.6, -0.8, 3]])
    (action,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"obs": obs})
    np.testing.assert_allclose(action, policy(obs, batched=True), atol=1e-5)


@pytest.mark.slow
def test_they_compile():
    script = edited(*RANGE, GROUPS)
    plain, compiled = (script.train(PLAIN.small(), "--hidden-size 8", flag) for flag in ("", "--compile"))
    assert compiled.output.count("Compiling") == 2 and "Warning" not in compiled.output
    torch.testing.assert_close(compiled.checkpoint()["agent"], plain.checkpoint()["agent"], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("schedule", ["--anneal-lr", "--adaptive-kl 10", "--adaptive-kl 1e-12"])
def test_a_schedule_keeps_the_proportions_of_all_rates_through_a_stop(schedule):
    run = train_with_a_stop(edited(GROUPS, SECOND, NAMED), 320, PLAIN.small(), "--learning-rate 0.005", schedule)
    first, head, second = rates(run)
    assert first != 0.005 and (head, second) == pytest.approx((10 * first, 100 * first))


@pytest.mark.scripts("ppo", "ppo_multigpu")
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("count", "+= len(rows)"),
        ("low", "= rows.amin(0)"),
        ("seen", "[0] += 1"),
        ("rms", ".count += 1"),
        ("lost", "+= 1"),
    ],
)
def test_a_normalizer_that_learns_outside_its_buffers_is_refused(script, name, change):
    code = f"""class RangeNormalizer(Normalizer):
    def __init__(self, *options):
        super().__init__(*options)
        self.count, self.seen, self.rms = 0, np.zeros(1), gym.wrappers.utils.RunningMeanStd()
        self.lost = nn.Buffer(torch.zeros(1), persistent=False)

    def observe(self, rows):
        self.{name} {change}
"""
    assert f"RangeNormalizer.{name} " in refusal(imported(edited(*with_normalizer(code), source=script.path)))


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ([SECOND], "SGD in `second`"),
        ([(RESTORE, f"more = dict(a=[torch.optim.SGD(agent.parameters())]); {RESTORE}")], "SGD in `more`"),
        ([(RESTORE, f"{RESTORE}, cosine=torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)")], "--no-anneal-lr"),
        ([(RESTORE, f"cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9); {RESTORE}")], "cosine"),
        ([("envs = run.start()", "agent.own = torch.optim.SGD(agent.parameters()); envs = run.start()")], "own"),
        ([SECOND, NAMED, ("SGD(agent.critic.", "SGD(nn.Linear(1, 1).")], "second trains weights"),
    ],
)
def test_an_optimiser_that_would_lose_something_is_refused(changes, name):
    assert name in refusal(imported(edited(*changes)))


@pytest.mark.parametrize(("changes", "name"), [([GROUPS], "optimizer"), ([SECOND, NAMED], "second")])
def test_a_run_is_not_continued_with_other_optimisers(changes, name):
    folder = train(PLAIN)
    assert f"no {name} like this" in refusal(imported(edited(*changes)), "--run-dir", folder.path)


@pytest.mark.slow
def test_on_ranks_a_normalizer_sees_all_rows_and_a_second_optimiser_stays_equal():
    counts = "        self.low = torch.cat", "        super().observe(rows)\n        self.low = torch.cat"
    step = "gradient_step(ppo_loss, agent, second, next(minibatches(batch, args)), args, run)"
    dump = "torch.save(agent.state_dict(), f'rank-{ranks.rank}.pt')"
    script = edited(*RANGE, counts, GROUPS, SECOND, NAMED, before_record(step, dump), source=RANKS)
    run = succeed(torchrun(2, SMALL, "--env-id Pendulum-v1 --hidden-size 8", script=script.path))
    torch.testing.assert_close(torch.load("rank-0.pt"), torch.load("rank-1.pt"), atol=0, rtol=0)
    assert run.checkpoint()["agent"]["encoder.parts.obs.normalizer.moments"][0].tolist() == [run.step()] * 3
    assert run.checkpoint()["second"]["state"][0]["momentum_buffer"].any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ([SECOND, NAMED, before_record("ppo_loss(agent, batch, args)[0].mean().backward(); second.step()")], "critic"),
        ([("self.add(limit_outliers(rows, self.spread))", "self.mean.copy_(rows.mean(0))")], "normalizer.mean"),
    ],
)
def test_ranks_that_part_are_stopped_and_told_where(changes, name):
    job = torchrun(2, SMALL, script=edited(*changes, source=RANKS).path)
    assert job.wait(90) != 0 and job.output.count("Error: the ranks' copies of") == 1 and name in job.output


def test_images_are_logged_as_images():
    images = {
        "bytes": ("np.full((5, 7, 3), [1, 2, 250], np.uint8)[::-1]", (5, 7), [1, 2, 250]),
        "colours first": ("torch.tensor([0, 0.2, 1]).view(3, 1, 1).expand(3, 5, 7)", (5, 7), [0, 51, 255]),
        "weights": ("0 * agent.policy_layer.weight + 4", (2, 64), [255] * 3),
        "grid": ("np.ones((5, 7, 4), bool)", (5, 28), [255] * 3),
        "stack": ("torch.zeros(4, 5, 7)", (5, 28), [0] * 3),
    }
    lines = [f"metrics[{tag!r}] = {code}" for tag, (code, _, _) in images.items()]
    folder = train(imported(edited(before_record(*lines, "metrics['returns'] = rollout['value']"))))
    for tag, (_, shape, colour) in images.items():
        image = imageio.imread(folder.events().Images(tag)[-1].encoded_image_string)
        assert image.shape[:2] == shape and (image == colour).all()
    assert folder.events().Tags()["histograms"] == ["returns"]
    assert "metric bad" in run(imported(edited(before_record("metrics['bad'] = torch.ones(9)"))), code=2)


@pytest.mark.slow
def test_wandb_gets_an_image():
    folder = edited(before_record("metrics['seen'] = np.eye(5)")).train(PLAIN.small(), "--track")
    (path, *_) = folder.path.glob("wandb/offline-run-*/files/media/images/seen*.png")
    assert np.array_equal(imageio.imread(path), 255 * np.eye(5))


def test_a_loss_may_chart_a_mean_as_well_as_a_number_for_each_step():
    line = "    return loss, charted\n"
    mine = edited((line, "    charted['mean'] = entropy[batch['valid']].mean()\n" + line))
    folder = mine.train(mine.small(), folder="run")
    assert folder.chart("losses/mean") == pytest.approx(folder.chart("losses/entropy"))

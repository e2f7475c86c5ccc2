"""Each classic bug, planted alone in a copy of ppo.py, must fail a probe with a fitting hint."""

import re
import shutil
import subprocess
import sys

import pytest
from copies import plant
from harness import ROOT
from stored import stored

BUGS = {
    "flipped advantage": (
        'batch["return"] = batch["value"] + batch["advantage"]',
        'batch["return"] = batch["value"] + batch["advantage"]; batch["advantage"] = -batch["advantage"]',
        "discrete_action",
        "flipped",
    ),
    "done flag off by one": (
        "next_values * ~terminated",
        "next_values * ~terminated.roll(1, 0)",
        "discount",
        "on its own step",
    ),
    "truncation as termination": (
        "next_values * ~terminated",
        "next_values * ~(terminated | truncated)",
        "time_limit",
        "treated as termination",
    ),
    "trace crosses a time limit": (
        "gae_lambda * ~(terminated | truncated)",
        "gae_lambda * ~terminated",
        "time_limit",
        "GAE trace stop",
    ),
    "wrong discount": (
        "args.gamma * next_values",
        "args.gamma**2 * next_values",
        "discount",
        "is the discount right",
    ),
    "reset steps trained on": (
        """weights = batch["valid"] / batch["valid"].sum()""",
        """weights = torch.ones_like(loss) / loss.numel()""",
        "discount",
        "reset steps masked",
    ),
    "reset steps counted": (
        "valid.sum(1).tolist()",
        "(valid | True).sum(1).tolist()",
        "counted",
        "reset steps counted",
    ),
    "memory not cleared": ('step["start"], state)', 'step["start"] & False, state)', "cleared", "memory cleared"),
    "memory not cleared in acting": ("keep = ~start.unsqueeze(-1)", "keep = 1", "cleared", "memory cleared"),
    "memory not cleared in replay": (
        "self.cell, xs, starts,",
        "self.cell, xs, starts & False,",
        "replay",
        "memory resets",
    ),
    "memory not carried": (
        "choice, state = compiled",
        "choice, _ = compiled",
        "recalls",
        "state carried",
    ),
    "normaliser not saved": (
        "nn.Buffer(torch.zeros(size, dtype=dtype))",
        "nn.Buffer(torch.zeros(size, dtype=dtype), persistent=False)",
        "resumes",
        "normaliser saved",
    ),
    "statistics move before the update": (
        "batch, losses = update(",
        "update_normalizers(agent, make_batch(rollout, rewards, args)); batch, losses = update(",
        "replay",
        "same observation statistics",
    ),
    "entropy sign": ("- args.ent_coef * entropy", "+ args.ent_coef * entropy", "entropy", "sign of the entropy"),
    "actions not clipped": (
        "np.fmin(np.fmax(self.centre + self.radius * x, self.low), self.high)",
        "self.centre + self.radius * x",
        "continuous_action",
        "illegal action",
    ),
    "action offset ignored": ('x.astype(int) + getattr(space, "start", 0)', "x", "discrete_action", "illegal action"),
    "environments not seeded": ("call_env(vector.reset, seed=seeds)", "vector.reset()", "seed_repeats", "both seeded"),
    "episode counters not reset": (
        "self.scores[self.start] = 0",
        "pass",
        "counted",
        "counters reset",
    ),
    "scaled rewards clipped": (
        "rewards / torch.max(statistics.std, torch.max(statistics.peak, largest_reward) / 10)",
        "(rewards / self.statistics.std).clamp(-10, 10)",
        "rare_reward",
        "clipped to the same",
    ),
    "offset lost": ("self.dtype = np.float64", "pass", "offset_and_scale", "cast to float32"),
    "one bound ignored": ("np.clip(0, self.low + 1, self.high - 1)", "0", "half_open", "all lie outside"),
    "optimiser not restored": ("part.load_state_dict(stored[name])", "pass", "resumes", "optimiser restored"),
}


def run_probes(path, *options):
    command = [sys.executable, "-m", "pytest", f"--script={path}", "-p", "no:cacheprovider", *options]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_every_bug_still_has_its_place(tmp_path):
    for old, new, *_ in BUGS.values():
        compile(plant(old, new, tmp_path / "planted.py").read_text(), "planted.py", "exec")


@pytest.mark.exhaustive
def test_a_copy_with_other_names_passes(tmp_path):
    source = (ROOT / "ppo.py").read_text()
    source = re.sub(r"\b(compute_gae|ppo_loss|Agent|Args|parse_args|collect|Run|train)\b(?!=)", r"my_\1", source)
    (tmp_path / "my copy.py").write_text(source)
    result = run_probes(tmp_path / "my copy.py")
    assert result.returncode == 0 and "19 passed" in result.stdout, result.stdout


@pytest.mark.exhaustive
@pytest.mark.parametrize("run", ["ppo-box", "two-ranks", "ppg-detach", "a2c-lstm"])
def test_a_copy_of_a_released_script_passes(run, tmp_path):
    (released,) = (stored(1) / run).glob("*.py")
    result = run_probes(shutil.copy(released, tmp_path / "released.py"))
    assert result.returncode == 0, result.stdout


@pytest.mark.exhaustive
@pytest.mark.parametrize("bug", BUGS)
def test_the_probes_catch_and_name(bug, tmp_path):
    old, new, probe, hint = BUGS[bug]
    result = run_probes(plant(old, new, tmp_path / "planted.py"), "-k", probe)
    assert result.returncode == 1 and hint in result.stdout, result.stdout

import json
import os
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest
import torch
from harness import ROOT, Script
from hypothesis import given
from hypothesis import strategies as st
from made_runs import cells, counts, curves, make_run, plot
from stored import stored

from onefile_rl.report import csv_files, estimates, groups
from onefile_rl.report.csv_files import read_episodes
from onefile_rl.report.errors import ReadError
from onefile_rl.report.measures import choose_metric, measure
from onefile_rl.report.run_folders import read_runs
from onefile_rl.report.script_defaults import read_defaults

CSV = "global_step,return,length,seconds\n900,-1.5,900,0.250\n2100,1234.125,1200,1.500\n"


def test_the_table_shows_every_run_as_what_it_is():
    for seed, final in enumerate([1, 2, 3, 10]):
        make_run(f"a{seed}", [-50, final - 1, final + 1], num_threads=seed)
    make_run("cut", [1000], finished=False)
    make_run("empty", [], finished=False)
    make_run("single", [5, 7], clip_coef=0.3)
    make_run("live", [4], finished=False, env_id="B|$x^-v0")
    make_run("nothing", [], env_id="C-v0")
    lines = plot("runs runs/a0 --window 2 --out x.png").splitlines()
    rows = [[cell.strip() for cell in line[1:-1].split(" | ")] for line in lines[2:6]]
    assert rows[0][:4] == ["A-v0", "clip-coef=0.2", "4", "4"]
    assert rows[0][5:] == ["1 / 2 / 3 / 10", "1.0", "1 unfinished, not counted; 1 with no episode"]
    assert rows[1][1:] == ["clip-coef=0.3", "1", "6", "", "6", "0.5", "one seed, so no interval"]
    assert rows[2][0] == r"B\|$x^-v0" and rows[2][7].startswith("unfinished")
    assert rows[3][2:] == ["0", "", "", "", "", "1 with no episode"] and "last 2 episodes" in lines[-1]
    assert "| 4 | 2.5 |" in plot("runs --window 2 --statistic iqm --x seconds --out x.svg")


def test_a_seed_continued_on_several_ranks_stays_in_its_group():
    make_run("a", [1])
    make_run("b", [1], sync_frac=1.0, local_num_envs=None, backend=None, dist_timeout=300)
    make_run("c", [1], sync_frac=0.5, local_num_envs=None, backend=None, dist_timeout=300)
    assert [len(group.runs) for group in groups.group_runs(read_runs([Path("runs")]))] == [2, 1]


def test_runs_from_before_a_flag_was_added_stay_in_their_group():
    added = dict(mlp_layers=[], activation="tanh", critic_obs=[], adaptive_kl=None, mask_actions=False)
    make_run("a", [1])
    make_run("b", [1], **added)
    make_run("c", [1], **added | {"mask_actions": True})
    assert counts() == [("mask-actions=False", 2), ("mask-actions=True", 1)]


def test_runs_of_an_edited_script_are_not_averaged_in_silence():
    for name in "abc":
        make_run(name, [1])
    Path("runs/a/ppo.py").write_bytes(b"clip = 1\n")
    Path("runs/b/ppo.py").write_bytes(b"clip = 1\r\n")
    assert "versions" not in plot("runs")
    Path("runs/c/ppo.py").write_bytes(b"clip = 2\n")
    assert "mixes 2 versions of the script" in plot("runs")


def test_curves_are_trailing_means():
    make_run("a", [0, 2, 4, 12])
    assert curves("--window 2") == {"a": [[10, 0], [20, 1], [30, 3], [40, 8]]}


def test_the_interval_matches_theory_for_many_seeds():
    values = np.random.default_rng(0).normal(5, 2, 400)
    centre, low, high = estimates.summarise(values, "mean")
    assert (centre - low, high - centre) == pytest.approx([1.96 * values.std() / 20] * 2, rel=0.1)


@pytest.mark.slow
def test_real_runs_in_each_format():
    runs = stored(1)
    output = subprocess.check_output([sys.executable, ROOT / "tools/plot.py", runs, "--out", "new/x.png"], text=True)
    assert output.count("probes:Sign-v0") == 3 and imageio.imread("new/x.png").std() > 5
    os.symlink(runs, "runs")
    for suffix, start in ("pdf", b"%PDF"), ("svg", b"<?xml"):
        plot(f"runs --out x.{suffix}")
        assert Path(f"x.{suffix}").read_bytes().startswith(start)


def test_bad_folders():
    assert "no run folder in missing" in plot("missing", code=2)
    make_run("a", [1])
    Path("runs/a/config.json").write_text("{")
    assert "runs/a/config.json" in plot("runs", code=2)


@pytest.mark.parametrize(
    "data",
    [
        CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        CSV.replace("\n", "\r").encode(),
        CSV.strip().encode(),
        CSV.replace(",", "\t").encode("utf-16"),
        b"\xfe\xff" + CSV.replace("\n", "\r\n").encode("utf-16-be"),
        ("結果\n" + CSV).encode("shift_jis"),
        CSV.replace("-", "\N{MINUS SIGN}").encode(),
        ("sep=;\n" + CSV.replace(",", ";").replace(".", ",")).encode(),
        ("Résultats,,,\n\n" + CSV + ",,,\n").encode("cp1252"),
        b'"",Return,Global Step,seconds,length\n0,"-1.5",9.00E+02,0.25,900\n1,1234.125,2100.0,1.5,1200\n',
    ],
)
@pytest.mark.parametrize("is_long", [False, True])
def test_a_file_saved_again_reads_the_same(data, is_long, monkeypatch):
    if is_long:
        monkeypatch.setattr(csv_files, "BLOCK_SIZE", 40)
    Path("x.csv").write_bytes(data)
    assert read_episodes(Path("x.csv")).to_numpy().tolist() == [[900, -1.5, 900, 0.25], [2100, 1234.125, 1200, 1.5]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV.replace("2100", '"2,100"'), "line 3: global_step '2,100'"),
        (CSV.replace("2100", "2,100"), "line 3: more cells"),
        (CSV.replace(",", ";").replace("2100", "2.100"), "line 3: 2.100 may hold grouped digits"),
        (CSV.replace("-1.5", "#VALUE!"), "line 2: return '#VALUE!'"),
        (CSV.replace("-1.5", ""), "line 2: return is empty"),
        (CSV.replace("2100", "5"), "undo any sorting"),
        (CSV.replace("return", "score"), "no row of headings"),
        ("PK\x03\x04", "workbook"),
    ],
)
@pytest.mark.parametrize("is_long", [False, True])
def test_an_unclear_file_gets_a_message(text, message, is_long, monkeypatch):
    if is_long:
        monkeypatch.setattr(csv_files, "BLOCK_SIZE", 40)
    Path("x.csv").write_text(text)
    with pytest.raises(ReadError, match=message):
        read_episodes(Path("x.csv"))


@given(st.lists(st.floats(-1e12, 1e12), min_size=1))
def test_returns_are_read_as_written(tmp_path_factory, returns):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_text(CSV.split("\n")[0] + "\n" + "".join(f"{i},{x},1,0.5\n" for i, x in enumerate(returns)))
    assert read_episodes(path)["return"].tolist() == pytest.approx(returns, rel=1e-9)


@pytest.mark.slow
def test_a_raised_budget_is_kept_apart_and_missing_rows_are_named():
    script = Script(ROOT / "ppo.py")
    for seed, budget in (1, 192), (2, 192), (3, 96), (3, 192):
        flags = f"--env-id probes:Counter-v0 --seed {seed} --total-timesteps {budget} --run-dir runs/{seed}"
        script.module.train(script.args(flags))
    table = plot("runs --out plot.png")
    assert "| ppo | 2 |" in table and "| earlier-budgets=96 | 1 |" in table

    path = Path("runs/2/episodes.csv")
    rows = path.read_text().splitlines(True)
    path.write_text("".join(rows[:50] + rows[60:]))
    assert f"{path} has 182 of the run's 192 episodes" in plot("runs --out plot.png", code=2)


def test_a_checkpoint_is_read_for_its_count_alone():
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("executed",)

    path = make_run("a", [1]) / "checkpoint.pt"
    others = dict(agent=torch.nn.Linear(2, 2).state_dict(), shape=torch.Size([2]), other=MakesAFolder())
    torch.save(others | dict(progress=dict(episodes=3)), path)
    assert "has 1 of the run's 3 episodes" in plot("runs", code=2) and not Path("executed").exists()

    path.write_bytes(path.read_bytes()[:200])  # damage is no reason to withhold the curve
    assert "| A-v0 | ppo | 1 |" in plot("runs")


def test_a_flag_that_the_plot_has_never_heard_of_is_ignored_at_its_default():
    old = (ROOT / "ppo.py").read_text()
    new = old.replace("    # -- Algorithm", "    novelty: tuple[int, ...] = (1, 2)\n    # -- Algorithm")
    make_run("a", [1], source=old)
    make_run("b", [1], source=new, novelty=[1, 2])
    make_run("c", [1], source=new, novelty=[3])
    assert counts() == [("ppo", 2), ("novelty=[3]", 1)]


@pytest.mark.parametrize("name", ["ppo-box", "ppg-detach", "a2c-lstm", "two-ranks"])
@pytest.mark.parametrize("with_scripts", [True, False])
def test_a_released_run_and_todays_are_one_group(name, with_scripts):
    released = stored(1) / name
    (script,) = released.glob("*.py")
    flags = json.loads((released / "config.json").read_text())["args"]
    source = (ROOT / script.name).read_text()
    same_flags = [] if with_scripts else None  # presets have changed since, so each would otherwise count its own
    make_run("old", [1], source=script.read_text() * with_scripts, given=same_flags, **{"clip_coef": 0.2} | flags)
    defaults = {name: x for name, x in read_defaults(source).items() if name != "eval_only"}
    make_run("new", [1], source=source * with_scripts, given=same_flags, **defaults | flags)
    for is_evaluation in False, True:
        assert len(groups.group_runs(read_runs([Path("runs")]), is_evaluation)) == 1, "add the flag to groups.NEUTRAL"


def test_defaults_are_read_as_the_script_has_them(script):
    module = script.module
    source = Path(module.__file__).read_text()
    for preset, changes in module.PRESETS.items():
        expected = json.loads(json.dumps(module.stored_flags(module.Args(**changes))))
        del expected["exp_name"]  # computed
        assert {name: read_defaults(source, preset)[name] for name in expected} == expected
    free = set(re.findall(r"^    (\w+): Free\[", source, re.MULTILINE))
    assert free - groups.INCIDENTAL - groups.EVALUATION == {"total_timesteps"}


@pytest.mark.parametrize("source", ["def (", "\0", "PRESETS = load()", "PRESETS = {'a': other}", "PRESETS = 1"])
def test_a_script_whose_defaults_cannot_be_read(source):
    assert read_defaults(source, "a") == {}


def test_the_best_checkpoint_is_not_a_run():
    folder = make_run("best", [1])
    (folder / "best").mkdir()
    (folder / "best/checkpoint.pt").touch()
    assert [run.folder for run in read_runs([Path("runs")])] == [folder]


def test_linked_runs_count_once_each():
    for name in "abc":
        make_run(name, [1])
    Path("runs").rename("store")
    make_run("own", [1])
    Path("runs/first").symlink_to("../store/a")
    Path("runs/again").symlink_to("../store/a")
    Path("runs/latest").symlink_to("own")
    assert counts() == [("ppo", 2)]
    assert counts("--label runs=Linked") == [("Linked", 2)]
    Path("runs/all").symlink_to("../store")
    assert counts() == counts("store runs/first") == [("ppo", 4)]


def test_loops_of_links_bring_in_nothing():
    make_run("outside", [1])
    Path("runs").rename("elsewhere")
    folder = make_run("a", [1])
    (folder / "best").mkdir()
    (folder / "best/checkpoint.pt").touch()
    Path("shelf").mkdir()
    links = {"runs/a/up": "..", "runs/out": "..", "runs/self": "self", "runs/shelf": "../shelf"}
    links |= {"shelf/back": "../runs", "runs/0-winner": "a/best"}
    for link, target in links.items():
        Path(link).symlink_to(target)
    assert counts() == [("ppo", 1)]


def test_memory_holds_one_run_at_a_small_multiple_of_its_file(monkeypatch):
    monkeypatch.setattr(csv_files, "BLOCK_SIZE", 100_000)
    returns = np.random.default_rng(0).normal(size=50_000).tolist()
    for name in "abcd":
        size = (make_run(name, returns) / "episodes.csv").stat().st_size
    runs = read_runs([Path("runs")])
    tracemalloc.start()
    try:
        measure(runs, choose_metric("return"), "global_step", Path())
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 3 * size
    assert kept < size / 2
    assert runs[-1].score == pytest.approx(np.mean(returns[-100:]))


def test_labels():
    make_run("x/a", [1], env_id="m:A-v0")
    make_run("y/a", [2], env_id="m:A-v0", clip_coef=0.3)
    make_run("y/b", [3], env_id="B-v0")
    text = plot("runs --label clip-coef=0.2=ε=0.2 runs/y=_wide --label 'A-v0=Task A' --out x.svg")
    assert [row[:2] for row in cells(text)[2:]] == [["B-v0", r"\_wide"], ["Task A", "ε=0.2"], ["Task A", r"\_wide"]]
    assert all(f"<!-- {name}" in Path("x.svg").read_text() for name in ["_wide (n=1)", "ε=0.2 (n=1)", "Task A"])
    assert "one of: clip-coef=0.2; clip-coef=0.3" in plot("runs --label sac=SAC", code=2)
    assert "two groups on m:A-v0" in plot("runs --label runs=All", code=2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--table x.xlsx", ".md, .csv or .tex"),
        ("--table runs/a/episodes.csv", "a run's own record"),
        ("--window 0", "1 or more"),
        ("--normalize A-v0=0:1", "is for --aggregate"),
        *((f"--aggregate --normalize {x}", "lower score first") for x in ["A=1:1", "A=-1:-2", "0:1", "A=0:inf", "A=1"]),
    ],
)
def test_bad_flags(flags, message):
    assert message in plot("runs", flags, code=2)

import json
import os
import subprocess
import sys
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import plot
import pytest
from harness import ROOT, Script
from hypothesis import given
from hypothesis import strategies as st
from run_folders import ReadError, read_episodes, read_runs

CSV = "global_step,return,length,seconds\n900,-1.5,900,0.250\n2100,1234.125,1200,1.500\n"


def make_run(name, returns, finished=True, **settings):
    folder = Path("runs", name)
    folder.mkdir(parents=True)
    settings = dict(env_id="A-v0", exp_name="ppo", seed=name, run_dir=name, clip_coef=0.2) | settings
    (folder / "config.json").write_text(json.dumps({"args": settings}))
    rows = "".join(f"{10 * (i + 1)},{x},10,{30 * i}\n" for i, x in enumerate(returns))
    half_a_row = "" if finished else "99"
    (folder / "episodes.csv").write_text("global_step,return,length,seconds\n" + rows + half_a_row)
    if finished:
        (folder / "summary.json").write_text("{}")


def main(monkeypatch, capsys, flags, code=0):
    monkeypatch.setattr(sys, "argv", ["plot.py", *flags.split()])
    assert plot.main() == code
    return "".join(capsys.readouterr())


def test_the_table_shows_every_run_as_what_it_is(monkeypatch, capsys):
    for seed, final in enumerate([1, 2, 3, 10]):
        make_run(f"a{seed}", [-50, final - 1, final + 1], num_threads=seed)
    make_run("cut", [1000], finished=False)
    make_run("empty", [], finished=False)
    make_run("single", [5, 7], clip_coef=0.3)
    make_run("live", [4], finished=False, env_id="B|$x^-v0")
    make_run("nothing", [], env_id="C-v0")
    lines = main(monkeypatch, capsys, "runs runs/a0 --window 2 --out x.png").splitlines()
    rows = [[cell.strip() for cell in line[1:-1].split(" | ")] for line in lines[2:6]]
    assert rows[0][:4] == ["A-v0", "clip-coef=0.2", "4", "4"]
    assert rows[0][5:] == ["1 / 2 / 3 / 10", "1.0", "1 unfinished, not counted; 1 with no episode"]
    assert rows[1][1:] == ["clip-coef=0.3", "1", "6", "", "6", "0.5", "one seed, so no interval"]
    assert rows[2][0] == r"B\|$x^-v0" and rows[2][7].startswith("unfinished")
    assert rows[3][2:] == ["0", "", "", "", "", "1 with no episode"] and "last 2 episodes" in lines[-1]
    assert "| 4 | 2.5 |" in main(monkeypatch, capsys, "runs --window 2 --statistic iqm --x seconds --out x.svg")


def test_a_seed_continued_on_several_ranks_stays_in_its_group():
    make_run("a", [1])
    make_run("b", [1], sync_frac=1.0, local_num_envs=None, backend=None, dist_timeout=300)
    make_run("c", [1], sync_frac=0.5, local_num_envs=None, backend=None, dist_timeout=300)
    assert [len(group.runs) for group in plot.group_runs(read_runs([Path("runs")]))] == [2, 1]


def test_runs_from_before_a_flag_was_added_stay_in_their_group():
    added = dict(mlp_layers=[], activation="tanh", critic_obs=[], adaptive_kl=None, mask_actions=False)
    make_run("a", [1])
    make_run("b", [1], **added)
    make_run("c", [1], **added | {"mask_actions": True})
    groups = plot.group_runs(read_runs([Path("runs")]))
    assert [(group.label, len(group.runs)) for group in groups] == [("ppo", 2), ("mask-actions=True", 1)]


def test_runs_of_an_edited_script_are_not_averaged_in_silence(monkeypatch, capsys):
    for name in "abc":
        make_run(name, [1])
    Path("runs/a/ppo.py").write_bytes(b"clip = 1\n")
    Path("runs/b/ppo.py").write_bytes(b"clip = 1\r\n")
    assert "versions" not in main(monkeypatch, capsys, "runs")
    Path("runs/c/ppo.py").write_bytes(b"clip = 2\n")
    assert "mixes 2 versions of the script" in main(monkeypatch, capsys, "runs")


def test_curves_are_trailing_means():
    make_run("a", [0, 2, 4, 12])
    xs, ys = plot.curve(read_runs([Path("runs")])[0], "global_step", 2)
    assert (xs.tolist(), ys.tolist()) == ([10, 20, 30, 40], [0, 1, 3, 8])


def test_the_interval_matches_theory_for_many_seeds():
    values = np.random.default_rng(0).normal(5, 2, 400)
    centre, low, high = plot.summarise(values, "mean")
    assert (centre - low, high - centre) == pytest.approx([1.96 * values.std() / 20] * 2, rel=0.1)


@pytest.mark.slow
def test_real_runs_in_each_format(monkeypatch, capsys):
    runs = ROOT / "tests/data/format-1"
    output = subprocess.check_output([sys.executable, ROOT / "tools/plot.py", runs, "--out", "new/x.png"], text=True)
    assert output.count("probes:Sign-v0") == 3 and imageio.imread("new/x.png").std() > 5
    os.symlink(runs, "runs")
    for suffix, start in ("pdf", b"%PDF"), ("svg", b"<?xml"):
        main(monkeypatch, capsys, f"runs --out x.{suffix}")
        assert Path(f"x.{suffix}").read_bytes().startswith(start)


def test_bad_folders(monkeypatch, capsys):
    assert "no run folder in missing" in main(monkeypatch, capsys, "missing", code=2)
    make_run("a", [1])
    Path("runs/a/config.json").write_text("{")
    assert "runs/a/config.json" in main(monkeypatch, capsys, "runs", code=2)


@pytest.mark.parametrize(
    "data",
    [
        CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        CSV.replace("\n", "\r").encode(),
        CSV.strip().encode(),
        CSV.replace(",", "\t").encode("utf-16"),
        ("sep=;\n" + CSV.replace(",", ";").replace(".", ",")).encode(),
        ("Résultats,,,\n\n" + CSV + ",,,\n").encode("cp1252"),
        b'"",Return,Global Step,seconds,length\n0,"-1.5",9.00E+02,0.25,900\n1,1234.125,2100.0,1.5,1200\n',
    ],
)
def test_a_file_saved_again_reads_the_same(data):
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
def test_an_unclear_file_gets_a_message(text, message):
    Path("x.csv").write_text(text)
    with pytest.raises(ReadError, match=message):
        read_episodes(Path("x.csv"))


@given(st.lists(st.floats(-1e12, 1e12), min_size=1))
def test_returns_are_read_as_written(tmp_path_factory, returns):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_text(CSV.split("\n")[0] + "\n" + "".join(f"{i},{x},1,0.5\n" for i, x in enumerate(returns)))
    assert read_episodes(path)["return"].tolist() == pytest.approx(returns, rel=1e-9)


def test_a_raised_budget_is_kept_apart_and_missing_rows_are_named(monkeypatch, capsys):
    script = Script(ROOT / "ppo.py")
    for seed, budget in (1, 192), (2, 192), (3, 96), (3, 192):
        flags = f"--env-id probes:Counter-v0 --seed {seed} --total-timesteps {budget} --run-dir runs/{seed}"
        script.module.train(script.args(flags))
    table = main(monkeypatch, capsys, "runs --out plot.png")
    assert "| ppo | 2 |" in table and "| earlier-budgets=96 | 1 |" in table

    path = Path("runs/2/episodes.csv")
    rows = path.read_text().splitlines(True)
    path.write_text("".join(rows[:50] + rows[60:]))
    assert f"{path} has 182 of the run's 192 episodes" in main(monkeypatch, capsys, "runs --out plot.png", code=2)

"""The tables and the figures, and runs that scripts have made."""

import csv
import subprocess
import sys
from pathlib import Path

import matplotlib
import pytest
from made_runs import counts, draw, make_run, make_study, plot, rows
from matplotlib.text import Text
from stored import unpacked

from onefile_rl.report.aggregate_figure import PANELS
from onefile_rl.report.figures import STYLE
from onefile_rl.report.table_formats import latex_cell, markdown_cell


def test_the_table_shows_every_run_as_what_it_is():
    for final in 1, 2, 3, 10:
        make_run(f"a{final}", [-50, final - 1, final + 1])
    make_run("cut", [1000], finished=False)
    make_run("empty", [], finished=False)
    make_run("single", [5, 7], clip_coef=0.3)
    make_run("live", [4], finished=False, env_id="B|$x^-v0")
    make_run("nothing", [], env_id="C-v0")
    seeds, single, live, nothing = rows("runs/a1 --window 2 --out x.pdf")
    assert seeds[:4] == ["A-v0", "ppo", "4", "4"] and Path("x.pdf").read_bytes().startswith(b"%PDF")
    assert seeds[5:] == ["1 / 2 / 3 / 10", "1.0", "1 unfinished, not counted; 1 with no episode"]
    assert single[1:] == ["clip-coef=0.3", "1", "6", "", "6", "0.5", "one seed, so no interval"]
    assert live[0] == r"B\|$x^-v0" and live[7].startswith("unfinished")
    assert nothing[2:] == ["0", "", "", "", "", "1 with no episode"]
    assert rows("--window 2 --statistic iqm")[0][3] == "2.5"
    dotted, mean = draw("--window 2").axes[0].lines[:2]
    assert (dotted.get_linestyle(), dotted.get_ydata(), mean.get_ydata()[-1]) == (":", 1000, pytest.approx(4))


def test_each_format_and_the_caption_for_two_seeds():
    make_study(**{r"-50% R&D \input{x}": {"=A_b-v0": [-1500.25, -0.5]}})
    printed = plot("--table new/x.md")
    assert Path("new/x.md").read_text() == printed and "range" in printed and "95%" not in printed
    assert r"| =A_b-v0 | -50% R&D \\input{x} | 2 | -750.4 | -1,500 to -0.5 | -1,500 / -0.5 | 0.5 |  |" in printed
    plot("--table x.CSV")
    _, row = csv.reader(Path("x.CSV").read_text().splitlines(), quoting=csv.QUOTE_NONNUMERIC)
    assert row == ["'=A_b-v0", r"'-50% R&D \input{x}", 2, -750.375, -1500.25, -0.5, -1500.25, -0.5, 0.5, ""]
    plot("--table x.tex")
    row = r"=A\_b-v0 & -50\% R\&D \textbackslash{}input\{x\} & 2 & $-$750.4 & $-$1,500 to $-$0.5 & 0.5 \\"
    assert row in Path("x.tex").read_text()


def test_a_name_holds_no_markup():
    assert markdown_cell("a2c_gae, [64, 64] __x__ *y*\n<b>") == r"a2c_gae, [64, 64] \_\_x\_\_ \*y\* \<b>"
    assert markdown_cell(r"a\|b &amp; [x](y) $z$") == r"a\\\|b \&amp; [x\](y) \$z\$"
    assert latex_cell("[a]--<|~#$") == r"{[}a{]}-{}-\textless{}\textbar{}\textasciitilde{}\#\$"


def test_tasks_as_rows_and_methods_as_columns():
    make_study(
        x={"A-v0": [1000, 3000], "B-v0": [-0.5, -0.25], "C-v0": [500]},
        y_z={"A-v0": [9.4, 10.4], "B-v0": [-0.125, -0.125], "C-v0": [499.9], "D-v0": [1]},
    )
    plot("--pivot --table x.tex")
    lines = Path("x.tex").read_text().splitlines()
    assert [line.removesuffix(r" \\").split(" & ") for line in lines if " & " in line] == [
        ["Task", "x", r"y\_z"],
        ["A-v0", r"\textbf{2,000} [1,000, 3,000]", "10 [9, 10]"],
        ["B-v0", "$-$0.375 [$-$0.500, $-$0.250]", r"\textbf{$-$0.125} [$-$0.125, $-$0.125]"],
        ["C-v0", r"\textbf{500}", r"\textbf{500}"],
        ["D-v0", "", r"\textbf{1.00}"],
    ]
    *tasks, last = rows("--pivot --aggregate")
    assert [row[0] for row in tasks] == ["A-v0", "B-v0", "C-v0"]
    assert last[1].strip("*") == rows("--aggregate")[0][2]


@pytest.mark.parametrize("flags", ["", "--width 3.25", "--aggregate", *(f"--aggregate --panel {x}" for x in PANELS)])
def test_figures_fit_a_page_with_all_their_text(flags):
    long = "my_ppo with a long name, learning-rate=0.00031234, gamma=0.98"
    make_study(**{name: {f"{task}-v0": [len(name), 5] for task in "ABCD"} for name in (long, "b")})
    figure = draw(flags)
    assert figure.get_figwidth() == (6.75 if flags in ("", "--aggregate") else 3.25)
    assert len(figure.axes) == (1 if "--panel" in flags else 6 if "--aggregate" in flags else 4)
    with matplotlib.rc_context(STYLE):
        figure.draw_without_rendering()
        box = figure.get_tightbbox()
    assert min(box.min) >= 0 and all(box.max <= figure.get_size_inches() + 0.01)
    assert min(text.get_size() for text in figure.findobj(Text)) >= 7


BAD_FLAGS = {
    "missing": "no run folder in missing",
    "--table x.xlsx": ".md, .csv or .tex",
    "--table runs/a/episodes.csv": "a run's own record",
    "--table runs/a/config.json/x.md": "cannot write",
    "--normalize A-v0=0:1": "is for --aggregate",
    **{f"--window {x}": "1 or more" for x in ["0", "0%", "101%", "nan%", "0.1", "%"]},
    **{f"--aggregate --normalize {x}": "lower score first" for x in ["A=1:1", "A=-1:-2", "0:1", "A=0:inf", "A=1"]},
    **{f"--aggregate --normalize A-v0=0:1 --panel {x} --out x.png": f"{x} needs" for x in ["curve", "improvement"]},
}


def test_bad_flags():
    make_run("a")
    for flags, message in BAD_FLAGS.items():
        assert message in plot(flags, code=2)
    assert not Path("x.png").exists()


@pytest.mark.parametrize("archive", ["format-1", "format-2", "runs-0.3.0", "runs-0.4.0"])
def test_every_run_that_a_release_stored_plots(archive):
    Path("runs").symlink_to(unpacked(archive))
    folders = [path.parent for path in unpacked(archive).rglob("episodes.csv")]
    assert counts() and any(axes.lines for axes in draw().axes)
    for folder in folders:
        Path("runs").unlink()
        Path("runs").symlink_to(folder)
        last_return = float((folder / "episodes.csv").read_text().splitlines()[-1].split(",")[1])
        (axes,) = draw("--window 1").axes
        assert axes.lines[0].get_ydata()[-1] == pytest.approx(last_return, abs=1e-9)


@pytest.mark.slow
def test_real_runs_are_plotted_without_torch():
    from ppo import Args, train

    flags = dict(env_id="CartPole-v1", num_envs=4, num_steps=32, log_interval=1, eval_episodes=2, eval_interval=128)
    for seed, budget in (1, 256), (2, 256), (3, 128), (3, 256):
        summary = train(Args(seed=seed, total_timesteps=budget, run_dir=f"runs/{seed}", **flags))
    assert counts() == [("ppo", 2), ("earlier-budgets=128", 1)]
    for metric in "eval", "eval/episodic_return":
        assert float(rows(f"--metric {metric}")[1][3]) == pytest.approx(summary["eval_return"], rel=1e-3)
    program = "import sys; from onefile_rl.report.plot import main; assert main() == 0 and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, "runs", "--metric", "losses/entropy", "--out", "x.png"], check=True)
    assert Path("x.png").read_bytes().startswith(b"\x89PNG")

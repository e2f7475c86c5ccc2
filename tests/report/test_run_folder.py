import json

import pytest
from made_runs import make_run, plot

from onefile_rl.errors import UsageError
from onefile_rl.run_folder import read_episodes

CSV = "global_step,return,length,seconds\n900,-1.5,900,0.250\n2100,1234.125,1200,1.500\n"
ROWS = [[900, -1.5, 900, 0.25], [2100, 1234.125, 1200, 1.5]]
SAVED_AGAIN = [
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
]
UNCLEAR = {
    CSV.replace("2100", '"2,100"'): "line 3: global_step '2,100'",
    CSV.replace("2100", "2,100"): "line 3: .* no heading",
    CSV.replace(",", ";").replace("2100", "2.100"): "line 3: global_step '2.100'",
    CSV.replace("-1.5", "#VALUE!"): "line 2: return '#VALUE!'",
    CSV.replace("-1.5", ""): "line 2: return ''",
    CSV.replace("2100", "5"): "line 3: .* sorting",
    CSV.replace("return", "score"): "headings",
    "PK\x03\x04" + "\0" * 99: "as CSV",
}


@pytest.mark.parametrize("data", SAVED_AGAIN)
def test_a_file_saved_again_reads_the_same(data):
    folder = make_run("a")
    (folder / "episodes.csv").write_bytes(data)
    assert read_episodes(folder).to_numpy().tolist() == ROWS


@pytest.mark.parametrize(("text", "message"), UNCLEAR.items())
def test_an_unclear_file_gets_a_message(text, message):
    folder = make_run("a")
    (folder / "episodes.csv").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_episodes(folder)


def test_a_live_run_may_be_cut_anywhere():
    folder = make_run("a", finished=False)
    for size in range(len(CSV) + 1):
        (folder / "episodes.csv").write_text(CSV[:size])
        assert read_episodes(folder).to_numpy().tolist() == ROWS[: CSV[:size].count("\n", CSV.index("\n") + 1)]


def test_deleted_rows_are_noticed():
    (make_run("a") / "progress.json").write_text(json.dumps({"global_step": 30, "episodes": 3}))
    assert "has 1 of the run's 3 episodes" in plot(code=2)


@pytest.mark.parametrize(
    ("old", "new"),
    [("}", ""), ("8", '"8"'), ("0.2", '"0.2"'), ('"seed": 1', '"seed": "1"'), ('["num_envs"]', "3"), ('"stock"', "1")],
)
def test_a_damaged_config_gets_a_message(old, new):
    make_run("a")
    path = make_run("b", num_envs=8) / "config.json"
    path.write_text(path.read_text().replace(old, new))
    assert str(path) in plot(code=2)

import csv
import io
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_runs import make_run, plot

from onefile_rl.report.table_formats import as_csv, as_latex, as_markdown

NAMES = st.text("ab1 _%&\\=+-@#${}~^|<>[]()*`,;\"'é", min_size=1)


def test_each_format():
    for seed, final in enumerate([-1500.25, -0.5]):
        make_run(f"a{seed}", [final], env_id="=A_b-v0", exp_name=r"-50% R&D \input{x}")
    printed = plot("runs --table new/x.md")
    assert Path("new/x.md").read_text() == printed
    assert r"| =A_b-v0 | -50% R&D \\input{x} | 2 | -750.4 | -1,500 to -0.5 | -1,500 / -0.5 | 0.0 |  |" in printed

    assert plot("runs --table x.CSV") == printed
    titles, row = csv.reader(io.StringIO(Path("x.CSV").read_text()), quoting=csv.QUOTE_NONNUMERIC)
    assert titles[3:8] == ["Final return", "95% interval low", "95% interval high", "Each seed (1)", "Each seed (2)"]
    assert row == ["'=A_b-v0", r"'-50% R&D \input{x}", 2, -750.375, -1500.25, -0.5, -1500.25, -0.5, 0, ""]

    plot("runs --table x.tex")
    assert Path("x.tex").read_text().splitlines()[2:7] == [
        r"\begin{tabular}{llrrrr}",
        r"\toprule",
        r"Environment & Settings & Seeds & Final return & 95\% interval & Minutes a run \\",
        r"\midrule",
        r"=A\_b-v0 & -50\% R\&D \textbackslash{}input\{x\} & 2 & $-$750.4 & $-$1,500 to $-$0.5 & 0.0 \\",
    ]
    assert "cannot write x.tex/x.md" in plot("runs --table x.tex/x.md", code=2)


@given(NAMES, st.floats(allow_nan=False, allow_infinity=False))
def test_csv_holds_text_and_exact_numbers(name, x):
    _, (text, number) = csv.reader(io.StringIO(as_csv([[{"a": name, "b": x}]], "")), quoting=csv.QUOTE_NONNUMERIC)
    assert number == x and text in (name, "'" + name) and not text.strip().startswith(tuple("=+-@"))


@given(NAMES)
def test_latex_holds_no_command_of_a_name(name):
    row = as_latex([[{"a": name}]], "").splitlines()[6].removesuffix(r" \\")
    words = dict(backslash="\\", asciitilde="~", asciicircum="^", bar="|", less="<", greater=">")
    token = r"\\text(\w+)\{\}|\\([&%$#_{}])|\{([][*`]?)\}|([^][\\&%$#_{}~^|<>*`])"
    assert re.fullmatch(f"(?:{token})*", row) and "--" not in row
    assert re.sub(token, lambda x: words[x[1]] if x[1] else x[x.lastindex], row) == name


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("a2c_gae, mlp-layers=[64, 64]", "a2c_gae, mlp-layers=[64, 64]"),
        ("__x__ *y*", r"\_\_x\_\_ \*y\*"),
        ("a\\|b\nc", r"a\\\|b c"),
        ("<b> &amp; [x](y) $z$", r"\<b> \&amp; [x\](y) \$z\$"),
    ],
)
def test_markdown_holds_no_markup(name, cell):
    assert as_markdown([[{"a": name}]], "").splitlines()[2] == f"| {cell} |"

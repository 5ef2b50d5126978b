"""The docs' code runs, and their tables are true."""

import pathlib
import re
import runpy

import pytest

ROOT = pathlib.Path(__file__).parents[2]
pytestmark = pytest.mark.host


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/models.md", "docs/support.md"])
def test_the_docs_code_runs(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


def test_the_docs_tables_are_current():
    render = runpy.run_path(str(ROOT / "benchmarks/render.py"))
    for page in render["PAGES"]:
        assert render["with_tables"](page.read_text()) == page.read_text(), (
            "run benchmarks/render.py"
        )


def test_jaxconv_is_set_against_the_best_of_xlas_flags():
    flags = runpy.run_path(str(ROOT / "benchmarks/render.py"))["flags"]

    def results(**times):
        return {"models": {}, "rows": {"a": {k: {"microseconds": t} for k, t in times.items()}}}

    flagged = {"helps": results(xla=30), "fails": {"rows": {}}}
    cells = flags(results(jaxconv=10, xla=50), flagged).splitlines()[-1].split("|")[1:-1]
    assert list(map(str.strip, cells)) == ["a", "10", "50", "30", "", "3.00"]


def test_losses_name_the_peer_that_wins():
    losses = runpy.run_path(str(ROOT / "benchmarks/render.py"))["losses"]
    row = lambda **times: {name: {"microseconds": time} for name, time in times.items()}
    rows = {"wins": row(jaxconv=1, xla=2), "loses": row(jaxconv=10, xla=30, torch=8)}
    (line,) = losses(rows).splitlines()[2:]
    assert list(map(str.strip, line.split("|")[1:-1])) == ["loses", "10", "0.80", "PyTorch"]


def test_gains_set_each_precision_against_its_own_stock():
    table = runpy.run_path(str(ROOT / "benchmarks/render.py"))["gains_table"]
    step = lambda **times: {name: {"microseconds": time} for name, time in times.items()}
    steps = {
        "a-1-training-f32": step(jaxconv=10, xla=30),
        "a-1-training": step(jaxconv=5, fp8=4, xla=10),
        "b-training": step(jaxconv=10, xla=5),
    }
    cells = [list(map(str.strip, line.split("|")[1:-1])) for line in table(steps).splitlines()]
    assert cells[0] == ["× stock", "float32 training", "bfloat16 training", "FP8 training"]
    assert cells[2:] == [
        ["a-1", "3.00", "2.00", "2.50"],
        ["b", "", "**0.50**", ""],
        ["**mean**", "", "1.00", ""],
        ["**worst**", "", "**0.50**", ""],
    ]


def test_fp8_is_set_against_pytorch_on_layers_of_enough_channels():
    table = runpy.run_path(str(ROOT / "benchmarks/render.py"))["fp8"]
    row = lambda **times: {name: {"microseconds": time} for name, time in times.items()}
    rows = {
        "forward-wide-vae-64-bf16": row(jaxconv=10, fp8=5, torch=20),
        "forward-wide-go-19-bf16": row(jaxconv=20, fp8=10, torch=10),
        "forward-wide-resnet-56-bf16": row(jaxconv=1, fp8=1, torch=99),
    }
    (line,) = table({"timed": rows, "not timed": {}}).splitlines()[2:]
    cells = list(map(str.strip, line.split("|")[1:-1]))
    assert cells == ["timed", "2", "1.00 (0.50)", "2.00 (1.00)"]


def test_a_quoted_figure_is_replaced():
    render = runpy.run_path(str(ROOT / "benchmarks/render.py"))
    page = "by <!--worst-loss-->{}<!---->, and <!--tenfold-->{}<!----> times"
    figures = render["quoted"]()
    current = page.format(figures["worst-loss"], figures["tenfold"])
    assert render["with_tables"](page.format("old", "")) == current


def test_every_link_has_its_heading():
    anchor = lambda heading: re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for file, name in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if name:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert name in map(anchor, headings), (page, file, name)


def test_first_calls_name_their_losses():
    first_calls = runpy.run_path(str(ROOT / "benchmarks/render.py"))["first_calls"]

    def rows(*pairs):
        return {
            i: {"jaxconv": {"first_call_seconds": a}, "xla": {"first_call_seconds": b}}
            for i, (a, b) in enumerate(pairs)
        }

    text = first_calls(rows((1, 9), (2, 1.5), (5, 3)))
    assert "3 drawn layers takes 2.00 s, and XLA's 3.00 s" in text
    assert "slower than XLA's on 2**, by up to 2.0 s" in text
    assert "slower" not in first_calls(rows((1, 2)))


@pytest.mark.parametrize("page", ["docs/support.md", "docs/reliability.md"])
def test_the_tables_name_real_tests(page):
    cited = re.findall(r"`(test_\w+\.py)(?:::(\w+))?`", (ROOT / page).read_text())
    assert cited
    for file, test in cited:
        (path,) = (ROOT / "tests").rglob(file)
        assert f"def {test}" in path.read_text()

"""The command line, the example and the docs."""

import json
import pathlib
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from support import child_environment

from jaxconv.__main__ import main
from jaxconv._bench import workloads

ROOT = pathlib.Path(__file__).parents[1]
pytestmark = pytest.mark.host


def test_info(capsys):
    assert main(["info"]) == 0
    assert capsys.readouterr().out.count(": ok") == 3


def test_floors():
    floors = {row.name: round(row.floor) for row in workloads.load()}
    assert len(floors) == 52
    assert [floors[name] for name in ("gn-unet-64", "stem-7s2", "up-dcgan", "dp-wrn-32")] == [
        70,
        163,
        522,
        73,
    ]


def test_bench_keeps_what_it_does_not_time_again(tmp_path, capsys):
    common = {"dtype": "float32", "channels": "last", "batch": 2, "spatial": [8], "features": 8}
    rows = [
        common | {"name": "norm", "family": "group_norm", "groups": 2},
        common
        | {
            "name": "conv",
            "family": "per_example",
            "groups": 8,
            "kernel": [3],
            "stride": [1],
            "dilation": [1],
            "per_example": True,
        },
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    command = [
        "bench",
        "--workloads",
        str(tmp_path / "rows.json"),
        "--json",
        str(tmp_path / "out.json"),
    ]
    assert main([*command, "--only", "jaxconv"]) == 0
    assert main([*command, "conv", "--only", "xla"]) == 0
    results = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert ["xla" in results[name] for name in ("norm", "conv")] == [False, True]
    assert all(row["jaxconv"]["microseconds"] > 0 for row in results.values())
    assert "× XLA" in capsys.readouterr().out


def test_bench_refuses_bad_arguments(tmp_path, capsys):
    assert main(["bench", "no-such-row"]) == 2
    assert "no row matches 'no-such-row'" in capsys.readouterr().err
    (tmp_path / "notes.json").write_text("[1]")
    assert main(["bench", "--json", str(tmp_path / "notes.json")]) == 2
    assert (tmp_path / "notes.json").read_text() == "[1]"


def test_the_example_trains_on_a_folder(tmp_path):
    ramp = np.add.outer(np.arange(45), np.arange(38)).astype(np.uint8) * 3
    Image.fromarray(ramp).save(tmp_path / "a-grey.JPG")
    Image.fromarray(np.dstack([ramp] * 4)[:5, :9]).save(tmp_path / "b-tiny-rgba.png")
    Image.fromarray(ramp.astype(np.uint16) * 257).save(tmp_path / "c-16-bit.TIF")
    (tmp_path / "notes.txt").write_text("no picture")
    (tmp_path / "truncated.png").write_bytes((tmp_path / "b-tiny-rgba.png").read_bytes()[:45])
    output = tmp_path / "out" / "result.png"
    sizes = ["--steps", "60", "--plain-steps", "5", "--crop", "16", "--width", "8"]
    command = [
        sys.executable,
        ROOT / "examples/denoise.py",
        "--images",
        tmp_path,
        "--output",
        output,
        *sizes,
    ]
    run = subprocess.run(
        command, env=child_environment(), capture_output=True, text=True, check=True
    )
    assert re.findall(r"Skipping .*?([\w.]+):", run.stderr) == ["notes.txt", "truncated.png"]
    assert float(re.search(r"\(\+([\d.]+) dB", run.stdout)[1]) > 2
    assert float(re.search(r"([\d.]+)% at most", run.stdout)[1]) < 1
    assert Image.open(output).size == (2 * 38, 45)


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/models.md"])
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


def test_the_support_table_names_real_tests():
    cited = re.findall(r"`(test_\w+\.py)(?:::(\w+))?`", (ROOT / "docs/support.md").read_text())
    assert cited
    for file, test in cited:
        assert f"def {test}" in (ROOT / "tests" / file).read_text()

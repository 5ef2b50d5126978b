"""`python -m jaxconv`: the installation check and the benchmark."""

import dataclasses
import json
import math
import os
import re
import subprocess
import sys
from unittest import mock

import flax.linen as nn
import jax
import pytest
from helpers.support import child_environment

import jaxconv
from jaxconv.__main__ import main
from jaxconv._bench import draw, report, steps, with_jax, workloads
from jaxconv._bench.models.layers import Conv, GroupNorm
from jaxconv._core import native

pytestmark = pytest.mark.host


def test_info(capsys):
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    assert output.count(": ok, on ") == 4
    if jaxconv._native.built_with_cuda:
        cache = os.path.abspath(os.environ["JAXCONV_CACHE_DIR"])
        assert "run-time compiler: NVRTC 1" in output and f"kernel cache: {cache} (" in output


def test_floors():
    floors = {row.name: round(row.floor) for row in workloads.load()}
    assert len(floors) == 65
    assert [floors[name] for name in ("bn-56-256", "ln-conformer", "rms-conformer")] == [
        343,
        56,
        56,
    ]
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
    with mock.patch.object(native, "has_fp8", return_value=False) as asked:
        assert main([*command, "conv", "--only", "fp8"]) == 0 and asked.called
    results = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert [len(results[name].keys() & {"xla", "fp8"}) for name in ("norm", "conv")] == [0, 2]
    assert all(row["jaxconv"]["microseconds"] > 0 for row in results.values())
    assert "× XLA" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["gn-unet-8", "resnet-3-14", "dp-wrn-32"])
def test_a_row_without_gradients_is_the_forward_pass(name):
    (whole,) = (row for row in workloads.load() if row.name == name)
    row = dataclasses.replace(whole, grads="", batch=1, spatial=(4, 4), copies_allowed=1)
    assert dataclasses.replace(whole, grads="").floor < whole.floor / 2
    for ours in (True, False):
        (y,) = with_jax._program(row, ours)(*with_jax._arguments(row))
        assert y.size == math.prod(row.y_shape)


def test_a_seeds_rows_never_change():
    rows = draw.draw(2, 150)
    assert [round(rows[i].floor) for i in (0, 33, 80, 149)] == [28, 20, 100, 83]
    assert (rows[80].name, rows[80].x_shape) == ("grouped-2.80", (8, 256, 256, 64))
    assert rows[:10] == draw.draw(2, 10) != draw.draw(3, 10)


def test_bench_draws_rows_and_names_the_worst(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(workloads, "_CPU_INPUT_BYTES", {"group_norm": 1, "depthwise": 1})
    command = ["bench", "--draw", "2", "12", "--peers-every", "2", "--only", "jaxconv", "xla"]
    assert main([*command, "--json", str(tmp_path / "out.json")]) == 0
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert {name: "xla" in row for name, row in rows.items()} == {
        "depthwise-2.9": True,
        "depthwise-2.10": False,
        "group_norm-2.11": True,
    }
    output = capsys.readouterr().out
    assert "2 rows run at" in output and re.search(r"depthwise-2.9 .* depthwise-planar \|", output)


def test_bench_draws_the_other_norms(tmp_path, monkeypatch):
    small = {"batch_norm": 1, "layer_norm": 1, "rms_norm": 1}
    monkeypatch.setattr(workloads, "_CPU_INPUT_BYTES", small)
    command = ["bench", "--draw-norms", "2", "3", "--only", "jaxconv", "xla"]
    assert main([*command, "--json", str(tmp_path / "out.json")]) == 0
    rows = json.loads((tmp_path / "out.json").read_text())["rows"].values()
    assert {row["family"] for row in rows if row["xla"] and row["jaxconv"]} == set(small)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--draw", "1", "0"], "--draw needs a COUNT of 1 or more, got 0"),
        (["--draw", "2", "3"], "no row of --draw [2, 3] has CPU kernels"),
        (["--peers-every", "0"], "--peers-every must be 1 or more, got 0"),
    ],
)
def test_bench_refuses_bad_draws(arguments, message, capsys):
    assert main(["bench", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_bench_refuses_bad_arguments(tmp_path, capsys):
    assert main(["bench", "no-such-row"]) == 2
    assert "no row matches 'no-such-row'" in capsys.readouterr().err
    (tmp_path / "notes.json").write_text("[1]")
    assert main(["bench", "--json", str(tmp_path / "notes.json")]) == 2
    assert (tmp_path / "notes.json").read_text() == "[1]"
    assert main(["bench", "--models", "no-such-model"]) == 2
    assert "no model matches 'no-such-model'" in capsys.readouterr().err
    with mock.patch.dict(sys.modules, torch=None):
        assert main(["bench", "--models", "--only", "torch"]) == 2
    assert "got ['torch'], but PyTorch is not installed" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.cuda_build
@pytest.mark.parametrize("name", steps.MODELS)
def test_a_gpu_would_run_every_layer_of_the_models(name):
    network, carried, batch = steps.prepare(steps.MODELS[name])
    records = jaxconv.explain(steps.training_step(network, ours=True), "cuda")(carried, *batch)
    records = [record for record in records if "no convolution is beside it" not in record.reason]
    assert records and not [record for record in records if record.reason or not record.gradients]
    assert {record.skipped for record in records[1:]} <= {(), ("input_bias",)}
    assert all(record.dtype == "float32" for record in records) == name.endswith("-f32")


@pytest.mark.slow
@pytest.mark.cuda_build
@pytest.mark.parametrize("name", ["keras-vgg16-inference-f32", "haiku-mobilenet-v1-training"])
def test_a_gpu_would_run_every_layer_of_a_published_model(name):
    """In a process of its own, since the libraries keep their dtype policies in globals."""
    code = f"""
import jaxconv
from jaxconv._bench import steps
from jaxconv._bench.models.published import PUBLISHED
network, carried, batch = steps.prepare(PUBLISHED["{name}"])
print(jaxconv.explain(steps.training_step(network, ours=True), "cuda")(carried, *batch))
"""
    output = subprocess.check_output(
        [sys.executable, "-c", code], env=child_environment(), text=True
    )
    assert re.search(r"\n[1-9]\d convolutions: .*, 0 on XLA", output)


class Tiny(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.silu(GroupNorm(2)(Conv(8, (3,), feature_group_count=8)(x)))


def test_a_timed_training_step_agrees_with_stock():
    results = steps.measure(steps.from_linen(Tiny(), (4, 32, 8)), ["jaxconv", "xla"])
    ours, stock = results["jaxconv"], results["xla"]
    assert ours["loss"] == pytest.approx(stock["loss"], rel=0.01)
    assert 0 < ours["gradient_gap"] < 0.05
    assert "× stock" in report.model_table({"tiny": results})


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, model in steps.MODELS.items() if model.in_torch])
def test_pytorchs_model_has_the_same_parameters(name):
    pytest.importorskip("torch")
    from jaxconv._bench.models import in_torch

    model = steps.MODELS[name]
    shapes = tuple((2, 32, 32, shape[-1]) if shape[2:] else (2, shape[1]) for shape in model.shapes)
    small = model._replace(shapes=shapes)
    ours = jax.tree.leaves(steps.prepare(small)[0].parameters)
    theirs = getattr(in_torch, model.in_torch.name)().parameters()
    assert sorted(array.size for array in ours) == sorted(array.numel() for array in theirs)


@pytest.mark.slow
def test_pytorchs_vae_has_the_parameters_of_diffusers():
    pytest.importorskip("torch"), pytest.importorskip("diffusers")
    from jaxconv._bench.models import in_torch, published

    parameters = steps.prepare(published.PUBLISHED["sd-vae-decoder-training-f32"])[0].parameters
    ours = jax.tree.leaves([parameters["post_quant_conv"], parameters["decoder"]])
    theirs = in_torch.VaeDecoder().parameters()
    assert sorted(array.size for array in ours) == sorted(array.numel() for array in theirs)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rows": []}, '"rows" must be an object, got []'),
        ({"rows": {"a": 3}}, '"a" in "rows" must be an object, got 3'),
        ({"versions": None}, '"versions" must be an object, got null'),
        ({"models": "x"}, '"models" must be an object, got "x"'),
    ],
)
def test_results_of_the_wrong_shape_are_refused(changes, message, tmp_path, capsys):
    path = tmp_path / "results.json"
    path.write_text(text := json.dumps({"device": "x", "versions": {}, "rows": {}} | changes))
    assert main(["bench", "--json", str(path)]) == 2
    assert message in capsys.readouterr().err and path.read_text() == text


def test_results_beneath_a_file_are_refused_before_any_timing(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(["bench", "--json", str(tmp_path / "file" / "more" / "results.json")]) == 2
    assert f"since {tmp_path / 'file'} is not a folder" in capsys.readouterr().err


def test_lopsided_needs_a_draw(capsys):
    assert main(["bench", "--lopsided"]) == 2
    assert "--lopsided needs --draw" in capsys.readouterr().err

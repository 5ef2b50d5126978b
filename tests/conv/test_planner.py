"""Calls, and what the planner decides for them on a GPU. It needs none."""

import dataclasses
import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.cases import Conv
from helpers.support import child_environment, plans_for_cuda

import jaxconv
from jaxconv._conv.geometry import Axis, Geometry
from jaxconv._conv.problem import ConvProblem
from jaxconv._core.options import Options

pytestmark = [pytest.mark.host, pytest.mark.cuda_build]
BFLOAT16, FLOAT32 = np.dtype(jnp.bfloat16), np.dtype(np.float32)


def form_for(call, dtype, platform, batch=1, instances=1, planar=False, in_model=False):
    problem = ConvProblem(dtype, (), None, Options(in_model=in_model), call, False, planar=planar)
    return problem.form(platform, batch, instances)


def geometry(size, kernel, inputs, outputs, groups=1, stride=1, dilation=1, rank=2):
    padding = (kernel - 1) // 2 * dilation
    axis = Axis(size, kernel, stride, dilation, *[padding * (kernel != stride)] * 2)
    return Geometry((axis,) * rank, inputs, outputs, groups)


@pytest.mark.parametrize(
    ("call", "rewrite", "blocks", "spare"),
    [
        (geometry(56, 3, 64, 64), "", [1, 1], 0),
        (geometry(56, 3, 64, 128, stride=2), "", [1, 1], 0),
        (geometry(224, 7, 3, 64, stride=2), "", [1, 1], 0),
        (geometry(224, 14, 3, 768, stride=14), "space to depth", [14, 14], 4),
        (geometry(56, 4, 96, 192, stride=4), "", [1, 1], 0),
        (geometry(56, 2, 96, 192, stride=2), "", [1, 1], 0),
        (geometry(512, 21, 256, 320, stride=2, rank=1), "space to depth", [2], 0),
        (geometry(511, 21, 256, 320, stride=2, rank=1), "", [1], 0),
        (geometry(224, 7, 4, 64, stride=2), "", [1, 1], 0),
        (geometry(224, 16, 4, 768, stride=16), "space to depth", [16, 16], 0),
        (geometry(56, 3, 8, 32, 8), "", [1, 1], 0),
        (geometry(56, 4, 96, 96, 96, stride=4), "", [1, 1], 0),
        (geometry(512, 3, 64, 64, 64, dilation=8, rank=1), "to columns", [1], 0),
        (geometry(64, 3, 64, 64, 64, dilation=8, rank=1), "", [1], 0),
        (geometry(512, 3, 256, 256, dilation=2, rank=1), "", [1], 0),
        (geometry(512, 3, 32, 32, dilation=2, rank=1), "", [1], 0),
        (geometry(512, 3, 32, 32, dilation=16, rank=1), "to columns", [1], 0),
        (geometry(511, 3, 256, 256, dilation=2, rank=1), "", [1], 0),
    ],
)
def test_rewrites(call, rewrite, blocks, spare):
    assert form_for(call, BFLOAT16, "cuda")[:3] == (rewrite, blocks, spare)


def test_only_float32_sums_a_kernels_gradient_from_parts():
    dilated = geometry(512, 3, 64, 64, 64, dilation=8, rank=1)
    assert form_for(dilated, FLOAT32, "cuda").rewrite == "to channels"


def test_a_long_filter_on_one_channel_is_left_to_xla_on_a_cpu():
    def engines(taps, channels=1):
        case = Conv((1, 2000, channels), (taps, 1, channels))
        return jaxconv.explain(case.ours, "cpu")(**case.inputs())[0].engines

    assert [engines(1025), engines(9), engines(1025, 2)] == [("xla",), *[("depthwise",)] * 2]


@pytest.mark.parametrize(
    ("call", "dtype", "instances", "layout"),
    [
        (geometry(56, 3, 64, 64), BFLOAT16, 1, "kio"),
        (geometry(56, 3, 32, 256), BFLOAT16, 1, "kio"),
        (geometry(56, 3, 128, 128), BFLOAT16, 1, "kio"),
        (geometry(14, 1, 1024, 256), FLOAT32, 1, "oki"),
        (geometry(56, 3, 64, 64), FLOAT32, 1, "kio"),
        (geometry(56, 3, 128, 128), FLOAT32, 8, "kio"),
        (geometry(56, 3, 128, 128, 32), BFLOAT16, 1, "kio"),
        (geometry(56, 3, 96, 96, 32), BFLOAT16, 1, "kio"),
        (geometry(56, 3, 96, 96, 96), FLOAT32, 1, "kio"),
    ],
)
def test_kernel_layouts(call, dtype, instances, layout):
    assert form_for(call, dtype, "cuda", batch=8, instances=instances).kernel_layout == layout
    assert form_for(call, dtype, "cpu", batch=8, instances=instances).kernel_layout == "kio"


@pytest.mark.parametrize(
    ("call", "platform", "in_model", "is_planar"),
    [
        (geometry(448, 3, 64, 64, 64), "cuda", False, True),
        (geometry(448, 3, 64, 64, 64), "cuda", True, False),
        (geometry(448, 7, 64, 64, 64), "cuda", False, True),
        (geometry(56, 3, 3, 32, stride=2), "cuda", False, True),
        (geometry(14, 3, 128, 128), "cuda", False, True),
        (geometry(112, 3, 128, 128), "cuda", False, False),
        (geometry(56, 7, 8, 8, 8), "cpu", True, True),
        (geometry(56, 3, 8, 8, 8, stride=2), "cpu", False, False),
        (geometry(56, 3, 8, 8), "cpu", False, False),
    ],
)
def test_what_stays_channels_first(call, platform, in_model, is_planar):
    assert form_for(call, FLOAT32, platform, planar=True, in_model=in_model).planar == is_planar


@pytest.mark.parametrize("batch", [64, *jax.export.symbolic_shape("b")], ids=str)
def test_a_wide_layer_is_transposed_unless_its_batch_is_known_to_be_small(batch):
    assert not form_for(geometry(14, 3, 128, 128), FLOAT32, "cuda", batch, planar=True).planar


WIDE = Conv((2, 8, 8, 128), (3, 3, 128, 128), dtype="bfloat16", bias="bfloat16")
EXACT = Conv((8, 32, 32, 512), (3, 3, 512, 512), bias="float32")
THIN = dataclasses.replace(WIDE, x=(2, 8, 8, 32), w=(3, 3, 32, 32))
DEPTHWISE = dataclasses.replace(THIN, w=(3, 3, 1, 32))


@pytest.mark.parametrize(
    ("case", "changes", "is_absorbed"),
    [
        (WIDE, {"activation": "relu", "residual": True}, True),
        (WIDE, {"activation": "silu", "bias": "float32"}, True),
        (EXACT, {"activation": "silu"}, False),
        (THIN, {"activation": "silu", "bias": "float32"}, True),
        (DEPTHWISE, {"activation": "gelu"}, True),
        (DEPTHWISE, {"residual": True}, False),
    ],
)
def test_absorbed_stages(case, changes, is_absorbed):
    assert plans_for_cuda(dataclasses.replace(case, **changes))[0].absorbs_stages == is_absorbed


@pytest.mark.parametrize("channels", [64, 256])
def test_a_large_forward_pass_has_a_small_workspace(channels):
    case = Conv((8, 256, 256, channels), (3, 3, channels, 64), dtype="bfloat16")
    plan = plans_for_cuda(case, abstract=True)[0]
    assert plan.fixed_bytes < 2**21 and not plan.bytes_per_sample


def test_a_refusal_has_each_engines_reason():
    plan = plans_for_cuda(Conv((1, 2**16, 2**16, 8), (3, 3, 8, 8)), abstract=True)[0]
    assert not plan.engines
    assert [part.split(":")[0] for part in plan.reason.split("; ")] == [
        *("depthwise", "wgmma", "implicit-gemm", "cudnn", "reference")
    ]


@pytest.mark.slow
def test_a_gpu_with_100_kb_of_shared_memory_gets_a_tuned_plan_for_every_drawn_layer():
    command = [sys.executable, pathlib.Path(__file__).parents[1] / "drawn_plans.py", "1", "150"]
    environment = child_environment(JAXCONV_GPU_CAPABILITY="86")
    assert (
        subprocess.check_output(command, env=environment, text=True) == "asked about 255 layers\n"
    )

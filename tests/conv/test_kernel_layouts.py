"""Kernels are read, and their gradients written, as the caller holds them."""

import dataclasses
import re

import jax
import pytest
from helpers.cases import Conv
from helpers.geometries.wgmma import ON_HOPPER
from helpers.support import ON_GPU, forced, lower_for_cuda

from jaxconv._core.notes import Inquiry, explaining

EQUINOX, UP = ("NHWC", "OIHW", "NHWC"), {"lhs_dilation": 2, "padding": ((2, 1), (1, 2))}
CASES = {
    "oik": Conv((2, 13, 11, 24), (3, 2, 24, 40), layout=EQUINOX),
    "oik-pointwise": Conv((2, 13, 11, 24), (1, 1, 24, 40), layout=EQUINOX),
    "oik-groups": Conv((2, 13, 11, 48), (2, 3, 24, 32), stride=2, layout=EQUINOX),
    "roi": Conv((2, 7, 9, 24), (4, 3, 24, 40), **UP),
    "ior": Conv((2, 7, 9, 24), (3, 4, 24, 16), layout=EQUINOX, **UP),
}
ENGINES = [*["implicit-gemm", "cudnn"] * ON_GPU, *["wgmma"] * ON_HOPPER] or ["reference"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("engine", ENGINES)
def test_values(engine, name, dtype):
    precision = "highest" if engine == "cudnn" else None  # An audit may reject its TF32.
    with forced(engine, passes=3):
        dataclasses.replace(CASES[name], dtype=dtype, precision=precision).check()


def layouts_for_cuda(case):
    with explaining(Inquiry("cuda")):
        text = lower_for_cuda(jax.grad(lambda a: case.ours(**a).sum()), case.inputs()).as_text()
    return set(re.findall(r'kernel_layout = "(\w+)"', text)), "stablehlo.reverse" in text


@pytest.mark.host
@pytest.mark.cuda_build
@pytest.mark.parametrize("name", CASES)
def test_a_gpu_gets_the_callers_layout(name):
    assert layouts_for_cuda(dataclasses.replace(CASES[name], dtype="bfloat16")) == (
        {name[:3]},
        False,
    )


@pytest.mark.host
@pytest.mark.cuda_build
def test_many_scattered_weights_are_transposed():
    case = Conv((8, 32, 32, 256), (3, 3, 256, 256), layout=EQUINOX, dtype="bfloat16")
    assert layouts_for_cuda(case) == ({"kio"}, False)

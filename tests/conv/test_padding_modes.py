"""Padding that the kernels gather from x itself."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.cases import Conv, check_instances
from helpers.emulated import emulated
from helpers.geometries import depthwise
from helpers.geometries.padded import CASES, NARROW, WRAP, case_of, with_modes
from helpers.geometries.wgmma import ON_HOPPER
from helpers.support import ON_GPU, assert_accurate, forced, lower_for_cuda, normal

import jaxconv
from jaxconv._core import native
from jaxconv._core.notes import Inquiry, explaining

ENGINES = [*["implicit-gemm"] * ON_GPU, *["wgmma"] * ON_HOPPER] or ["reference"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"][: 1 + ON_GPU])
@pytest.mark.parametrize(
    ("engine", "name"),
    [(e, n) for e in ENGINES for n in (CASES if e == "wgmma" else CASES | NARROW)],
)
def test_geometries(engine, name, dtype):
    with forced(engine, passes=3):
        case_of(name, dtype).check()


@pytest.mark.gpu
@pytest.mark.parametrize("way", range(3))
@pytest.mark.parametrize("name", [*depthwise.SCALAR, *depthwise.TENSOR])
def test_the_depthwise_kernels(name, way):
    is_tensor = name in depthwise.TENSOR
    dtype = "float32" if way == 1 and not is_tensor else "bfloat16"
    activation = [None, "relu", "silu"][(len(name) + way) % 3]
    case = with_modes(
        depthwise.CASES[name], way, dtype=dtype, bias="float32", activation=activation
    )
    native.module.launched_kernels()
    case.check()
    launched = " ".join(native.module.launched_kernels())
    assert f"depthwise_{'tensor' if is_tensor else 'scalar'}" in launched


def test_the_gradients_of_an_edges_copies_are_summed_in_float32():
    padding, modes = ((7, 24), (2, 3)), ("edge", "reflect")
    window = {"stride": 3, "padding": padding, "rhs_dilation": (3, 1), "modes": modes}
    Conv((5, 6, 30, 64), (9, 3, 64, 36), dtype="bfloat16", **window).check(with_plain=False)


@pytest.mark.parametrize("name", ["wrap", "edge-causal"])
def test_with_an_epilogue(name):
    case_of(name, bias="float32", activation="silu", residual=True).check()


@pytest.mark.parametrize("shared", [True, False], ids=["per-example", "ensemble"])
@pytest.mark.parametrize("name", ["rgb", "groups-of-3"])
def test_parameter_instances(name, shared):
    check_instances(case_of(name), shared)


@pytest.mark.host
@pytest.mark.parametrize("name", ["wrap-strided", "mixed", "channels-first"])
def test_where_xla_computes_it(name):
    case = case_of(name, "float32", bias="float32", activation="gelu")
    with jax.default_device(jax.devices("cpu")[0]):
        case.check(implementation="auto")


@pytest.mark.parametrize("mode", ["wrap", "reflect"])
def test_higher_derivatives(mode):
    case = Conv((2, 5, 6, 4), (3, 3, 4, 4), activation="silu", modes=(mode, mode))
    x, w = case.inputs().values()

    def curvature(f):
        slope = jax.grad(lambda x, w: jnp.sin(f(x, w)).sum(), (0, 1))
        return jax.jit(lambda: jax.jvp(slope, (x, w), (x, w))[1])()

    with jaxconv.options(implementation="native"):
        ours = curvature(case.ours)
    for a, b in zip(ours, curvature(case.plain), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-4 * np.abs(b).max())


@pytest.mark.host
@pytest.mark.cuda_build
@pytest.mark.parametrize("inputs", [64, 1], ids=["dense", "depthwise"])
def test_a_gpu_does_not_copy_x(inputs):
    def loss(x, w):
        numbers, groups = ("NHWC", "HWIO", "NHWC"), 64 // inputs
        y = jaxconv.conv_general_dilated(
            x, w, (1, 1), "SAME", None, None, numbers, groups, padding_mode="wrap"
        )
        return jnp.sin(y).sum()

    types = (
        jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((32, 64, 64, 64), (3, 3, inputs, 64))
    )
    with explaining(Inquiry("cuda")):
        text = lower_for_cuda(jax.grad(loss, (0, 1)), *types).as_text()
    assert "32x66x66x64" not in text and "padding_modes" in text


@pytest.mark.host
@pytest.mark.slow
@pytest.mark.cuda_build
@pytest.mark.skipif(sys.platform != "linux", reason="its fibers need glibc")
def test_wgmma_on_the_cpu():
    case = Conv((8, 24, 26, 128), (3, 3, 128, 128), dtype="bfloat16", bias="float32", modes=WRAP)
    y, pullback = case.exact(**(inputs := case.inputs()))
    dy = normal(5, y.shape, case.dtype)
    ours = emulated(case, inputs, dy, np.random.default_rng(0))
    assert set(ours) == {*"yxw", "bias"}
    assert_accurate(ours, {"y": y, **pullback(dy)})

"""Whatever cuDNN turns out to offer, a pass has a fast plan."""

import dataclasses
import itertools

import drawn_plans
import jax
import pytest
from helpers.cases import Conv
from helpers.support import (
    assert_accurate,
    custom_calls,
    forced,
    lower_for_cuda,
    normal,
    plans_for_cuda,
    with_gradients,
)

import jaxconv
from jaxconv._bench import draw
from jaxconv._conv import plain
from jaxconv._core import native
from jaxconv._core.notes import Inquiry, explaining

# Under such a stride, cuDNN's first plan for dx may have no tensor cores.
CODEC = Conv((16, 264, 256), (16, 256, 512), stride=8, precision=None)
# For dw, its only plan that copies nothing takes twenty times as long as the hardware needs.
OBLONG = Conv((128, 129, 2, 96), (4, 1, 96, 72), stride=(2, 1), precision=None)
UNTIMED = "autotune=False", "deterministic", "no memory"
FIRST = ("NCHW", "OIHW", "NCHW")


@pytest.mark.host
@pytest.mark.cuda_build
def test_every_lopsided_layer_has_a_plan_of_ours_within_its_workspace():
    assert not [
        fault for row in draw.draw(3, 40, "lopsided") for fault in drawn_plans.faults_of(row)
    ]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "terms"),
    [(OBLONG, "tuned"), *itertools.product([CODEC, OBLONG], UNTIMED)],
    ids=lambda value: {id(CODEC): "codec", id(OBLONG): "oblong"}.get(id(value)),
)
def test_it_takes_over_from_a_last_resort(case, terms):
    known = native.module.conv_plan_count()
    native.module.force_plans("", 0)
    native.module.withhold_memory(terms == "no memory")
    try:
        with jaxconv.options(
            autotune=terms != "autotune=False", deterministic=terms == "deterministic"
        ):
            case.check(with_plain=False)
    finally:
        native.module.withhold_memory(False)
    chosen = {record[0].split()[0]: record[1] for record in native.module.conv_plans(known)}
    assert chosen["input" if case is CODEC else "kernel"].startswith(("wgmma", "implicit-gemm")), (
        chosen
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_cudnn_takes_a_pointwise_layer_with_channels_first(dtype):
    case = Conv((4, 8, 12, 128), (1, 1, 128, 96), layout=FIRST, dtype=dtype, precision=None)
    assert "transpose(%arg0" not in lower_for_cuda(case.ours, *case.inputs().values()).as_text()
    with forced("cudnn", passes=3):
        case.check()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_cudnn_reads_a_pointwise_kernel_as_it_lies(dtype):
    native.module.launched_kernels()
    with forced("cudnn", passes=3):
        Conv((4, 8, 12, 128), (1, 1, 128, 96), dtype=dtype, precision=None).check()
    assert "transpose" not in " ".join(native.module.launched_kernels())


HEAVY = {
    "strided": Conv((2, 40, 256), (20, 256, 512), stride=10),
    "dilated": Conv(
        (1, 9, 7, 384), (3, 2, 384, 512), rhs_dilation=(2, 1), bias="float32", activation="silu"
    ),
    "channels-first": Conv((2, 8, 8, 256), (3, 4, 256, 768), stride=2, layout=FIRST),
    "cropped": Conv((1, 4, 5, 6, 512), (1, 2, 3, 512, 768), (2, 1, 1), ((0, 0), (-1, 2), (3, 0))),
}


@pytest.mark.cuda_build
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", HEAVY)
def test_a_kernel_that_outweighs_its_data_is_a_matrix_product(name, dtype, monkeypatch):
    case = dataclasses.replace(HEAVY[name], dtype=dtype)
    if dtype == "bfloat16":  # for as many bytes
        case = dataclasses.replace(case, w=(*case.w[:-1], 2 * case.w[-1]))
    assert all("matrix product" in plan.reason for plan in plans_for_cuda(case))
    inputs = case.inputs()
    y, pullback = case.exact(**inputs)
    dy, step = normal(9, y.shape, dtype), jax.jit(with_gradients(case.ours, tuple(inputs)))
    # The products are plain JAX, so any platform can check them.
    monkeypatch.setattr(plain, "_passes", lambda problem, *_: plain._Products(problem))
    with explaining(Inquiry("cuda")):
        assert_accurate(step(inputs, dy), {"y": y, **pullback(dy)}, rounding=case.rounding)
    monkeypatch.undo()
    with explaining(Inquiry("cuda")):
        lowered = lower_for_cuda(step, inputs, dy)
    assert not custom_calls(lowered) and lowered.as_text().count("dot_general") == 3

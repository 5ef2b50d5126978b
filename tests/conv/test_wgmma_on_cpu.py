"""The wgmma kernels' own source, on an emulated block whose warps drift apart."""

import sys

import numpy as np
import pytest
from helpers.cases import TF32_ROUNDING, Conv
from helpers.emulated import compiled
from helpers.support import assert_accurate, normal, plans_for_cuda

pytestmark = [
    pytest.mark.host,
    pytest.mark.cuda_build,
    pytest.mark.skipif(sys.platform != "linux", reason="its fibers need glibc"),
]


def first(plan, header):
    return next(source for source in plan.kernels if source[0].endswith(f"wgmma/{header}.cuh"))


def unwritten(like, dtype):
    return np.full(like.shape, np.nan, dtype)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_consumers_that_take_turns_at_items_of_one_chunk(dtype):
    """One warp may hand the ring on before its neighbours have learnt where their own item is."""
    case = Conv(
        (4, 700, 64), (3, 64, 64), dtype=dtype, precision=None, bias="float32", residual=True
    )
    inputs = case.inputs()
    run, (exact, _) = compiled(first(plans_for_cuda(case)[0], "gather")), case.exact(**inputs)
    for seed in range(2):
        y = unwritten(exact, inputs["x"].dtype)
        run(inputs["x"], y, inputs["w"], inputs["bias"], inputs["residual"], seed=seed)
        assert_accurate({"y": y}, {"y": exact}, rounding=TF32_ROUNDING)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "kernel_axes"),
    [
        (Conv((16, 22, 23, 96), (3, 3, 96, 128), stride=2, precision=None), (3, 0, 1, 2)),
        (Conv((8, 24, 25, 128), (3, 3, 128, 64), dtype="bfloat16"), (0, 1, 2, 3)),
    ],
    ids=["strided-oki", "16-bit-kio"],
)
def test_all_passes(case, kernel_axes):
    x, w = case.inputs().values()
    x[0, 3:5] *= x.dtype.type(1e-12)  # which float16 cannot hold beside the rest
    y, pullback = case.exact(x=x, w=w)
    dy = normal(5, y.shape, case.dtype)
    exact = {"y": y, **pullback(dy)}
    w, exact["w"] = (array.transpose(kernel_axes).copy() for array in (w, exact["w"]))
    ours = {name: unwritten(exact[name], x.dtype) for name in "yxw"}
    forward, backward = plans_for_cuda(case)
    compiled(first(forward, "gather"))(x, ours["y"], w)
    compiled(first(backward, "gather"))(dy, ours["x"], w)
    compiled(first(backward, "correlate"))(x, dy, ours["w"])
    assert_accurate(ours, exact, rounding=TF32_ROUNDING)

"""Runs every CUDA kernel on small problems, for `make sanitize-gpu`, and asserts that each ran.

It checks no values. test_kernels.py fails if csrc has a kernel that no problem here names.
"""

import argparse
import contextlib
import dataclasses
import itertools
import os
import re
from typing import NamedTuple

if __name__ == "__main__":
    os.environ["JAXCONV_RETUNE"] = "1"  # or the next tool would find nothing left to time
    os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")  # so that buffers have ends
    os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0")  # initcheck faults its kernels

import jax
import numpy as np
from helpers import gathered
from helpers.cases import Case, Conv, Forked, Norm, OneShard
from helpers.geometries import depthwise, implicit_gemm, padded, pooling, wgmma
from helpers.neighbours import Served, Standardised
from helpers.programmed import Programmed
from helpers.support import forced, with_gradients

import jaxconv
from jaxconv._core import native

IMPLICIT_GEMM = (
    "jaxconv_implicit_gemm_pack jaxconv_implicit_gemm_gather jaxconv_implicit_gemm_correlate"
)
DEPTHWISE_KERNELS = {
    "depthwise-scalar": "jaxconv_depthwise_scalar",
    "depthwise-tensor": "jaxconv_depthwise_tensor",
    "implicit-gemm": IMPLICIT_GEMM,
}
WGMMA = "jaxconv_wgmma_pack jaxconv_wgmma_gather jaxconv_wgmma_correlate"
COOPERATIVE = "jaxconv_norm_cooperative_forward jaxconv_norm_cooperative_backward sum_rows"
REGISTERS, BATCH = "jaxconv_norm_registers sum_rows", "jaxconv_norm_batch"
EPILOGUE = "jaxconv_conv_epilogue"


class Problem(NamedTuple):
    kernels: str  # that it must launch
    case: Case | Served
    plans: str = ""  # the prefix to force
    rank: int = 0
    autotune: bool = False
    has_nvrtc: bool = True
    is_hostile: bool = False  # with values too far apart for float16
    fp8: bool = False


def snaked(norm):
    return Programmed(norm, before=("snake",))


def problems():
    for engine, cases in depthwise.ENGINES.items():
        for index, case in enumerate(cases.values()):
            fused = {"bias": "float32", "activation": "silu"} if index % 3 == 2 else {}
            case = dataclasses.replace(case, dtype="bfloat16", **fused)
            yield Problem(DEPTHWISE_KERNELS[engine], case)
    gated = {"dtype": "bfloat16", "bias": "float32", "activation": "silu"}
    yield Problem("jaxconv_depthwise_scalar", dataclasses.replace(depthwise.CASES["3x3"], **gated))
    for index, name in enumerate(implicit_gemm.CASES):
        fused = {"bias": "float32", "activation": "gelu"} if index % 4 == 0 else {}
        case = implicit_gemm.case_of(name, ["bfloat16", "float32"][index % 2], **fused)
        yield Problem(IMPLICIT_GEMM, case, "implicit-gemm")
    for name in implicit_gemm.EVEN_LINES:
        case = implicit_gemm.channels_first(implicit_gemm.case_of(name))
        yield Problem(IMPLICIT_GEMM, case, "implicit-gemm")
    for case in depthwise.MIXED.values():
        yield Problem("", dataclasses.replace(case, dtype="bfloat16"))
    for index, name in enumerate(wgmma.CASES):
        fused = {"bias": "float32", "activation": "gelu"} if index % 4 == 0 else {}
        case = wgmma.case_of(name, ["bfloat16", "float32"][index % 2], **fused)
        yield Problem(WGMMA + " jaxconv_wgmma_add_parts" * (name == "many-tiles"), case, "wgmma")
    yield Problem(WGMMA, wgmma.case_of("pointwise", residual=True), "wgmma")
    yield Problem(WGMMA, wgmma.case_of("deep-line", residual=True), "wgmma")
    yield Problem(
        f"{WGMMA} jaxconv_wgmma_survey", wgmma.case_of("deep-strided", "float32"), "wgmma"
    )
    yield Problem(WGMMA, wgmma.case_of("3x3", "float32", residual=True), "wgmma", is_hostile=True)
    yield Problem(WGMMA, wgmma.case_of("3x3", bias="float32"), "wgmma")
    for index, name in enumerate(padded.CASES | padded.NARROW):
        case = padded.case_of(name, ["bfloat16", "float32"][index % 2])
        yield Problem(IMPLICIT_GEMM, case, "implicit-gemm")
        if name in padded.CASES:
            yield Problem(WGMMA, case, "wgmma")
    for index, name in enumerate(gathered.WIDE | gathered.NARROW):
        case = gathered.case_of(name, ["bfloat16", "float32"][index % 2])
        yield Problem(IMPLICIT_GEMM, case, "implicit-gemm")
        if name in gathered.WIDE:
            yield Problem(WGMMA, case, "wgmma")
    for index, (name, case) in enumerate((depthwise.SCALAR | depthwise.TENSOR).items()):
        kernel = "jaxconv_depthwise_" + ("tensor" if name in depthwise.TENSOR else "scalar")
        yield Problem(kernel, padded.with_modes(case, index, dtype="bfloat16", bias="float32"))
    for dtype, norm in (("bfloat16", "layer"), ("float32", "rms")):
        case = Served(Conv((3, 13, 11, 40), (3, 3, 40, 24), dtype=dtype, precision=None), norm=norm)
        yield Problem(IMPLICIT_GEMM, case, "implicit-gemm")
        yield Problem("jaxconv_wgmma_gather jaxconv_wgmma_correlate", case, "wgmma")
    for dtype in ("bfloat16", "float32"):
        yield Problem(WGMMA, wgmma.case_of("three-bands", dtype, residual=True), "wgmma")
    for index, name in enumerate(wgmma.FP8_CASES):
        case = wgmma.fp8_case_of(name, ["bfloat16", "float32"][index % 2])
        yield Problem(f"{WGMMA} jaxconv_wgmma_measure", case, "wgmma", fp8=True)
    for dtype, kind in itertools.product(
        ["bfloat16", "float32"],
        [{"writes_input": True}, {"activation": "snake", "is_affine": False, "skips": True}],
    ):
        case = Served(wgmma.case_of("3x3", dtype, bias="float32", residual=True), **kind)
        yield Problem(f"{WGMMA} combine_moments", case, "wgmma")
        yield Problem(f"{IMPLICIT_GEMM} combine_moments", case, "implicit-gemm")
    yield Problem("plain_neighbours", case, "reference")
    for dtype in ("float32", "bfloat16"):
        case = Standardised(wgmma.case_of("small-maps", dtype))
        yield Problem("jaxconv_wgmma_pack jaxconv_wgmma_gather", case, "wgmma")
    yield Problem("plain_neighbours", case, "implicit-gemm")
    for name in ("groups-of-3", "stride-and-dilation", "groups-of-8-strided"):
        yield Problem(f"{IMPLICIT_GEMM} combine_moments", Served(implicit_gemm.case_of(name)))
    case = Served(dataclasses.replace(depthwise.TENSOR["5x5"], dtype="bfloat16"))
    yield Problem("jaxconv_depthwise_tensor combine_moments", case)
    for name in ("3x3", "stride-2", "5x5-22-channels"):
        case = Served(dataclasses.replace(depthwise.CASES[name], dtype="bfloat16"))
        yield Problem("jaxconv_depthwise_scalar combine_moments", case)

    case = Conv((2, 9, 12), (3, 12, 5), bias="float32", activation="relu")
    yield Problem(f"reference_pass {EPILOGUE}", case, "reference")
    case = Conv((2, 9, 16), (3, 16, 16), dtype="bfloat16", bias="float32", residual=True)
    yield Problem(f"reference_pass {EPILOGUE}", case, "reference")
    yield Problem("plain_epilogue", case, "reference", has_nvrtc=False)
    in_uneven_runs = Norm((67, 50, 24), 4, activation="silu")
    yield Problem("reference_norm", in_uneven_runs, has_nvrtc=False)
    grouped = Conv((2, 9, 32), (3, 16, 32), dtype="bfloat16")
    yield Problem("transpose_elements fill_with_noise spoil compare_sample", grouped, "cudnn")
    yield Problem("set_bits_beyond_tf32", dataclasses.replace(grouped, dtype="float32"), "cudnn")
    yield Problem(
        "hold_stream", Conv((16, 96, 96, 24), (3, 3, 24, 24), dtype="bfloat16"), autotune=True
    )

    operands = ("scale", "bias", "input_bias", "residual")
    for kernels, shape, groups in (
        (REGISTERS, (2, 64, 32), 8),
        (REGISTERS, (3, 49, 15), 5),
        (REGISTERS, (5, 1, 3000), 1),
        (COOPERATIVE, (2, 2401, 15), 5),
        (COOPERATIVE, (2, 2102, 20), 2),
        (COOPERATIVE, (1, 2400, 64), 2),
    ):
        for axis, dtype in ((-1, "bfloat16"), (1, "float32")):
            yield Problem(kernels, Norm(shape, groups, axis, dtype, "silu", operands))
    for kernels, shape, kind in (
        (BATCH, (8, 300, 64), "batch"),
        (BATCH, (3, 301, 58), "batch"),
        (BATCH, (1, 70, 4104), "batch"),
        (COOPERATIVE, (8, 300, 15), "batch"),
        (REGISTERS, (4, 9, 24), "batch"),
        (REGISTERS, (3, 50, 96), "layer"),
        (REGISTERS, (3, 50, 96), "rms"),
        (REGISTERS, (9, 500, 96), "layer"),
        (COOPERATIVE, (2, 20000), "rms"),
    ):
        yield Problem(kernels, Norm(shape, 1, -1, "bfloat16", "relu", operands).as_kind(kind))
    for axis, dtype, result in ((-1, "bfloat16", "float32"), (1, "float32", "float16")):
        yield Problem(
            COOPERATIVE, Norm((2, 2400, 32), 8, axis, dtype, "silu", operands, result_dtype=result)
        )
    for kernels, shape in ((REGISTERS, (3, 49, 16)), (COOPERATIVE, (2, 2400, 32))):
        for axis, dtype in ((-1, "bfloat16"), (1, "float32")):
            yield Problem(kernels, Forked(Norm(shape, 8, axis, dtype, "silu")))
        for kind in (OneShard, snaked):
            yield Problem(kernels, kind(Norm(shape, 8, -1, "bfloat16", "silu")))
    yield Problem(COOPERATIVE, Norm((7, 120, 5), 1, 1, "bfloat16", "silu").as_kind("batch"))
    yield Problem(BATCH, Norm((70, 49, 6), 1, 1, "bfloat16", "silu").as_kind("batch"))
    batch_norm = Norm((2, 2400, 32), 8, -1, "float32", "silu").as_kind("batch")
    yield from (Problem(BATCH, kind(batch_norm)) for kind in (Forked, OneShard, snaked))
    for case in pooling.KERNELS.values():
        for reduction in ("max", "mean"):
            yield Problem("pool_windows", case.reduced_by(reduction))


def step_of(problem):
    case = problem.case
    if isinstance(case, Served):
        return lambda: case.ours(case.arrays())
    assert not isinstance(case, Programmed) or case.fused() == {"prior expression"}
    inputs = case.inputs()
    if problem.is_hostile:
        inputs["x"][..., 0] *= 1e20
    y = jax.eval_shape(case.plain, **inputs)
    step = jax.jit(with_gradients(case.ours, tuple(inputs)))
    return lambda: step(inputs, np.ones(y.shape, y.dtype))


def run(problem):
    kernels, _, plans, rank, autotune, has_nvrtc, _, fp8 = problem
    if plans == "wgmma" and not wgmma.ON_HOPPER:
        return
    step = step_of(problem)
    native.module.launched_kernels()
    options = jaxconv.options(implementation="native", autotune=autotune, fp8=fp8)
    with options, forced(plans, rank, 0), contextlib.ExitStack() as at_end:
        at_end.callback(native.module.set_compiler_available, True)
        native.module.set_compiler_available(has_nvrtc)
        jax.block_until_ready(step())
    symbols = " ".join(native.module.launched_kernels())
    # A mangled name follows its length.
    missing = [k for k in kernels.split() if not re.search(rf"\b{k}\b|{len(k)}{k}", symbols)]
    assert symbols and not missing, f"{problem} did not launch {missing}, but {symbols}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", type=int, default=0)
    parser.add_argument("--parts", type=int, default=1)
    arguments = parser.parse_args()
    mine = list(problems())[arguments.part :: arguments.parts]
    for problem in mine:
        run(problem)
    print(f"ran {len(mine)} problems", flush=True)


if __name__ == "__main__":
    main()

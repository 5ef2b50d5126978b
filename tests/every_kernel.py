"""Runs every CUDA kernel on small problems, for `make sanitize-gpu`. It checks no values."""

import argparse
import dataclasses
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")  # so that each buffer has ends
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0")  # whose kernels initcheck faults

import jax
import numpy as np
import test_depthwise
import test_gemm
from cases import Conv, Norm
from support import forced, with_gradients

import jaxconv


def runs():
    """Each is a case, and the prefix and rank of its plans."""
    for index, case in enumerate(test_depthwise.CASES.values()):
        fused = {"bias": "float32", "activation": "silu"} if index % 3 == 0 else {}
        yield dataclasses.replace(case, dtype="bfloat16", **fused), "", 0
    for index, name in enumerate(test_gemm.CASES):
        fused = {"bias": "float32", "activation": "gelu"} if index % 4 == 0 else {}
        if name != "stem":  # XLA reads its dx, and initcheck does not see TMA's stores write it.
            yield test_gemm.case_of(name, **fused), "gemm", index % 10
    for case in test_gemm.BY_WARP_GROUPS.values():
        yield dataclasses.replace(case, x=(4, *case.x[1:]), dtype="bfloat16"), "gemm wgmma", 0
    yield test_gemm.case_of("odd-channels", "float32"), "gemm", 0
    yield Conv((2, 9, 12), (3, 12, 5), bias="float32", activation="relu"), "reference", 0
    operands = ("scale", "bias", "input_bias", "residual")
    for shape, groups in (((2, 64, 32), 8), ((3, 49, 15), 5), ((1, 2400, 64), 2)):
        for axis, dtype in ((-1, "bfloat16"), (1, "float32")):
            yield Norm(shape, groups, axis, dtype, "silu", operands), "", 0
    yield Conv((2, 9, 32), (3, 16, 32), dtype="bfloat16"), "cudnn", 0  # its transposes and audit
    for case in test_gemm.WIDE_AND_DILATED.values():
        for rank in (0, 4):
            yield dataclasses.replace(case, dtype="bfloat16"), "gemm", rank
    for axis, dtype, result in ((-1, "bfloat16", "float32"), (1, "float32", "float16")):
        yield Norm((2, 64, 32), 8, axis, dtype, "silu", operands, result_dtype=result), "", 0
    yield (
        Conv((2, 9, 16), (3, 16, 16), dtype="bfloat16", bias="float32", residual=True),
        "reference",
        0,
    )


def passes_of(case):
    """cuDNN's TF32 kernels fail under the tools, so such a case runs only our pass."""
    if isinstance(case, Conv) and case.dtype == "float32" and case.precision is None:
        return lambda *arguments: with_gradients(case.ours, ("w",))(*arguments)["w"]
    return with_gradients(case.ours, tuple(case.inputs()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", type=int, default=0)
    parser.add_argument("--parts", type=int, default=1)
    arguments = parser.parse_args()
    mine = list(runs())[arguments.part :: arguments.parts]
    for case, prefix, rank in mine:
        inputs = case.inputs()
        y = jax.eval_shape(case.plain, **inputs)
        with jaxconv.options(implementation="native", autotune=False), forced(prefix, rank, 0):
            jax.block_until_ready(jax.jit(passes_of(case))(inputs, np.ones(y.shape, y.dtype)))
    print(f"ran {len(mine)} problems", flush=True)


if __name__ == "__main__":
    main()

"""Compiles a dense kernel for the CPU, against the stand-ins for PTX in tests/emulator."""

import ctypes
import mmap
import os
import pathlib
import subprocess
import tempfile

import numpy as np

import jaxconv
from helpers.support import plans_for_cuda

TESTS = pathlib.Path(__file__).parents[1]
_FENCE_BYTES = 1 << 16
# Where some fields of csrc/conv/dense/wgmma/layout.h lie among a kernel's constants.
_STAGES, _SOURCE, _TARGET, _SOURCE_PITCH, _TARGET_PITCH = 2, slice(9, 13), slice(16, 20), 22, 23


def compiled(source):
    """`source` is one of a plan's `kernels`. The result is `run` of tests/emulator/launch.h."""
    header, constants, program, definitions = source
    fields = lambda values: ", ".join(f"Field{{{value}}}" for value in values)
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "kernel.h").write_text(
            f"#define JAXCONV_CONSTANTS {fields(constants)}\n"
            f"#define JAXCONV_PROGRAM {fields(program)}\n"
            f'{definitions}#include "{header}"\n'
        )
        includes = (f"-I{path}" for path in (folder, TESTS / "emulator", TESTS.parent / "csrc"))
        flags = ["-std=c++17", "-O2", "-w", "-shared", "-fPIC", "-fvisibility=hidden"]
        flags += ["-fno-strict-aliasing", "-U_FORTIFY_SOURCE", "-Wno-psabi"]
        flags += [*["-DGATHERS"] * ("gather" in header), *["-DFP8"] * ("fp8" in header)]
        library, main = f"{folder}/kernel.so", TESTS / f"emulator/{header.split('/')[-2]}.cc"
        subprocess.run(
            [os.getenv("CXX", "c++"), *flags, *includes, main, "-o", library], check=True
        )
        loaded = ctypes.CDLL(library)
    loaded.run.restype = loaded.ended_early.restype = ctypes.c_bool

    def run(source, target, kernel, bias=None, residual=None, blocks=2, seed=0, **others):
        table, *more = map(others.get, ("table", "x", "activated", "kernel_scale", "totals"))
        arrays, runs = (source, target, kernel, bias, residual, table, *more), others.get("runs", 1)
        call = [0 if array is None else array.ctypes.data for array in arrays]
        call += [0 if table is None else table[0].size, runs, len(source) // runs, blocks, seed]
        assert loaded.run((ctypes.c_int64 * len(call))(*call)), "a block never ended"
        assert not loaded.ended_early(), "XLA's next kernel may read the result too soon"

    return run


def fenced(array, rng):
    """A copy that starts or ends at memory which nothing may touch."""
    size = -(-array.nbytes // _FENCE_BYTES) * _FENCE_BYTES
    memory = mmap.mmap(-1, size + 2 * _FENCE_BYTES)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for fence in (start, start + _FENCE_BYTES + size):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence), _FENCE_BYTES, 0)
    offset = _FENCE_BYTES + rng.choice([0, size - array.nbytes])
    copy = np.frombuffer(memory, array.dtype, array.size, offset).reshape(array.shape)
    copy[...] = array
    return copy


def emulated(case, inputs, dy, rng, names="yxw", fp8=False):
    """y, and the gradients, as far as a GPU would time wgmma for the case as it is."""
    with jaxconv.options(fp8=fp8, implementation="native" if fp8 else None):
        (forward, *_, backward), x, results = plans_for_cuda(case), inputs["x"], {}
    side = lambda a: [*[1] * (5 - a.ndim), *a.shape[1:-1], a.shape[-1] // case.groups]
    for name in names:
        source, target = (dy, x) if name == "x" else (x, dy)
        header = f"wgmma/{'correlate' if name == 'w' else 'gather' + '_fp8' * fp8}.cuh"
        stages = [inputs.get(stage) for stage in ("bias", "residual")] if name == "y" else []
        if name == "w" and "bias" in inputs and x.itemsize == 2:  # for its gradient
            stages = [np.full_like(inputs["bias"], np.nan)]
        kernels = [
            kernel
            for kernel in (forward if name == "y" else backward).kernels
            if kernel[0].endswith(header)
            and [kernel[1][_SOURCE], kernel[1][_TARGET]] == [side(source), side(target)]
            and bool(kernel[1][_STAGES]) == any(stage is not None for stage in stages)
        ]
        if not kernels:
            continue
        kernel = kernels[rng.integers(len(kernels))]
        outputs_axis = 0 if kernel[1][_TARGET_PITCH if name == "x" else _SOURCE_PITCH] == 1 else -1
        arrays = source, target, np.moveaxis(inputs["w"], -1, outputs_axis), *stages
        arrays = [None if array is None else fenced(array, rng) for array in arrays]
        result = arrays[2 if name == "w" else 1]
        result[...] = np.nan
        compiled(kernel)(*arrays, blocks=int(rng.choice([1, 2, 3])), seed=int(rng.integers(1000)))
        results[name] = np.moveaxis(result, outputs_axis, -1) if name == "w" else result
        results |= {"bias": arrays[3]} if name == "w" and stages else {}
    return results


def emulated_channels_first(case, inputs, dy, rng):
    """The same for the general engine, and a case that keeps its channels first."""
    forward, *_, backward = plans_for_cuda(case)
    x, dy = (fenced(np.moveaxis(array, -1, 1), rng) for array in (inputs["x"], dy))
    w = fenced(np.moveaxis(inputs["w"], (-1, -2), (0, 1)), rng)
    y, dx, dw = (fenced(np.full_like(like, np.nan), rng) for like in (dy, x, w))
    for plan, header, tensors in (
        (forward, "gather", (x, y, w)),
        (backward, "gather", (dy, dx, w)),
        (backward, "correlate", (x, dy, dw)),
    ):
        kernels = [kernel for kernel in plan.kernels if f"implicit_gemm/{header}" in kernel[0]]
        compiled(kernels[rng.integers(len(kernels))])(*tensors)
    data = {"y": np.moveaxis(y, 1, -1), "x": np.moveaxis(dx, 1, -1)}
    return data | {"w": np.moveaxis(dw, (0, 1), (-1, -2))}


def emulated_with_neighbours(case, arrays, rng, engine="wgmma"):
    """The same for a `Served`, by the names of its calls' results."""
    (forward, _), (backward, _) = case.calls("cuda", arrays)
    arrays = {name: fenced(array, rng) for name, array in arrays.items()}
    x, dy, w, table = map(arrays.get, ("x", "dy", "w", "prologue"))
    y, dx, dw, h = (fenced(np.full_like(like, np.nan), rng) for like in (dy, x, w, x))
    moments = np.zeros((case.runs, y.shape[-1], 3), np.float32)
    rows = 0 if table is None else table.shape[1] - (case.is_affine and not case.norm)
    sums = np.zeros((case.runs, rows, x.shape[-1]), np.float32)
    for call, header, tensors, others in (
        (
            forward,
            "gather",
            (x, y, w, arrays.get("bias"), arrays.get("residual")),
            {"totals": moments},
        ),
        (
            backward,
            "gather",
            (dy, dx, w, None, arrays.get("dskip")),
            {"x": x, "activated": h, "totals": sums},
        ),
        (backward, "correlate", (x, dy, dw), {}),
    ):
        kernels = [kernel for kernel in call.plan.kernels if f"{engine}/{header}" in kernel[0]]
        run = compiled(kernels[rng.integers(len(kernels))])
        run(
            *tensors,
            blocks=int(rng.choice([1, 2, 3])),
            seed=int(rng.integers(1000)),
            table=table,
            runs=case.runs,
            **others,
        )
    results = {"y": y, "moments": moments, "dx": dx, "dw": dw[None]}
    return (
        results
        | ({"dprologue": sums} if rows else {})
        | ({"activated": h} if case.writes_input else {})
    )

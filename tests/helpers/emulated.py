"""Compiles a wgmma kernel for the CPU, against the stand-ins for PTX in tests/emulator."""

import ctypes
import os
import pathlib
import subprocess
import tempfile

TESTS = pathlib.Path(__file__).parents[1]


def compiled(source):
    """`source` is one of a plan's `kernels`. The result is `run` of tests/emulator/wgmma.cc."""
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
        flags += [
            "-fno-strict-aliasing",
            "-U_FORTIFY_SOURCE",
            *["-DGATHERS"] * ("gather" in header),
        ]
        library, main = f"{folder}/kernel.so", TESTS / "emulator/wgmma.cc"
        subprocess.run(
            [os.getenv("CXX", "c++"), *flags, *includes, main, "-o", library], check=True
        )
        function = ctypes.CDLL(library).run
    function.restype = ctypes.c_bool

    def run(source, target, kernel, bias=None, residual=None, blocks=2, seed=0):
        arrays = source, target, kernel, bias, residual
        addresses = (ctypes.c_void_p(None if a is None else a.ctypes.data) for a in arrays)
        assert function(*addresses, blocks, seed), "a block never ended"

    return run

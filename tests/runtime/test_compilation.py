"""Kernels compiled at run time, their cache on disk, and machines without NVRTC."""

import dataclasses
import hashlib
import itertools
import os
import subprocess
import sys

import pytest
from helpers.cases import Conv, Norm
from helpers.geometries import depthwise, implicit_gemm
from helpers.support import ON_GPU, child_environment, plans_for_cuda

import jaxconv
from jaxconv._core import native

pytestmark = pytest.mark.cuda_build


CASES = depthwise.CASES | implicit_gemm.CASES | {"norm": Norm((9, 4, 48), 2, activation="silu")}


def sources(name, **changes):
    case = dataclasses.replace(CASES[name], **{"dtype": "bfloat16"} | changes)
    return [source for plan in plans_for_cuda(case) for source in plan.kernels]


@pytest.mark.host
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("causal", {"bias": "float32", "activation": "silu"}),
        ("dilated", {"dtype": "float32"}),
        ("stride-2-4x4", {"dtype": "float16"}),
        ("7x7-small-map", {"bias": "float32"}),
        ("groups-of-3", {"bias": "float32", "activation": "gelu"}),
        ("transposed-groups", {"dtype": "float32"}),
        ("planar", {"dtype": "float16"}),
        ("norm", {"result_dtype": "float32"}),
        ("norm", {"activation": ("leaky_relu", 0.25), "kind": "rms", "operands": ("scale",)}),
        ("norm", {"activation": "elu", "kind": "batch"}),
        ("norm", {"x": (9, 400, 48), "kind": "batch", "operands": ("scale", "residual")}),
        ("norm", {"x": (2, 4000, 48)}),
        ("3x3", {"bias": "float32", "activation": "relu"}),
        ("3x3", {"activation": "silu"}),
        ("7x7-small-map", {"activation": "gelu"}),
        ("causal", {"activation": "leaky_relu"}),
        ("causal", {"activation": "relu6", "dtype": "float32"}),
        ("groups-of-3", {"activation": "mish"}),
    ],
)
def test_specialisations_compile(name, changes):
    found = sources(name, **changes)
    assert len(found) >= 2
    others = itertools.cycle([80, 120, 80, 100])
    for source, architecture in [(s, a) for s in found for a in (90, next(others))]:
        code = native.module.compile_kernel(source, architecture)
        assert code.startswith(b"\x7fELF") and b"jaxconv_" in code
        assert architecture in code[48:50]  # in the ELF header's flags


@pytest.fixture(scope="module")
def source():
    return sources("3x3")[0]


@pytest.fixture(scope="module")
def digest(source):
    return hashlib.sha1(native.module.compile_kernel(source, 80)).hexdigest()


def start(source, folder, architecture=80, prelude=""):
    code = f"""
import hashlib
from jaxconv._core import native
{prelude}
print(hashlib.sha1(native.module.compile_kernel({source}, {architecture})).hexdigest())
"""
    environment = child_environment(JAXCONV_CACHE_DIR=str(folder))
    return subprocess.Popen([sys.executable, "-c", code], env=environment, stdout=subprocess.PIPE)


def result(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return output.decode().strip()


@pytest.mark.host
def test_the_cache_hits_and_tells_architectures_apart(source, digest, tmp_path):
    folder = tmp_path / "größe" / "new folder"
    assert result(start(source, folder)) == digest
    (entry,) = folder.iterdir()
    written = entry.stat()
    assert result(start(source, folder)) == digest
    assert (entry.stat().st_ino, entry.stat().st_mtime_ns) == (written.st_ino, written.st_mtime_ns)
    assert result(start(source, folder, 90)) != digest
    assert len(list(folder.iterdir())) == 2


@pytest.mark.host
def test_a_kernels_source_and_ptx_can_be_dumped(source, digest, tmp_path, monkeypatch):
    result(start(source, tmp_path / "cache"))  # A cached kernel is dumped too.
    monkeypatch.setenv("JAXCONV_DUMP_DIR", str(dump := tmp_path / "größe" / "new folder"))
    assert result(start(source, tmp_path / "cache")) == digest
    text, ptx = (path.read_text() for path in sorted(dump.iterdir()))
    assert f'#include "{source[0]}"' in text
    assert ".target sm_80" in ptx and ".entry jaxconv_" in ptx

    monkeypatch.setenv("JAXCONV_DUMP_DIR", __file__)
    with pytest.raises(ValueError, match=r"JAXCONV_DUMP_DIR must be a folder, got .*compilation"):
        native._dump_folder()


@pytest.mark.host
def test_a_damaged_entry_is_compiled_again(source, digest, tmp_path):
    result(start(source, tmp_path))
    (entry,) = tmp_path.iterdir()
    whole = entry.read_bytes()
    for damaged in (b"", whole[:-100], whole[:999] + bytes([whole[999] ^ 1]) + whole[1000:]):
        entry.write_bytes(damaged)
        assert result(start(source, tmp_path)) == digest
        assert entry.read_bytes() == whole


@pytest.mark.host
@pytest.mark.parametrize("change", ["group", "world", "owner"])
def test_an_entry_that_another_user_could_have_written_is_not_trusted(
    source, digest, tmp_path, change
):
    result(start(source, tmp_path))
    (entry,) = tmp_path.iterdir()
    if change != "owner":
        entry.chmod(0o664 if change == "group" else 0o646)
    elif os.geteuid() == 0:
        os.chown(entry, 12345, -1)
    else:
        pytest.skip("only root can give a file away")
    assert result(start(source, tmp_path)) == digest
    assert (entry.stat().st_uid, entry.stat().st_mode & 0o022) == (os.geteuid(), 0)


@pytest.mark.host
def test_the_cache_drops_what_was_read_longest_ago(source, tmp_path):
    for age, name in enumerate(["a1.kernel", "a2.kernel", "a3.kernel", "mine.kernel", "a4.txt"], 1):
        with open(tmp_path / name, "wb") as file:
            file.truncate(100 << 20)
        os.utime(tmp_path / name, (1e9 - age, 1e9))
    result(start(source, tmp_path))
    left = {path.name for path in tmp_path.iterdir()}
    assert len(left) == 5 and "a3.kernel" not in left


@pytest.mark.host
def test_a_child_that_is_forked_during_a_compilation_can_exit(source, tmp_path):
    prelude = f"""
import os, signal
native.module.start_compiling({source})
if not (child := os.fork()):
    signal.alarm(60)
    native.module.stop_compiling()  # as at its exit
    os._exit(7)
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
"""
    assert result(start(source, tmp_path, prelude=prelude))


@pytest.mark.host
@pytest.mark.parametrize("folder", ["/proc", "/proc/version/below-a-file"])  # even for root
def test_a_folder_that_cannot_be_written(source, digest, folder):
    assert result(start(source, folder)) == digest


@pytest.mark.host
def test_a_full_disk_leaves_nothing_behind(source, digest, tmp_path):
    prelude = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"
    assert result(start(source, tmp_path, prelude=prelude)) == digest
    assert not list(tmp_path.iterdir())


@pytest.mark.host
def test_processes_at_once(source, digest, tmp_path):
    processes = [start(source, tmp_path) for _ in range(3)]
    assert list(map(result, processes)) == [digest] * 3
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.host
def test_an_untuned_pass_compiles_nothing_for_engines_that_it_does_not_choose():
    case = Conv((32, 64, 64, 64), (1, 1, 64, 64), dtype="bfloat16")
    folders = lambda: {source[0].split("/")[2] for source in plans_for_cuda(case)[0].kernels}
    assert folders() == {"wgmma", "implicit_gemm"}
    with jaxconv.options(autotune=False):
        assert len(folders()) == 1


_WITHOUT_NVRTC = """
import dataclasses, re, sys, types, warnings, jax, numpy as np, jaxconv
from jaxconv._core import native
from helpers.cases import Conv, Norm
from helpers.support import assert_accurate, engines_for_cuda, normal
from helpers.support import plans_for_cuda, with_gradients
from helpers.geometries.depthwise import CASES
native.module.look_for_nvrtc(["missing.so"])
warnings.simplefilter("always")
"""


def without_nvrtc(code):
    environment = child_environment(JAX_PLATFORMS="" if ON_GPU else "cpu")
    command = [sys.executable, "-c", _WITHOUT_NVRTC + code]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.host
def test_without_nvrtc_there_is_one_warning_and_xla():
    done = without_nvrtc("""
native.gpus = lambda: [types.SimpleNamespace(compute_capability="9.0")]
native.module.cuda_driver = lambda: native.module.cuda_built
native.load_cudnn = lambda: 91900
for case in (CASES["3x3"], CASES["three-channels"], Norm((9, 4, 48), 2)):
    assert all(re.search("needs? NVRTC", plan.reason) for plan in plans_for_cuda(case))
for slow in (Conv((2, 9, 12), (3, 3, 12)), Conv((2, 9, 128), (3, 128, 128))):
    assert "slow plans" in plans_for_cuda(slow)[0].reason
""")
    assert done.stderr.count("cannot compile kernels (NVRTC was not found); `pip install") == 1


@pytest.mark.gpu
def test_a_program_planned_with_nvrtc_runs_without_it():
    without_nvrtc("""
native.compiler_error = lambda: ""  # as on the machine that exported it
native.start_compiling = lambda plan: None
programs = []
endings = {"stride-2": None, "causal": "silu", "5x5": "relu", "9x9": None}
half = {"dtype": "bfloat16", "bias": "float32"}
cases = [dataclasses.replace(CASES[name], activation=endings[name], **half) for name in endings]
wide_rows = Norm((4, 50, 512), 1).as_kind("layer")  # whose reference needs more workspace
for case in (*cases, Norm((9, 4, 48), 2), wide_rows):
    inputs = case.inputs()
    y, pullback = case.exact(**inputs)
    case.avoid_kinks(inputs, dy := normal(9, y.shape, case.dtype))
    lowered = jax.jit(with_gradients(case.ours, tuple(inputs))).lower(inputs, dy)
    programs.append((lowered, (inputs, dy), {"y": y, **pullback(dy)}, case.rounding))
for lowered, arguments, exact, rounding in programs:
    native.module.launched_kernels()
    assert_accurate(lowered.compile()(*arguments), exact, rounding=rounding)
    symbols = " ".join(native.module.launched_kernels())
    assert re.search("plain_epilogue|reference_norm", symbols), symbols
    assert not re.search("jaxconv_(depthwise|implicit_gemm|norm|conv)_", symbols), symbols
""")

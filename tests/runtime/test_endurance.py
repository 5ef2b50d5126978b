"""What a long run relies on: slices of the campaign and the soak, eviction and determinism."""

import pathlib
import subprocess
import sys

import jax
import pytest
from helpers.geometries.wgmma import ON_HOPPER
from helpers.support import ON_GPU, child_environment

import jaxconv
from jaxconv._core import native
from jaxconv._core.options import current_options

FOLDER = pathlib.Path(__file__).parents[1]


def output_of(*arguments, **variables):
    """Of a Python process on the platform of these tests."""
    environment = child_environment(JAX_PLATFORMS="cuda,cpu" if ON_GPU else "cpu") | variables
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_a_slice_of_the_campaign():
    count = 24 if ON_GPU else 60
    output = output_of(FOLDER / "campaign.py", "--count", count)
    for words in (f"{count} problems", "hostile", "prior expression"):
        assert words in output


@pytest.mark.gpu
@pytest.mark.parametrize("capability", ["80", "86"])
def test_the_paths_of_older_gpus(capability):
    arguments = ("--first", capability + "000", "--count", 24)
    output = output_of(FOLDER / "campaign.py", *arguments, JAXCONV_GPU_CAPABILITY=capability)
    assert "implicit-gemm" in output and "wgmma" not in output


@pytest.mark.host
@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_slice_of_the_soak():
    arguments = ("--steps", 800, "--shapes", 40)
    assert output_of(FOLDER / "soak.py", *arguments, JAXCONV_CACHED_PLANS="8").count(" MB\n") == 2


_EVICTING = """
import jax, numpy as np, jaxconv
from helpers.cases import Conv
from jaxconv._core import native
from helpers.support import with_gradients

jaxconv.set_options(implementation="native", deterministic=True)
def program(length):
    case = Conv((2, length, 72), (3, 72, 72), dtype="bfloat16", rhs_dilation=3)
    inputs = jax.device_put(case.inputs())
    function = jax.jit(with_gradients(case.ours, ("x", "w")))
    return lambda: jax.device_get(function(inputs, inputs["x"]))

programs = [program(length) for length in (8, 9, 10)]
first = [run() for run in programs]
for _ in range(2):
    jax.tree.map(np.testing.assert_array_equal, [run() for run in programs], first)
print(native.module.conv_plan_count())
"""


@pytest.mark.slow
def test_programs_survive_the_eviction_of_their_plans():
    assert int(output_of("-c", _EVICTING, JAXCONV_CACHED_PLANS="3", JAX_PLATFORMS="cpu")) == 27


@pytest.mark.gpu
@pytest.mark.parametrize("flag", ["graph_min_graph_size=1", "enable_command_buffer="])
def test_on_a_gpu_a_program_holds_its_plans(flag):
    flags = f"--xla_gpu_{flag}"
    assert int(output_of("-c", _EVICTING, JAXCONV_CACHED_PLANS="3", XLA_FLAGS=flags)) == 9


_CROWDING = """
import jax, numpy as np, jaxconv
from helpers.cases import Conv, Norm
from jaxconv._core import native

def crowd(first):  # Nothing launches these, so they need not compile.
    for constant in range(first, first + 1100):
        native.module.start_compiling(("missing.h", [constant], [], ""))
    return native.module.kernel_module_count()
"""


@pytest.mark.host
@pytest.mark.cuda_build
def test_idle_kernels_are_limited():
    assert output_of("-c", _CROWDING + "print(crowd(0), crowd(2000))") == "1024 1024\n"


@pytest.mark.host
@pytest.mark.cuda_build
def test_a_plan_does_not_keep_its_kernels():
    code = """
from helpers.support import plans_for_cuda

engines, plan = set(), native.plan
def holding(target, platform, in_model, *call):
    engines.update(native.module.hold_plans(*call))
    return plan(target, platform, in_model, *call)

native.plan = holding
for case in (
    Conv((2, 50, 72), (3, 4, 72), dtype="bfloat16"),
    Conv((8, 32, 32, 128), (3, 3, 128, 128), dtype="bfloat16"),
):
    plans_for_cuda(case, abstract=True)
print(*sorted(engines), native.module.kernel_module_count() >= 6, crowd(0))
"""
    output = output_of("-c", _CROWDING + code, JAX_PLATFORMS="cpu")
    assert output == "implicit-gemm reference wgmma True 1024\n"


@pytest.mark.gpu
@pytest.mark.parametrize("flag", ["graph_min_graph_size=1", "enable_command_buffer="])
def test_a_kernel_stays_loaded_as_long_as_its_program_lives(flag):
    """And no longer, though its plan stays."""
    code = f"""
jaxconv.set_options(implementation="native", deterministic=True)
kernels, cases = zip(*[
    ("jaxconv_norm_registers", Norm((4, 50, 96), 1).as_kind("layer")),
    ("jaxconv_implicit_gemm_gather", Conv((2, 50, 72), (3, 4, 72), dtype="bfloat16")),
    ("jaxconv_wgmma_gather", Conv((8, 32, 32, 128), (3, 3, 128, 128), precision=None)),
][:{2 + ON_HOPPER}])
x = [case.inputs() for case in cases]
program = jax.jit(lambda x: [case.ours(**own) for case, own in zip(cases, x)])
y = [jax.device_get(program(x)) for _ in range(3)][0]
assert native.module.launched_kernels() >= set(kernels)
held = crowd(0)
jax.tree.map(np.testing.assert_array_equal, program(x), y)
jax.clear_caches()
print(held - len(kernels), crowd(2000))
jax.tree.map(np.testing.assert_array_equal, program(x), y)
"""
    code = _CROWDING + "native.module.launched_kernels()" + code
    assert output_of("-c", code, XLA_FLAGS=f"--xla_gpu_{flag}") == "1024 1024\n"


@pytest.mark.host
@pytest.mark.cuda_build
def test_the_compiler_has_stopped_before_python_ends(tmp_path):
    code = f"""
import atexit, os, time
count = lambda: len(os.listdir({str(tmp_path)!r}))
atexit.register(lambda: print(count(), time.sleep(2) or count()))  # It runs after jaxconv's.
from helpers.cases import Conv
from jaxconv._core import native
from helpers.support import plans_for_cuda

for length in range(9, 21):
    for plan in plans_for_cuda(Conv((2, length, 12), (3, 3, 12), dtype="bfloat16")):
        for source in plan.kernels:
            native.module.start_compiling(source)
"""
    before, after = output_of("-c", code, JAXCONV_CACHE_DIR=str(tmp_path)).split()
    assert 0 < int(before) == int(after)


_RETUNING = """
import jax, jaxconv
from helpers.cases import Conv
from jaxconv._core import native

jaxconv.set_options(implementation="native")
cases = [Conv((64, length, 256), (1, 256, 256), dtype="bfloat16") for length in (640, 720)]
for case in 2 * cases:
    jax.jit(case.ours)(**case.inputs()).block_until_ready()
    jax.clear_caches()
print([bool(timings) for _, _, timings, _ in native.module.conv_plans(0)])
"""


@pytest.mark.gpu
def test_an_evicted_plan_is_tuned_again():
    flags = "--xla_gpu_enable_command_buffer="
    assert (
        output_of("-c", _RETUNING, JAXCONV_CACHED_PLANS="1", XLA_FLAGS=flags) == f"{[True] * 4}\n"
    )


_UNDER_MPS = """
import jax, jaxconv
from helpers.cases import Norm
from jaxconv._core import native
from helpers.support import custom_calls, lower_for_cuda

large = Norm((4, 3000, 32), 4)
cases = [large, large.as_kind("batch"), Norm((4, 50, 96), 1).as_kind("layer")]
"""


@pytest.mark.cuda_build
def test_under_mps_a_cooperative_norm_stays_out_of_cuda_graphs():
    code = """
for case in cases:
    print(custom_calls(lower_for_cuda(case.ours, case.inputs()["x"]))[0].target)
    case.check()
"""
    targets = output_of("-c", _UNDER_MPS + code, JAXCONV_GPU_MPS="1").split()
    assert [target.endswith("_uncaptured") for target in targets] == [True, True, False]


@pytest.mark.gpu
def test_under_mps_a_norm_that_was_lowered_elsewhere_runs_in_a_cuda_graph():
    code = """
plan = native.plan
native.plan = lambda *call: plan(*call)._replace(is_captured=True)
print(len([case.check() for case in cases]))
"""
    flags = "--xla_gpu_graph_min_graph_size=1"
    assert output_of("-c", _UNDER_MPS + code, JAXCONV_GPU_MPS="1", XLA_FLAGS=flags) == "3\n"


_DIGESTS = """
import hashlib, os, jax, numpy as np, jaxconv
from helpers.cases import Conv, Norm
from helpers.support import with_gradients

has_flag = "deterministic" in os.getenv("XLA_FLAGS", "")
jaxconv.set_options(implementation="native", deterministic=not has_flag)
for case in (
    Conv((8, 28, 28, 16), (3, 3, 16, 32), precision=None),
    Conv((8, 14, 14, 32), (3, 3, 4, 32), dtype="bfloat16", bias="float32"),
    Conv((8, 14, 14, 32), (5, 5, 1, 32), dtype="float16"),
    Norm((4, 3000, 32), 4, activation="silu"),
):
    inputs = case.inputs()
    dy = case.ours(**inputs)
    results = jax.jit(with_gradients(case.ours, tuple(inputs)))(inputs, dy)
    print([hashlib.sha1(np.asarray(a).tobytes()).hexdigest() for a in results.values()])
"""


@pytest.mark.slow
def test_determinism_across_processes():
    by_option = output_of("-c", _DIGESTS)
    assert by_option.count("\n") == 4
    assert by_option == output_of("-c", _DIGESTS, XLA_FLAGS="--xla_gpu_deterministic_ops=true")


@pytest.mark.host
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--xla_gpu_deterministic_ops", True),
        ("--xla_dump_to=x --xla_gpu_exclude_nondeterministic_ops=true", True),
        ("--xla_gpu_deterministic_ops=true --xla_gpu_deterministic_ops=false", False),
    ],
)
def test_xlas_determinism_flags(flags, expected, monkeypatch):
    jax.devices()  # XLA itself reads the flags once, here.
    monkeypatch.setenv("XLA_FLAGS", flags)
    with jaxconv.options(deterministic=False):
        assert current_options().deterministic == expected


def test_importing_starts_no_backend_and_loads_no_driver():
    code = """
import jaxconv, pathlib
assert "libcuda." not in pathlib.Path("/proc/self/maps").read_text()
import jax
jax.config.update("jax_num_cpu_devices", 3)  # raises once a backend has started
print(len(jax.devices("cpu")))
"""
    assert output_of("-c", code) == "3\n"


@pytest.mark.host
def test_tuning_on_several_devices_is_bounded_until_it_pauses():
    choices = [(0, 4), (4, 9), (12, 16), (16, 16), (25, 25), (40, 50), (50, 56), (56, 56)]
    expected = [True, True, True, False, False, True, True, False]
    assert native.module.may_be_timed(choices) == expected

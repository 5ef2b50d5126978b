"""Which passes `options(fp8=True)` reaches, and how that is reported."""

import dataclasses
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.cases import Conv
from helpers.geometries.wgmma import FP8_CASES, fp8_case_of
from helpers.support import ON_GPU, lower_for_cuda, normal, plans_for_cuda

import jaxconv
from jaxconv._compare import clock
from jaxconv._core import native

pytestmark = pytest.mark.host
on_a_cpu = pytest.mark.skipif(ON_GPU, reason="is about a machine without the engine")
BOTH = ("y", "dx")
WIDE = Conv((8, 64, 64, 512), (3, 3, 512, 512), dtype="bfloat16", precision=None)
SMALL = fp8_case_of("3x3")


def like(x, w, **changes):
    return dataclasses.replace(WIDE, x=x, w=w, **changes)


def shapes_of(case):
    return [jax.ShapeDtypeStruct(shape, case.dtype) for shape in (case.x, case.w)]


def step_of(function):
    return jax.value_and_grad(lambda *args: function(*args).astype("float32").sum(), (0, 1))


def passes(function, *args, platform="cuda", **options):
    with jaxconv.options(fp8=True, **options):
        return [record.fp8 for record in jaxconv.explain(step_of(function), platform)(*args)]


@pytest.mark.cuda_build
@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (WIDE, BOTH),
        (dataclasses.replace(WIDE, dtype="float32"), BOTH),
        (dataclasses.replace(WIDE, precision="highest"), ()),
        (like((8, 64, 64, 32), (3, 3, 32, 32)), ()),
        (like((8, 64, 64, 512), (7, 7, 1, 512)), ()),
        (like((2048, 7, 7, 512), (3, 3, 512, 512)), ()),
        (like((512, 28, 28, 128), (3, 3, 128, 128)), ()),
        (like((64, 56, 56, 256), (1, 1, 256, 256)), ()),
        (SMALL, ()),
    ],
    ids=[
        "wide",
        "float32",
        "highest",
        "narrow",
        "depthwise",
        "small-maps",
        "small-gain",
        "bound-by-memory",
        "too-small",
    ],
)
def test_the_planner_takes_it_only_where_it_gains(case, expected):
    assert passes(case.ours, *shapes_of(case)) == [expected]
    program = lambda: lower_for_cuda(step_of(case.ours), *shapes_of(case)).as_text()
    without = program()
    with jaxconv.options(fp8=True):
        assert "fp8" not in without and program().count("fp8 = 1") == len(expected)
        assert expected or program() == without


@pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda_build)])
def test_native_takes_it_for_every_wide_layer(platform):
    narrow, planar = (
        like((2, 9, 9, 32), (3, 3, 32, 32)),
        fp8_case_of("3x3", layout=("NCHW", "OIHW", "NCHW")),
    )
    for case in (narrow, planar, *map(fp8_case_of, FP8_CASES)):
        found = passes(case.ours, *shapes_of(case), platform=platform, implementation="native")
        assert found == [() if case is narrow else BOTH], case


@pytest.mark.cuda_build
def test_a_block_keeps_a_layer_out():
    def model(x, w):
        x = WIDE.plain(x, w)
        with jaxconv.options(fp8=False):
            x = jax.jit(WIDE.plain)(x, w)
        return WIDE.plain(x, w) + x

    assert passes(jaxconv.accelerate(model), *shapes_of(WIDE)) == [BOTH, (), BOTH]


@pytest.mark.cuda_build
@pytest.mark.parametrize("layer", [jaxconv.linen.Conv, nn.Conv], ids=["ours", "accelerated"])
def test_a_model_holds_no_state_for_it(layer):
    model, x = layer(512, (3, 3), dtype=WIDE.dtype), shapes_of(WIDE)[0]
    with jaxconv.options(fp8=True):
        variables = jax.eval_shape(model.init, jax.random.key(0), x)
        apply = (jaxconv.accelerate(model) if layer is nn.Conv else model).apply
        assert "FP8 y and dx" in repr(jaxconv.explain(step_of(apply), "cuda")(variables, x))
        assert jax.eval_shape(apply, variables, x).dtype == WIDE.dtype
    assert jax.tree.map(jnp.ndim, variables) == {"params": {"bias": 1, "kernel": 4}}


@pytest.mark.cuda_build
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_its_kernels_compile(dtype):
    case = dataclasses.replace(WIDE, dtype=dtype)
    with jaxconv.options(fp8=True):
        for plan in plans_for_cuda(case, abstract=True):
            assert b"jaxconv_wgmma_measure" in native.module.compile_kernel(plan.kernels[0], 90)


def gradient(function):
    return jax.grad(lambda x, w: jnp.sin(function(x, w)).sum(), (0, 1))


TRANSFORMATIONS = {
    "remat": lambda f: gradient(jax.checkpoint(f)),
    "jvp": lambda f: lambda *args: jax.jvp(f, args, args),
    "forward-over-reverse": lambda f: lambda *args: jax.jvp(gradient(f), args, args)[1],
    "per-example": lambda f: lambda x, w: jax.vmap(gradient(f), (0, None))(x[:, None], w),
}


@on_a_cpu
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformations_keep_it(name):
    case, transform = fp8_case_of("3x3", "float32"), TRANSFORMATIONS[name]
    model, args = lambda x, w: case.plain(jax.nn.silu(x), w) + x, case.inputs().values()
    with jaxconv.options(implementation="native", fp8=True):
        ours = jax.jit(transform(jaxconv.accelerate(model)))(*args)
    for found, exact in zip(ours, jax.jit(transform(model))(*args), strict=True):
        assert 0.005 < jnp.linalg.norm(found - exact) / jnp.linalg.norm(exact) < 0.07


def assert_no_effect(run):
    native._warn_of_fp8.cache_clear()
    without = run()
    with jaxconv.options(fp8=True), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        jax.tree.map(np.testing.assert_array_equal, run(), without)
    assert ["needs a Hopper GPU" in str(warning.message) for warning in caught] == [True]


@on_a_cpu
def test_a_cpu_warns_once_and_runs_as_without_it():
    assert_no_effect(lambda: jax.jit(step_of(SMALL.ours))(*SMALL.inputs().values()))


@on_a_cpu
@pytest.mark.cuda_build
def test_so_does_a_gpu_without_the_engine():
    native.module.set_compiler_available(False)
    try:
        assert_no_effect(lambda: lower_for_cuda(step_of(WIDE.ours), *shapes_of(WIDE)).as_text())
    finally:
        native.module.set_compiler_available(True)


@on_a_cpu
def test_compare_gives_its_error(monkeypatch):
    monkeypatch.setattr(clock, "_MOST_CALLS", 2)
    with jaxconv.options(implementation="native", fp8=True):
        result = jaxconv.compare(jaxconv.accelerate(SMALL.plain))(*SMALL.inputs().values())
    assert result.has_fp8 and not result.agrees and 0.03 < result.error < 0.045
    assert f"With FP8, results are up to {result.error:.1e} from stock's" in repr(result)


@on_a_cpu
def test_an_exported_program_keeps_it_for_any_batch():
    x, w = SMALL.inputs().values()
    types = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 7, 9, 128"), x.dtype), w
    with jaxconv.options(implementation="native", fp8=True):
        stored = jax.export.export(jax.jit(SMALL.ours), disabled_checks=jaxconv.export_checks())
        program, direct = stored(*types).serialize(), SMALL.ours(x, w)
    more = np.concatenate([x, normal(7, x.shape, x.dtype, 1e5)])
    np.testing.assert_array_equal(jax.export.deserialize(program).call(more, w)[:3], direct)
    assert (direct != SMALL.plain(x, w)).mean() > 0.8


def test_a_bad_value_is_named():
    with pytest.raises(TypeError, match=r"fp8 .* got 'e4m3'"):
        jaxconv.set_options(fp8="e4m3")

"""What batch, layer and RMS norm add to group norm, which is the same op over other axes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.cases import Norm
from helpers.layers import assert_close
from helpers.oracle import wide
from helpers.programmed import Programmed
from helpers.support import (
    ON_GPU,
    custom_calls,
    engines_for_cuda,
    normal,
    plans_for_cuda,
    run_ours,
    subsets,
    with_gradients,
)

import jaxconv
from jaxconv._core import native

EVERYTHING = ("scale", "bias", "input_bias", "residual")
KINDS = pytest.mark.parametrize("kind", ["batch", "layer", "rms"])
SHAPES = [(4, 6, 6, 32), (37, 15), (3, 301, 96), (2, 3, 5, 7, 20), (8, 4104), (8, 20000)]
X, SCALE = 2 * normal(0, (8, 5, 12)) + 1, normal(1, (12,))


def case_of(kind, shape=(4, 9, 24), dtype="float32", activation="silu", **more):
    return Norm(shape, 1, dtype=dtype, activation=activation, operands=EVERYTHING, **more).as_kind(
        kind
    )


@KINDS
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shapes(shape, dtype, kind):
    case_of(kind, shape, dtype).check()


# The first two have more rows than a GPU holds on chip.
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "dtype", "activation", "more"),
    [
        ((7, 9001, 256), "bfloat16", "relu", {}),
        ((5, 9001, 200), "float32", "gelu", {}),
        ((3, 5003, 58), "float16", "relu", {}),
        ((3, 5003, 7), "float32", None, {}),
        ((3, 1001, 1160), "bfloat16", "relu", {"result_dtype": "float32"}),
        ((3, 1001, 24), "float32", "silu", {"result_dtype": "bfloat16"}),
    ],
    ids=str,
)
def test_batch_norm_by_columns(shape, dtype, activation, more):
    case = case_of("batch", shape, dtype, activation, **more)
    assert engines_for_cuda(case) == [["norm-batch"]] * 2
    case.check(with_plain=False)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1201, 5, 5, 328), "bfloat16"),
        ((70, 7, 7, 1030), "float16"),
        ((300, 250, 2), "float32"),
        ((517, 2, 7), "float32"),
    ],
    ids=str,
)
def test_batch_norm_by_spans_of_columns(shape, dtype):
    case = case_of("batch", shape, dtype, axis=1)
    assert engines_for_cuda(case) == [["norm-batch"]] * 2
    case.check(with_plain=False)


@pytest.mark.gpu
def test_each_span_of_columns_has_its_own_coefficients():
    def layer(x, a):
        z = jaxconv.batch_norm(x, channel_axis=1)[0]
        return z + jnp.sin(a[:, None] * z) ** 2

    x, a = normal(0, (90, 12, 7)), normal(1, (12,))
    (record,) = jaxconv.explain(jaxconv.accelerate(layer), "cuda")(x, a)
    assert record.engines == ("norm-batch",) and "expression" in record.fused
    step = lambda f: jax.jit(lambda x, a: (f(x, a), jax.vjp(f, x, a)[1](jnp.cos(x))))(x, a)
    assert_close(step(jaxconv.accelerate(layer)), step(layer))


@pytest.mark.parametrize("kind", ["layer", "rms"])
@pytest.mark.parametrize("per_sample", [(), ("scale",)], ids=str)
def test_many_rows_for_each_gradient(kind, per_sample):
    case_of(kind, (3, 9001, 40), per_sample=per_sample).check()


@KINDS
@pytest.mark.parametrize(("dtype", "result"), [("bfloat16", "float32"), ("float32", "float16")])
def test_mixed_dtypes(dtype, result, kind):
    case_of(kind, dtype=dtype, activation="relu", result_dtype=result).check()


@pytest.mark.parametrize("axis", [0, 1])
def test_batch_norm_with_the_channels_elsewhere(axis):
    case = case_of("batch", axis=axis)
    case.check()
    (record,) = jaxconv.explain(case.ours)(**case.inputs())
    assert record.reason == ("" if ON_GPU else "the kernels would need a transposed copy")


@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_per_sample_parameters(kind):
    case_of(kind, (3, 130, 24), per_sample=("scale", "input_bias")).check()


@pytest.mark.parametrize("norm", [jaxconv.layer_norm, jaxconv.rms_norm])
def test_one_vector(norm):
    assert_close(run_ours(norm, X[0, 0], SCALE), norm(X, SCALE)[0, 0])


@KINDS
def test_every_subset_of_gradients(kind):
    case = case_of(kind)
    inputs = case.inputs()
    for wanted in subsets(tuple(inputs))[::3]:
        case.check(wanted, with_plain=False)
        lowered = jax.jit(with_gradients(case.ours, wanted)).lower(inputs, inputs["x"])
        computed = {name for call in custom_calls(lowered)[1:] for name in call.results}
        cancelled = {"input_bias"} if kind == "batch" else set()
        assert computed == {"d" + name for name in set(wanted) - cancelled}


@pytest.mark.parametrize("kind", ["batch", "layer"])
@pytest.mark.parametrize(("mean", "bound"), [(100, 4e-5), (10000, 4e-3)])
def test_a_large_mean_keeps_the_variance(mean, bound, kind):
    case = Norm((16, 64, 96), 1).as_kind(kind)
    x = normal(0, case.x) + mean
    np.testing.assert_allclose(wide(run_ours(case.ours, x)), case.exact(x=x)[0], atol=bound, rtol=0)


@pytest.mark.host
@pytest.mark.parametrize("quarter", range(4))
def test_a_batch_norm_in_plain_jax_keeps_the_variance(quarter):
    x = normal(0, (4, 6, 32, 16)) + 10000
    x[quarter, :, 8 * quarter, 4 * quarter] += 100  # Three of these places give the rough mean.
    _, mean, variance = jaxconv.batch_norm(x, channel_axis=1)
    np.testing.assert_allclose(mean, wide(x).mean((0, 2, 3)), rtol=2e-7)
    np.testing.assert_allclose(variance, wide(x).var((0, 2, 3)), rtol=5e-6)


@pytest.mark.cuda_build
def test_a_layer_norms_forward_pass_needs_no_workspace():
    forward, _ = plans_for_cuda(Norm((8, 200, 512), 1).as_kind("layer"))
    assert (forward.engines, forward.fixed_bytes, forward.bytes_per_sample) == (
        ["norm-registers"],
        0,
        0,
    )


@KINDS
def test_a_nan_stays_where_the_statistics_reach(kind):
    case = case_of(kind, activation="relu")
    inputs = case.inputs()
    inputs["x"][1, 5, 9] = np.nan
    y = run_ours(lambda inputs: case.ours(**inputs), inputs)
    np.testing.assert_array_equal(np.isnan(y), np.isnan(case.exact(**inputs)[0]))


@KINDS
def test_results_are_bit_identical(kind):
    case = case_of(kind, (6, 3000, 64), "bfloat16")
    inputs, dy = case.inputs(), normal(9, case.x, case.dtype)
    function = with_gradients(case.ours, inputs)
    first = run_ours(function, inputs, dy)
    jax.tree.map(np.testing.assert_array_equal, first, jax.jit(function)(inputs, dy))


@KINDS
def test_export(kind):
    case = case_of(kind)
    inputs = case.inputs()
    function = jax.jit(with_gradients(case.ours, inputs))
    exported = jax.export.export(function, disabled_checks=jaxconv.export_checks())
    loaded = jax.export.deserialize(exported(inputs, inputs["x"]).serialize())
    assert "jaxconv_group_norm_backward" in loaded.mlir_module()
    assert_close(loaded.call(inputs, inputs["x"]), function(inputs, inputs["x"]))


@KINDS
def test_a_symbolic_batch(kind):
    case = Norm(X.shape, 1).as_kind(kind)
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 5, 12"), "float32")
    exported = jax.export.export(jax.jit(case.ours), disabled_checks=jaxconv.export_checks())(shape)
    assert_close(exported.call(X), case.plain(X))


def ours(x, bias, **keywords):
    return jaxconv.batch_norm(x, SCALE, input_bias=bias, activation="silu", **keywords)


def plain(x, bias):
    u = (x + bias).reshape(-1, 12)
    mean, variance = u.mean(0), u.var(0)
    return jax.nn.silu((x + bias - mean) * jax.lax.rsqrt(variance + 1e-5) * SCALE), mean, variance


def loss_of(norm, results=(0, 1, 2)):
    return lambda *args: sum(jnp.sin(norm(*args)[i]).sum() for i in results)


def gradient_of(norm, results=(0, 1, 2)):
    return jax.value_and_grad(loss_of(norm, results), (0, 1))


def of_gradient(norm):
    return lambda *args: [gradient_of(norm)(*args)[1][0]]


TRANSFORMS = {
    "values": lambda f: f,
    "all": gradient_of,
    "mean": lambda f: gradient_of(f, [1]),
    "variance": lambda f: gradient_of(f, [2]),
    "forward-mode": lambda f: lambda *args: jax.jvp(f, args, args),
    "reverse-twice": lambda f: gradient_of(of_gradient(f), [0]),
    "forward-over-reverse": lambda f: lambda *args: jax.jvp(gradient_of(f), args, args),
    "vmap": lambda f: jax.vmap(gradient_of(f), (1, None)),
    "remat": lambda f: gradient_of(jax.checkpoint(f)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_the_mean_and_variance_are_differentiable(name):
    assert_close(run_ours(TRANSFORMS[name](ours), X, SCALE), TRANSFORMS[name](plain)(X, SCALE))


def test_statistics_of_16_bits_are_float32():
    x = X.astype(jnp.bfloat16)
    y, *statistics = run_ours(jaxconv.batch_norm, x)
    assert y.dtype == x.dtype
    assert_close(statistics, [np.float32(f(wide(x), (0, 1))) for f in (np.mean, np.var)])


@pytest.mark.optimised
def test_running_averages_cost_the_backward_pass_nothing():
    def loss(x):
        y, *statistics = jaxconv.batch_norm(x)
        return y.sum(), statistics

    step = jax.jit(lambda x: jax.vjp(loss, x, has_aux=True)[1:])
    saved = [leaf for leaf in jax.tree.leaves(step(X)[0]) if leaf.size >= X.size]
    assert len(saved) == 1
    assert " reduce(" not in jax.jit(jax.grad(loss, has_aux=True)).lower(X).compile().as_text()


@pytest.mark.gpu
@pytest.mark.parametrize("has_nvrtc", [True, False])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((7, 12, 20, 5), "bfloat16"),
        ((300, 52, 24), "float16"),
        ((5, 130, 131, 3), "float32"),
        ((6, 49, 9), "bfloat16"),
        ((3, 25, 25, 6), "float16"),
        ((2, 64, 66, 5), "float32"),
    ],
)
def test_a_batch_norm_reads_channels_first_in_place(shape, dtype, has_nvrtc):
    case = Norm(shape, 1, 1, dtype, "silu", ("scale", "bias", "residual")).as_kind("batch")
    native.module.set_compiler_available(has_nvrtc)
    try:
        jax.clear_caches()
        case.check()
    finally:
        native.module.set_compiler_available(True)


@pytest.mark.parametrize("shape", [(1, 100_003, 6), (3, 8941, 16), (2, 67, 8)])
@pytest.mark.parametrize("per_sample", [(), ("scale",)])
def test_the_references_sums_do_not_drift_over_a_prime_number_of_rows(shape, per_sample):
    case = Programmed(Norm(shape, 1, per_sample=per_sample).as_kind("layer"), after=("bell",))
    native.module.set_compiler_available(False)
    try:
        with jaxconv.options(implementation="native"):
            (record,) = jaxconv.explain(case.ours)(**jax.tree.map(jnp.asarray, case.inputs()))
        assert record.engines == ("reference",)
        case.check(with_plain=False)
    finally:
        native.module.set_compiler_available(True)


@pytest.mark.host
@pytest.mark.cuda_build
@pytest.mark.parametrize(
    ("size", "engine"), [(56, "norm-cooperative"), (7, "norm-batch"), (35, "xla")]
)
def test_which_kernel_takes_channels_first(size, engine):
    norm = lambda x: jaxconv.batch_norm(x, channel_axis=1)[0]
    x = jax.ShapeDtypeStruct((32, 64, size, size), "bfloat16")
    assert jaxconv.explain(norm, "cuda")(x)[0].engines == (engine,)


def test_an_axis_name_of_vmap():
    mapped = jax.vmap(
        lambda x, bias: ours(x, bias, axis_name="n"), (0, None), (0, None, None), axis_name="n"
    )
    assert_close(gradient_of(mapped)(X, SCALE), gradient_of(plain)(X, SCALE))


@pytest.mark.host
@pytest.mark.optimised
@pytest.mark.parametrize("how", ["Auto", "Explicit", "shard_map"])
def test_a_sharded_batch_exchanges_only_its_statistics(how):
    kind = getattr(jax.sharding.AxisType, how, jax.sharding.AxisType.Auto)
    norm, split = ours, jax.P("d")
    with jax.set_mesh(jax.make_mesh((4,), ("d",), (kind,), devices=jax.devices("cpu"))):
        if how == "shard_map":
            specs = {"in_specs": (split, jax.P()), "out_specs": (split, jax.P(), jax.P())}
            norm = jax.shard_map(lambda *args: ours(*args, axis_name="d"), **specs)
        x = jax.device_put(X, split)
        compiled = jax.jit(gradient_of(norm)).lower(x, SCALE).compile()
        results = compiled(x, SCALE)
    assert_close(results, gradient_of(plain)(X, SCALE))
    text = compiled.as_text()
    assert "all-reduce" in text and "all-gather" not in text and "all-to-all" not in text


@pytest.mark.host
@pytest.mark.optimised
@pytest.mark.parametrize("how", ["Auto", "Explicit"])
def test_layer_norm_runs_on_each_shard(how):
    case = Norm(X.shape, 1).as_kind("layer")
    inputs, kind = case.inputs(), getattr(jax.sharding.AxisType, how)
    step = lambda norm: jax.jit(jax.grad(lambda inputs: jnp.sin(norm(**inputs)).sum()))
    with jax.set_mesh(jax.make_mesh((4,), ("d",), (kind,), devices=jax.devices("cpu"))):
        placed = inputs | {"x": jax.device_put(inputs["x"], jax.P("d"))}
        compiled = step(case.ours).lower(placed).compile()
        results = compiled(placed)
    assert_close(results, step(case.plain)(inputs))
    assert "jaxconv" in compiled.as_text() and "all-gather" not in compiled.as_text()


def test_an_empty_batch_has_no_statistics():
    y, mean, variance = jaxconv.batch_norm(X[:0])
    assert y.shape == (0, 5, 12) and np.isnan([mean, variance]).all() and mean.shape == (12,)
    assert jaxconv.layer_norm(X[:0]).shape == (0, 5, 12)


@pytest.mark.host
@KINDS
@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        ({"epsilon": -1}, ValueError, "epsilon .* got -1"),
        ({"x": np.ones(())}, ValueError, r"x needs a channel axis, got shape \(\)"),
        ({"x": np.ones((2, 6), "int32")}, TypeError, "x must .* got int32"),
        ({"scale": np.ones((3, 6))}, ValueError, r"scale .* \(6,\).* got \(3, 6\)"),
        ({"input_bias": np.ones(6, "float16")}, TypeError, "input_bias .* got float16"),
        ({"residual": np.ones((2, 6))}, ValueError, r"residual .* got \(2, 6\)"),
        ({"dtype": "int8"}, TypeError, "dtype .* got int8"),
        ({"activation": "swish"}, ValueError, "activation .* got 'swish'"),
    ],
)
def test_mistakes_are_named(mistake, error, message, kind):
    with pytest.raises(error, match=message):
        getattr(jaxconv, f"{kind}_norm")(**{"x": np.ones((2, 4, 6))} | mistake)


@pytest.mark.host
def test_batch_norms_own_mistakes():
    with pytest.raises(ValueError, match=r"channel_axis .* got 3"):
        jaxconv.batch_norm(X, channel_axis=3)
    with pytest.raises(NameError, match="unbound axis name: d"):
        jaxconv.batch_norm(X, axis_name="d")
    with jaxconv.options(implementation="native"), pytest.raises(NotImplementedError, match="'d'"):
        jaxconv.batch_norm(X, axis_name="d")


@pytest.mark.host
@pytest.mark.cuda_build
@pytest.mark.parametrize(
    ("kind", "shape", "engine"),
    [
        ("batch", (8, 300, 64), "norm-batch"),
        ("batch", (8, 300, 15), "norm-cooperative"),
        ("batch", (4, 9, 24), "norm-registers"),
        ("layer", (3, 50, 96), "norm-registers"),
        ("rms", (2, 20000), "norm-cooperative"),
    ],
)
def test_which_kernel_a_gpu_would_run(kind, shape, engine):
    assert engines_for_cuda(case_of(kind, shape, "bfloat16")) == [[engine]] * 2


@pytest.mark.parametrize("axis", [-1, 1])
def test_a_batch_norm_that_guesses_its_mean_badly_sums_again(axis):
    """The kernels' guesses come from the ends and the middle of a stretch of positions."""
    x = normal(0, (6, 8, 32, 32))
    x[:, :, ::31, ::31] += 1e3 * np.arange(1, 9)[:, None, None]
    x = np.moveaxis(x, 1, axis)
    with jaxconv.options(implementation="native"):
        _, mean, variance = jax.jit(lambda x: jaxconv.batch_norm(x, channel_axis=axis))(x)
    rows = np.moveaxis(np.float64(x), axis, 0).reshape(8, -1)
    np.testing.assert_allclose(mean, rows.mean(1), rtol=1e-5)
    np.testing.assert_allclose(variance, rows.var(1), rtol=1e-5)

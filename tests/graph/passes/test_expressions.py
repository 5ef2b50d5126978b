"""Activations that have no name, and that no kernel has a line for."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.accelerated import (
    BIAS,
    MESHES,
    W,
    X,
    assert_as_accurate_as_stock,
    assert_close,
    check,
    check_with_a_sharded_batch,
    conv,
    made_up,
    snake,
    with_pullback,
)
from helpers.geometries.wgmma import ON_HOPPER
from helpers.support import (
    ON_GPU,
    custom_calls,
    forced,
    lower_for_cuda,
    normal,
    run_plain,
)
from jax import lax

import jaxconv
from jaxconv._core import native
from jaxconv._core.notes import Inquiry, explaining
from jaxconv._stages.expression import OPERATIONS

A = 1 + normal(4, (8,), scale=0.2)


@jax.custom_jvp
def straight_through(z):
    return jnp.tanh(z)


straight_through.defjvp(lambda z, dz: (straight_through(*z), dz[0] * (2 + jnp.sin(z[0]))))


def norm(x, axes, groups):
    h = x.astype(jnp.promote_types(x.dtype, "float32")).reshape(*x.shape[:-1], groups, -1)
    h = (h - h.mean(axes, keepdims=True)) * lax.rsqrt(h.var(axes, keepdims=True) + 1e-5)
    return h.reshape(x.shape).astype(x.dtype)


def transposed(x, w):
    numbers = "NHWC", "HWIO", "NHWC"
    return lax.conv_transpose(x, w, (2, 2), "SAME", dimension_numbers=numbers, precision="highest")


def group_norm(x, w):
    return jaxconv.group_norm(x, num_groups=4)


# The op, the shapes of x and w, and the kernel that runs the expression on a GPU.
OPS = {
    "narrow": (conv, (4, 9, 9, 24), (3, 3, 24, 24), "implicit_gemm_gather"),
    "groups": (conv, (2, 9, 9, 12), (3, 3, 3, 12), "implicit_gemm_gather"),
    "transposed": (transposed, (2, 5, 5, 12), (3, 3, 12, 12), "implicit_gemm_gather"),
    "depthwise": (conv, (3, 9, 9, 32), (3, 3, 1, 32), "depthwise_scalar"),
    "depthwise-7x7": (conv, (3, 9, 9, 32), (7, 7, 1, 32), "depthwise_"),
    "small-groups": (group_norm, (9, 3, 3, 24), (1,), "norm_registers"),
    "group-norm": (group_norm, (3, 40, 40, 24), (1,), "norm_cooperative_backward"),
    "batch-norm": (lambda x, w: jaxconv.batch_norm(x)[0], (9, 20, 20, 24), (1,), "norm_batch"),
}


def layer(name, activation, dtype="float32"):
    op, x, w, _ = OPS[name]
    arrays = (
        normal(0, x, dtype),
        normal(1, w, dtype, 0.1),
        *(1 + normal(i, x[-1:], dtype, 0.2) for i in (2, 3)),
    )
    return lambda x, w, bias, a: activation(op(x, w) + bias, a), [a.astype(dtype) for a in arrays]


@pytest.mark.parametrize("activation", [snake, made_up])
@pytest.mark.parametrize("name", OPS)
def test_it_runs_inside_the_call(name, activation):
    function, arrays = layer(name, activation)
    native.module.launched_kernels()
    (record,) = check(function, *arrays)
    assert "expression" in record.fused
    assert not ON_GPU or any(OPS[name][-1] in kernel for kernel in native.module.launched_kernels())


@pytest.mark.parametrize("trained", [True, False])
@pytest.mark.parametrize("name", OPS)
def test_in_16_bits_it_is_as_accurate_as_stock(name, trained):
    function, arrays = layer(
        name, snake if trained else lambda z, a: snake(z, lax.stop_gradient(a)), "bfloat16"
    )

    assert_as_accurate_as_stock(function, *arrays)


@pytest.mark.host
@pytest.mark.cuda_build
@pytest.mark.parametrize("name", OPS)
def test_by_default_a_gpu_compiles_it_into_both_passes(name, monkeypatch):
    function, arrays = layer(name, snake, "bfloat16" if "7x7" in name else "float32")
    sources = []
    monkeypatch.setattr(native, "start_compiling", lambda plan: sources.extend(plan.kernels))
    with explaining(Inquiry("cuda")):
        lowered = lower_for_cuda(with_pullback(jaxconv.accelerate(function)), *arrays)
    forward, backward = custom_calls(lowered)
    assert {"coefficient0", "coefficient1"} <= set(forward.operands) & set(backward.operands)
    assert {"dcoefficient0", "dcoefficient1"} <= set(backward.results)
    assert not re.search("sine|convolution", lowered.as_text())
    with_steps = {source[0]: source for source in sources if len(source[2]) > 1}
    assert with_steps
    for source in with_steps.values():
        assert native.module.compile_kernel(source, 90).startswith(b"\x7fELF")


@pytest.mark.host
@pytest.mark.cuda_build
def test_it_also_goes_behind_a_norm_that_is_written_out():
    function = jaxconv.accelerate(lambda x, a: snake(norm(x, (1, 2, 4), 2), a))
    (record,) = jaxconv.explain(function, "cuda")(jnp.asarray(X), A)
    assert "expression" in record.fused and "xla" not in record.engines


@pytest.mark.skipif(not ON_HOPPER, reason="needs Hopper")
def test_it_runs_inside_a_wide_convolution():
    shapes = (4, 20, 20, 96), (3, 3, 96, 96), (96,)
    x, w, a = (normal(i, shape, "bfloat16", 0.3) for i, shape in enumerate(shapes))
    with forced("wgmma", passes=3):
        (record,) = check(lambda x, w, a: snake(conv(x, w), 2 + a), x, w, a, tolerance=0.05)
    assert "expression" in record.fused


@pytest.mark.gpu
@pytest.mark.parametrize("function", [jnp.sin, jnp.cos])
def test_a_sine_is_as_accurate_as_xlas(function):
    z = np.geomspace(1e-6, 3e4, 4096 * 8, dtype="float32").reshape(1, 64, 64, 8) * np.sign(BIAS)
    z = np.float32(z.astype("float16"))  # which the convolution passes on exactly
    identity = np.ones((1, 1, 1, 8), "float32")
    ours = jaxconv.accelerate(lambda z: function(conv(z, identity)))
    assert "expression" in jaxconv.explain(ours)(jnp.asarray(z))[0].fused
    exact = getattr(np, function.__name__)(np.float64(z))
    np.testing.assert_allclose(jax.jit(ours)(z), exact, rtol=3e-7, atol=1e-10)


def test_every_operation():
    positive = "pow", "sqrt", "rsqrt", "log", "log1p"

    def using(name):
        operation = getattr(lax, name) if "erf" in name else OPERATIONS[name]
        if name in ("and", "or", "not"):
            return lambda z: operation(*(z > 0, z < 1)[: 1 if name == "not" else 2]) * z
        if name == "select_n":
            return lambda z: operation(z > 0, z, 2 * z)
        count = 2 if name in "add sub mul div pow max min eq ne lt le gt ge".split() else 1  # noqa: SIM905
        return lambda z: (
            (z + 1) * operation(z * z + 1 if name in positive else z, *[0 * z + 0.5][: count - 1])
        )

    def function(x):
        return {name: using(name)(group_norm(x, None)) for name in OPERATIONS}

    ours = with_pullback(jaxconv.accelerate(function))
    with jaxconv.options(implementation="native"):
        assert all("expression" in record.fused for record in jaxconv.explain(ours)(jnp.asarray(X)))
        found = jax.jit(ours)(X)
    for a, b in zip(found, run_plain(with_pullback(function), X), strict=True):
        assert_close(a, b)


@pytest.mark.parametrize("op", [conv, group_norm])
@pytest.mark.parametrize(
    "activation",
    [
        lambda z, a: a * straight_through(z),
        lambda z, a: z * lax.stop_gradient(jnp.sin(a * z)),
        lambda z, a: jax.nn.relu(z) ** 2 * a + lax.clamp(-1.0, z, 1.0),
        snake,
    ],
)
def test_derivatives_keep_their_rules_to_the_second_order(op, activation):
    def stock(x, w, a):
        return activation(op(x, w), a)

    def derivatives(function):
        gradient = jax.grad(lambda *arrays: jnp.sin(function(*arrays)).sum(), (0, 1, 2))
        norm_of_gradient = lambda *arrays: sum((g**2).sum() for g in gradient(*arrays))
        only_a = jax.jvp(lambda a: function(X, W, a), (A,), (BIAS,))
        return (
            only_a,
            jax.jvp(gradient, (X, W, A), (X, W, BIAS)),
            jax.grad(norm_of_gradient, (0, 2))(X, W, A),
        )

    with jaxconv.options(implementation="native"):
        assert "expression" in jaxconv.explain(jaxconv.accelerate(stock))(X, W, A)[0].fused
        ours = jax.jit(lambda: derivatives(jaxconv.accelerate(stock)))()
    with jaxconv.options(implementation="xla"):
        for a, b in zip(ours, jax.jit(lambda: derivatives(stock))(), strict=True):
            assert_close(a, b, 1e-4)


@pytest.mark.parametrize("op", [conv, group_norm])
def test_each_example_and_each_member_gets_its_own_gradient(op):
    def gradients(function):
        loss = jax.grad(lambda a, x: function(x, a).sum())
        return jax.vmap(loss, (None, 0))(A, X[:, None]), jax.vmap(loss, (0, None))(
            np.stack([A, 2 * A]), X
        )

    stock = lambda x, a: snake(op(x, W), a)
    with jaxconv.options(implementation="native"):
        ours = jax.jit(lambda: gradients(jaxconv.accelerate(stock)))()
    assert_close(ours, jax.jit(lambda: gradients(stock))())


def test_behind_a_norm_each_sample_may_have_its_own_coefficients():
    (record,) = check(
        lambda x, a: snake(group_norm(x, None), a), X, 1 + normal(5, (4, 1, 1, 8), scale=0.2)
    )
    assert "expression" in record.fused


@pytest.mark.host
@pytest.mark.parametrize("how", MESHES)
def test_a_sharded_batch(how):
    stock = lambda x, w, a: snake(conv(snake(group_norm(x, None) * a, a), w), a)
    assert all(
        "expression" in record.fused for record in check_with_a_sharded_batch(how, stock, X, W, A)
    )


@pytest.mark.parametrize(
    "activation",
    [
        lambda z, a: list(itertools.accumulate(range(60), lambda y, _: jnp.sin(y), initial=z))[-1],
        lambda z, a: sum(jnp.sin(z * (a + i)) for i in range(5)),
        lambda z, a: jnp.floor(z) * z,
        lambda z, a: z - z.astype("bfloat16").astype("float32"),
        lambda z, a: jnp.sin(z * X),
        lambda z, a: jnp.sin(z).mean(),
    ],
    ids=["too long", "five coefficients", "unknown", "a rounding", "a tensor", "a sum reads it"],
)
def test_what_is_left_to_xla(activation):
    (record,) = check(lambda x, w, a: activation(conv(x, w), a), X, W, A, tolerance=1e-2)
    assert "expression" not in record.fused

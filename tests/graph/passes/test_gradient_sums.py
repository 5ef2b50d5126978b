"""The gradients of an array with several readers are added inside a backward call."""

import jax
import jax.numpy as jnp
import pytest
from helpers.accelerated import BIAS, DEPTHWISE, W, X, assert_close, check, conv
from helpers.cases import Forked, Norm
from helpers.support import custom_calls, lower_for_cuda, normal
from jax.nn import relu, silu

import jaxconv
from jaxconv._core.contexts import has_remat3
from jaxconv._core.notes import Inquiry, explaining


def norm(x, **keywords):
    return jaxconv.group_norm(x, num_groups=2, **keywords)


@pytest.mark.parametrize(
    "case",
    [
        Norm((3, 7, 5, 24), 4, -1, "bfloat16", "silu", ("scale", "input_bias")),
        Norm((2, 2400, 32), 8, 1),
        Norm((2, 2400, 32), 8, -1, "float16"),
        Norm((3, 50, 21), 1).as_kind("layer"),
        Norm((4, 9, 24), 1, activation="relu").as_kind("batch"),
    ],
    ids=["small", "channels-first", "long", "layer", "batch"],
)
def test_a_norms_kernels_add(case):
    Forked(case).check()
    loss = lambda x: Forked(case).ours(**case.inputs() | {"x": x}).sum()
    assert "dskip" in custom_calls(jax.jit(jax.grad(loss)).lower(case.inputs()["x"]))[-1].operands


def forks(function, *args):
    """The backward primitives that take a `dskip`, once values and gradients are checked."""
    check(function, *args)
    with jaxconv.options(implementation="native"):
        loss = jaxconv.accelerate(lambda *args: jnp.sin(function(*args)).sum())
        return str(jax.make_jaxpr(jax.grad(loss))(*args)).count("'dskip'")


def channels_first(x, w):
    one = lambda x: jax.lax.conv(x[None], w.transpose(3, 2, 0, 1), (1, 1), "SAME", "highest")[0]
    return jax.vmap(lambda x: jnp.tanh(one(x)) + x)(x.transpose(0, 3, 1, 2))


def strided(x, w):
    return jax.lax.conv_general_dilated(x, w, (2, 2), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))


BLOCKS = {
    "norm-first": (lambda x, w: conv(silu(norm(x)), w) + x, 1),
    "conv-first": (lambda x, w: relu(norm(conv(x, w)) + x), 1),
    "three-readers": (lambda x, w: norm(conv(x, w)) * norm(conv(x, w[:1])) + x, 2),
    "padded": (
        lambda x, w: norm(conv(jnp.pad(x, [(0, 0), (2, 0), (1, 1), (0, 0)]), w, "VALID")) + x,
        1,
    ),
    "dilated-groups": (lambda x, w: norm(conv(x, w[:, :2, :2], rhs_dilation=(2, 3))) + x, 1),
    "channels-first": (channels_first, 1),
    "dead-branch": (lambda x, w: (conv(x, w), x + x)[1] + conv(jnp.sin(x), w), 0),
    "its-own-residual": (lambda x, w: conv(x, w) + x, 0),
    "a-gate": (lambda x, w: jnp.tanh(conv(x, w)) * x, 0),
    "activated": (lambda x, w: relu(conv(x, w)) + x, 0),
    "activated-in-the-norm": (lambda x, w: norm(relu(conv(x, w))) + x, 1),
    "depthwise": (lambda x, w: norm(conv(x, DEPTHWISE)) + x, 0),
    "strided": (lambda x, w: strided(x, w).sum() * 1e-3 * jnp.ones_like(x) + x, 0),
    "padded-beyond-its-window": (lambda x, w: conv(x, w[:1, :1], [(1, 1)] * 2)[:, 2:, 2:] + x, 0),
    "norm-with-a-residual": (lambda x, w: jnp.tanh(norm(x, residual=conv(-x, w))) + x, 0),
}


@pytest.mark.host
@pytest.mark.parametrize("name", BLOCKS)
def test_blocks(name):
    function, expected = BLOCKS[name]
    assert forks(function, X, W) == expected


@pytest.mark.host
@pytest.mark.parametrize("name", ["norm-first", "conv-first"])
def test_a_frozen_input_stays_frozen_and_is_saved_once(name):
    function = lambda x, w: conv(x, w) * BLOCKS[name][0](x, w) + conv(x, w * BIAS)
    loss = jaxconv.accelerate(lambda w, x: function(x, w).sum())
    x = jnp.asarray(X)
    with jaxconv.options(implementation="native"):
        records = jaxconv.explain(jax.grad(loss))(W, x)
        saved = jax.tree.leaves(jax.vjp(loss, W, x)[1])
    assert "x" in records[0].skipped and "x" in records[-1].skipped
    assert len({id(leaf) for leaf in saved if leaf.shape == x.shape and (leaf == x).all()}) == 1


def bottleneck(x, narrow, wide):
    return relu(norm(conv(relu(norm(conv(x, narrow))), wide)) + x)


ARGUMENTS = [
    normal(0, shape, "bfloat16") for shape in ((8, 16, 16, 256), (1, 1, 256, 64), (1, 1, 64, 256))
]


@pytest.mark.host
@pytest.mark.cuda_build
def test_a_gpu_adds_in_the_convolutions_epilogue():
    step = jax.grad(jaxconv.accelerate(lambda *args: bottleneck(*args).sum()), (0, 1, 2))
    assert jaxconv.explain(step, "cuda")(*ARGUMENTS)[0].fused == ("gradient sum",)
    assert jaxconv.explain(step, "cpu")(*ARGUMENTS)[0].fused == ()
    with explaining(Inquiry("cuda")):
        lowered = lower_for_cuda(step, *ARGUMENTS)
    assert ("conv_forward", ["x", "w", "residual"], ["y"]) in custom_calls(lowered)
    assert "stablehlo.add %" not in lowered.as_text().replace("add %arg", "")


@pytest.mark.host
@pytest.mark.cuda_build
def test_so_does_a_step_that_contains_its_gradient():
    loss = lambda x, a, b: jnp.sin(conv(jnp.tanh(conv(x, a)), b) + x).sum()
    records = jaxconv.explain(jaxconv.accelerate(jax.grad(loss)), "cuda")(*ARGUMENTS)
    assert records[-1].fused == ("residual",)
    check(jax.grad(loss), X, W, W)


@pytest.mark.host
@pytest.mark.parametrize(
    "enclose", [lambda f: f, jax.jit, jax.checkpoint], ids=["", "jit", "remat"]
)
@pytest.mark.parametrize("position", [0, 1])
def test_a_linear_function_stays_linear(enclose, position):
    function = enclose(lambda x, w: 2 * conv(x, w)[..., ::-1] + conv(x, w[:1]))

    def transposed(function):
        of_one = lambda a: function(*(X, W)[:position], a, *(X, W)[position + 1 :])
        return jax.linear_transpose(of_one, (X, W)[position])(X)

    if enclose is jax.checkpoint and has_remat3():
        pytest.skip("JAX cannot transpose its next checkpoint")
    with jaxconv.options(implementation="native"):
        assert "reroute" in str(jax.make_jaxpr(jaxconv.accelerate(function))(X, W))
        assert_close(transposed(jaxconv.accelerate(function)), transposed(function))

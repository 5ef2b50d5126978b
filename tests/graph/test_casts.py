"""No tensor reaches memory that stock keeps inside a fusion: through casts, names and biases."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from helpers.accelerated import BIAS, DEPTHWISE, W, X, check, conv
from helpers.support import count_forward_calls, custom_calls, lower_for_cuda, normal
from jax.ad_checkpoint import checkpoint_name
from jax.nn import relu, silu

import jaxconv
from jaxconv import accelerate
from jaxconv._core.contexts import has_remat3

pytestmark = [pytest.mark.host, pytest.mark.optimised]

BF = jnp.bfloat16
HALVES = [array.astype(BF) for array in (X, W, BIAS)]
EDGES = [(0, 0), (1, 1), (1, 1), (0, 0)]
FILM = normal(4, (4, 1, 1, 8), "bfloat16")


def norm(x):
    """Its float32 parameters make it return float32."""
    return nn.GroupNorm(2).apply({"params": {"scale": BIAS, "bias": BIAS}}, x)


BETWEEN_CONVS = {
    "bare": (norm, ("input_bias",)),
    "silu": (lambda z: silu(norm(z)), ("input_bias", "silu")),
    "film": (lambda z: silu(norm(z + FILM) * (1 + FILM) + FILM), ("film", "input_bias", "silu")),
    "widened-first": (lambda z: relu(norm(z.astype("float32"))), ("input_bias", "relu")),
    "named": (lambda z: silu(checkpoint_name(norm(z), "kept")), ("input_bias", "silu")),
}


@pytest.mark.parametrize("name", BETWEEN_CONVS)
def test_a_norm_without_a_dtype_between_bfloat16_convs(name):
    middle, expected = BETWEEN_CONVS[name]
    function = lambda x, w, b: conv(middle(conv(x, w) + b).astype(BF), w)
    assert check(function, *HALVES, tolerance=0.05)[1].fused == expected

    loss = accelerate(lambda *args: function(*args).sum())
    with jaxconv.options(implementation="native"):
        text = jax.jit(jax.value_and_grad(loss, (0, 1, 2))).lower(*HALVES).as_text()
    calls = [line for line in text.splitlines() if "custom_call @jaxconv" in line]
    assert calls and not re.findall(r"4x6x6x8xf32", "".join(calls))


@pytest.mark.cuda_build
@pytest.mark.parametrize("tail", [lambda y: y * jnp.floor(y), lambda y: y * y.mean()])
def test_auto_leaves_a_norm_whose_float32_result_xla_need_not_store(tail):
    function = accelerate(lambda x, w: conv(tail(norm(conv(x, w))).astype(BF), w))
    record = jaxconv.explain(function, "cuda")(*HALVES[:2])[1]
    assert record.engines == ("xla",) and "stays in float32" in record.reason


def test_a_norm_whose_widened_input_has_another_reader_is_left():
    """The two gradients cancel, so neither may be rounded before their sum."""

    def function(x):
        h = x.astype("float32")
        return h - h * jax.lax.rsqrt((h * h).mean((1, 2), keepdims=True))

    with jaxconv.options(implementation="native"):
        (record,) = jaxconv.explain(accelerate(function))(jnp.asarray(HALVES[0]))
    assert "reads its input in float32 too" in record.reason


@pytest.mark.parametrize(("biases", "dtype"), [(1, "bf16"), (2, "f32")])
def test_a_norms_input_bias_is_widened_only_to_be_summed(biases, dtype):
    x, _, b = HALVES
    function = lambda x, *all: norm(sum(all, x))
    check(function, x, *[b] * biases, tolerance=0.05)
    with jaxconv.options(implementation="native"):
        text = jax.jit(accelerate(function)).lower(x, *[b] * biases).as_text()
    (operands,) = re.findall(r"custom_call @jaxconv.*\} : \((.*)\) ->", text)
    assert operands.endswith(f"tensor<1x8x{dtype}>")


def test_a_float32_result_that_is_kept_has_all_its_bits():
    y = accelerate(lambda x: silu(norm(x)))(HALVES[0])
    assert y.dtype == "float32" and abs(y - silu(norm(HALVES[0]))).max() < 1e-3


def test_a_rounding_that_the_user_wrote_is_kept():
    rounded = lambda x: x.astype(BF).astype("float32")
    for function in (lambda x: conv(rounded(jnp.pad(x, EDGES)), W), lambda x: rounded(norm(x))):
        difference = abs(accelerate(function)(X) - function(X))
        assert jnp.median(difference) < 1e-5


@pytest.mark.parametrize(
    "passed", [lambda x: x.astype("float32").astype(BF), lambda x: checkpoint_name(x, "kept")]
)
def test_a_pad_and_an_activation_are_found_behind(passed):
    function = lambda x, w: silu(passed(conv(passed(jnp.pad(x, EDGES)), w, "VALID")))
    (record,) = check(function, HALVES[0], DEPTHWISE.astype(BF), tolerance=0.05)
    assert record.fused[0] == "pad"
    # JAX's next checkpoint would not see a name inside the fused call.
    assert record.fused[1:] == ("silu",) or has_remat3()


@pytest.mark.parametrize("activation", [relu, silu])
def test_a_policy_that_saves_a_name_spares_the_convolution(activation):
    block = lambda x, w: jnp.sin(activation(checkpoint_name(conv(x, w) + BIAS, "kept")))

    def forward_calls(*names):
        policy = jax.checkpoint_policies.save_only_these_names(*names)
        function = jax.checkpoint(block, policy=policy)
        check(function, X, W)
        step = jax.value_and_grad(accelerate(lambda x, w: function(x, w).sum()), (0, 1))
        with jaxconv.options(implementation="native"):
            return count_forward_calls(step, X, W)

    assert (forward_calls("kept"), forward_calls()) == (1, 2)


# What follows a dense convolution's bias, and the first call's operands besides x and w.
AFTER_A_BIAS = {
    "nothing": (lambda z, x, w: z, ["bias"]),
    "a-conv": (lambda z, x, w: conv(z, w), ["bias"]),
    "a-product": (lambda z, x, w: z @ w[0, 0], ["bias"]),
    "a-residual": (lambda z, x, w: z + x, ["bias", "residual"]),
    "a-residual-and-relu": (lambda z, x, w: relu(x + z), ["bias", "residual"]),
    "maximum": (lambda z, x, w: jnp.maximum(z, 0), ["bias"]),
    "a-frozen-batch-norm": (
        lambda z, x, w: relu((z - w[0, 0, 0]) * w[0, 0, 1]),
        ["offset", "scale"],
    ),
    "pooling": (lambda z, x, w: nn.max_pool(z, (2, 2)), ["bias"]),
    "what-cudnn-cannot-fuse": (lambda z, x, w: silu(z), ["bias"]),
    "a-group-norm": (lambda z, x, w: jaxconv.group_norm(z, num_groups=4), []),
}


@pytest.mark.cuda_build
@pytest.mark.parametrize("name", AFTER_A_BIAS)
def test_a_bias_never_gets_a_pass_of_its_own(name):
    after, expected = AFTER_A_BIAS[name]
    shapes = (8, 28, 28, 256), (3, 3, 256, 256), (256,)
    function = accelerate(lambda x, w, b: after(conv(x, w) + b, x, w))
    lowered = lower_for_cuda(function, *(jax.ShapeDtypeStruct(shape, BF) for shape in shapes))
    assert sorted(custom_calls(lowered)[0].operands) == sorted(["x", "w", *expected])


def test_maximum_keeps_its_own_derivative_at_zero():
    function = lambda bias: jnp.maximum(conv(0 * X, DEPTHWISE) + bias, 0).sum()
    with jaxconv.options(implementation="native"):
        assert (jax.grad(accelerate(function))(0 * BIAS) == X.size / 8 / 2).all()
        assert jaxconv.explain(accelerate(function))(BIAS)[0].fused == ("bias", "relu")

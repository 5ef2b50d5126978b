"""The FFI boundary, called directly."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.support import ON_GPU, normal

import jaxconv

X, W = normal(0, (1, 4, 6, 8)), normal(1, (1, 1, 8, 3, 8))
ONE = np.ones(1, np.int64)
CONV = {
    "operands": "x w",
    "results": "y workspace",
    "strides": ONE,
    "dilations": ONE,
    "padding_low": ONE,
    "padding_high": ONE,
    "groups": 1,
    "kernel_layout": "oki",
    "channels_last": 1,
    "transposed": 0,
    "activation": "none",
    "tf32": 0,
    "deterministic": 1,
    "autotune": 0,
}
NORM = {
    "operands": "x",
    "results": "y workspace",
    "groups": 2,
    "channels_last": 1,
    "epsilon": 1e-5,
    "activation": "none",
}
POOL = {
    "reduction": "max",
    "factor": 1.0,
    "window": 3 * ONE,
    "strides": 2 * ONE,
    "padding_low": ONE,
    "padding_high": ONE,
}


def call(target, operands, attributes, results=(X,), workspace=1 << 20):
    types = [*results, jax.ShapeDtypeStruct((1, workspace), np.uint8)]
    return jax.block_until_ready(
        jax.ffi.ffi_call("jaxconv_" + target, types)(*operands, **attributes)
    )


def test_the_calls_keep_their_meaning():
    """Exported programs hold these names and attributes."""
    y, _ = call("conv_forward", (X, W), CONV)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.lax.conv_general_dilated(
            X[0], W[0, 0], (1,), "SAME", None, None, ("NWC", "OWI", "NWC")
        )
    np.testing.assert_allclose(y[0], expected, atol=1e-5)
    y, _ = call("group_norm_forward", (X,), NORM)
    np.testing.assert_allclose(y[0], jaxconv.group_norm(X[0], num_groups=2), atol=1e-6)


def test_the_variants_of_the_calls_keep_their_meaning():
    expected, _ = call("conv_forward", (X, W), CONV)
    flat = CONV | {"shard_axis": 0}
    y, _ = call("conv_forward_uncaptured", (X[0], W[0]), flat, (X[0],))
    np.testing.assert_allclose(y, expected[0], atol=1e-5)

    relu, statistics = NORM | {"activation": "relu"}, X[:, :, :2, :2]
    names = {"operands": "x residual", "results": "y statistics workspace"}
    y, statistics, _ = call("group_norm_forward", (X, -X), relu | names, (X, statistics))
    names = {"operands": "dy x y statistics", "results": "dresidual workspace"}
    dresidual, _ = call("group_norm_backward", (X, X, y, statistics), relu | names)
    np.testing.assert_array_equal(dresidual, np.where(y > 0, X, 0))


@pytest.mark.parametrize(
    ("operands", "change", "message"),
    [
        ((X, W.astype("float16")), {}, "'w' must be float32"),
        ((X[:, :, :5], W), {}, "'y' must be float32"),
        ((X, np.concatenate([W] * 3, 1)), {}, "3 instances, which do not divide the batch of 4"),
        ((X, W[0]), {}, "'w' must have 4 axes"),
        ((X.astype("int32"), W), {}, "'x' has the unsupported dtype"),
        ((X,), {}, "'operands' names more than 1"),
        ((X,), {"operands": "x"}, "'w' is missing"),
        ((X, W), {"operands": "x y"}, "unexpected operand 'y'"),
        ((X, W), {"groups": 3}, "groups=3 does not divide"),
        ((X, W), {"groups": "1"}, "'groups' has the wrong type"),
        ((X, W), {"strides": 0 * ONE}, "'strides' must be 1 integers from 1"),
        ((X, W), {"padding_low": -ONE}, "'padding_low' must be"),
        ((X, W), {"dilations": 9 * ONE}, "the kernel spans 19 positions of only 8"),
        ((X, W), {"padding_modes": 4 * ONE}, "unknown padding mode 4"),
        (
            (X, W),
            {"padding_modes": 2 * ONE, "padding_low": 6 * ONE},
            "a padding of 6 is too wide for mode 2 on 6 positions",
        ),
        (
            (X, W, X),
            {"operands": "x w head", "join_axis": 2},
            "join_axis=2 is neither one of 1 axes",
        ),
        ((X, W, X[:, :, 0, 0]), {"operands": "x w largest"}, "'largest' needs a prologue"),
        ((X, W, X[:, :1, 0]), {"operands": "x w kernel_scale"}, "needs 'kernel_epsilon'"),
        ((X, W), {"activation": "tanh"}, "unknown activation 'tanh'"),
        ((X, W), {"activation": "leaky_relu"}, "'slope' is missing"),
    ],
)
def test_an_inconsistent_call_is_an_error(operands, change, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        call("conv_forward", operands, CONV | change)
    assert np.isfinite(call("conv_forward", (X, W), CONV)[0]).all()  # The process is still usable.


# x + sin(a * x), and its gradients.
SINE = "1; mul 2 0; sin 6; add 0 7; return 8"
DSINE = "1; mul 2 0; cos 6; mul 1 7; mul 8 2; add 1 9; mul 8 0; return 10 11"
WITH_A = {"operands": "x w coefficient0"}


def test_an_expression_keeps_its_meaning():
    z, a = call("conv_forward", (X, W), CONV)[0], X[:, :1, 0]
    y, _ = call("conv_forward", (X, W, a), CONV | WITH_A | {"expression": SINE})
    np.testing.assert_allclose(y, z + np.sin(a * z), atol=1e-4)
    names = {"operands": "dy x w coefficient0 preactivation", "results": "dcoefficient0 workspace"}
    da, _ = call("conv_backward", (X, X, W, a, z), CONV | names | {"expression": DSINE}, (a,))
    np.testing.assert_allclose(da[0, 0], (X * z * np.cos(a * z)).sum((0, 1, 2)), atol=1e-3)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("", "must be of version 1"),
        ("2; sin 0; return 6", "a later release of jaxconv may have written it"),
        ("1; return 0", "must have 1 to 96 steps, got 0"),
        ("1" + "; sin 0" * 97 + "; return 6", "must have 1 to 96 steps, got 97"),
        ("1" + "; constant 0" * 17 + "; return 6", "has over 16 constants"),
        ("1;" + " " * 9000, "has 9002 bytes"),
        ("1; sin 6; return 6", "at ' sin 6': there is no value 6"),
        ("1; sin 1; return 6", "there is no value 1"),
        ("1; sin 3; return 6", "there is no value 3"),
        ("1; sin 0 0; return 6", "it must have 1 operands"),
        ("1; sin -1; return 6", "must be a 32-bit number"),
        ("1; constant 4294967296; return 6", "must be a 32-bit number"),
        ('1; asm("trap") 0; return 6', "the operation is unknown"),
        ("1; größe 0; return 6", r"at ' gr\?+e 0'"),
        ("1; ; return 0", "it is empty"),
        ("1; sin 0; sin 6", "it must return 1 values"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_expression_is_refused(expression, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"'expression' .*{message}"):
        call("conv_forward", (X, W, X[:, :1, 0]), CONV | WITH_A | {"expression": expression})


BACKWARD = {"results": "dx workspace", "activation": "silu"}


@pytest.mark.parametrize(
    ("target", "operands", "attributes", "result"),
    [
        ("conv_backward", (X, W, X), CONV | BACKWARD | {"operands": "dy w preactivation"}, X),
        (
            "conv_backward",
            (X, W, X),
            CONV | BACKWARD | {"operands": "dy w preactivation", "transposed": 1},
            X,
        ),
        pytest.param(
            "group_norm_backward",
            (X, X, X[:, :, :2, :2]),
            NORM | {"operands": "dy x statistics", "results": "dscale workspace"},
            X[:, :1, 0],
            marks=pytest.mark.skipif(ON_GPU, reason="there it borrows what the workspace lacks"),
        ),
    ],
    ids=["conv", "transposed", "norm"],
)
def test_a_failure_names_the_pass_and_carries_a_reproduction(target, operands, attributes, result):
    with pytest.raises(jax.errors.JaxRuntimeError, match="the backward pass failed") as failure:
        call(target, operands, attributes, (result,), workspace=1)
    script = str(failure.value).split("To reproduce:\n")[1].split("pullback(y)")[0] + "pullback(y)"
    variables = {}
    exec(script, variables)
    assert variables["x"].shape == variables["y"].shape == X.shape[1:]


def _valid_calls():
    """Targets, with operands and results by name."""
    bias, statistics = X[:, :1, 0], X[:, :, :2, :2]
    depthwise = CONV | {"groups": 8, "kernel_layout": "kio", "activation": "silu"}
    taps, planes = W[:, :, :1].transpose(0, 1, 3, 2, 4), X.swapaxes(2, 3)
    norm_inputs = {"x": X, "scale": bias, "input_bias": X[:, :, 0], "residual": X}
    rms, rows = (
        NORM | {"groups": 1, "centred": 0, "activation": "leaky_relu", "slope": 0.5},
        X[:, :, 0],
    )
    pairs = statistics[:, :, :1]
    pooled, choice = X[:, :, :3], np.full((1, 4, 3, 8), 200, np.uint8)
    sine, dsine, a = {"expression": SINE}, {"expression": DSINE}, {"coefficient0": bias}
    table, moments = X[:, :2, :3], X[:, :2, :3].swapaxes(2, 3)
    affine = CONV | {"prologue_affine": 1, "prologue_activation": "silu"}
    affine |= {"prologue_gradient_activation": "silu"}
    snake = CONV | {"prologue_affine": 0, "prologue_activation": "none"}
    snake |= {"prologue_gradient_activation": "none", "prologue_expression": SINE}
    snake |= {"prologue_gradient_expression": DSINE}
    wrapped, joined = CONV | {"padding_modes": ONE}, {"x": X[:, :, 2:], "head": X[:, :, :2]}
    bounded = {"x": X, "w": W, "prologue": table, "largest": X[:, :, 0, 0]}
    halves = {"head": X[..., :3], "x": X[..., 3:]}
    turned = W.swapaxes(3, 4)
    return [
        ("conv_forward", wrapped | {"kernel_layout": "oik"}, {"x": X, "w": turned}, {"y": X}),
        ("conv_backward", wrapped, {"dy": X, "x": X, "w": W}, {"dx": X, "dw": W}),
        (
            "conv_forward",
            CONV | {"join_axis": 0, "padding_modes": 3 * ONE},
            joined | {"w": W},
            {"y": X},
        ),
        ("conv_backward", CONV | {"join_axis": 1}, {"dy": X, **halves}, {"dw": W}),
        ("conv_forward", CONV | {"repeats": 2 * ONE}, {"x": X[:, :, ::2], "w": W}, {"y": X}),
        ("conv_backward", CONV | {"repeats": 3 * ONE}, {"dy": X, "x": X[:, :, ::3]}, {"dw": W}),
        (
            "conv_backward",
            affine | {"prologue_norm": "layer", "prologue_epsilon": 1e-5},
            {"dy": X, "x": X, "w": W, "prologue": table},
            {"dx": X, "dprologue": table},
        ),
        ("conv_forward", affine | {"fp8": 1}, bounded, {"y": X}),
        (
            "conv_forward",
            CONV | {"kernel_epsilon": 1e-5},
            {"x": X, "w": W, "kernel_scale": bias},
            {"y": X},
        ),
        (
            "group_norm_forward",
            NORM | {"channels_last": 0, "outer_axes": 1},
            {"x": X.reshape(1, 2, 2, 8, 6), "scale": bias},
            {"y": X.reshape(1, 2, 2, 8, 6)},
        ),
        ("conv_forward", affine, {"x": X, "w": W, "prologue": table}, {"y": X, "moments": moments}),
        ("conv_forward", snake, {"x": X, "w": W, "prologue": table[:, :, :1]}, {"y": X}),
        (
            "conv_backward",
            affine,
            {"dy": X, "x": X, "w": W, "prologue": table},
            {"dx": X, "dprologue": table[:, :, :2], "activated": X},
        ),
        (
            "conv_backward",
            snake,
            {"dy": X, "x": X, "w": W, "prologue": table[:, :, :1], "dskip": X},
            {"dx": X, "dw": W, "dprologue": table[:, :, :1]},
        ),
        ("conv_forward", CONV | sine, {"x": X, "w": W, **a}, {"y": X, "preactivation": X}),
        (
            "conv_backward",
            depthwise | dsine,
            {"dy": X, "x": X, "w": taps, **a},
            {"dx": X, "dcoefficient0": bias},
        ),
        ("group_norm_forward", NORM | sine, {"x": X, **a}, {"y": X, "statistics": statistics}),
        (
            "group_norm_backward",
            NORM | dsine,
            {"dy": X, "x": X, "statistics": statistics, **a},
            {"dx": X, "dcoefficient0": rows},
        ),
        (
            "group_norm_forward",
            NORM | {"prologue_expression": SINE},
            {"x": X, "input_bias": bias, "input_coefficient0": bias},
            {"y": X},
        ),
        (
            "group_norm_backward",
            NORM | {"prologue_expression": SINE, "prologue_gradient_expression": DSINE},
            {"dy": X, "x": X, "statistics": statistics, "input_coefficient0": rows},
            {"dx": X, "dinput_coefficient0": bias},
        ),
        ("pool_forward", POOL, {"x": X}, {"y": pooled, "choice": choice}),
        ("pool_backward", POOL, {"dy": pooled, "choice": choice}, {"dx": X}),
        ("pool_backward", POOL | {"reduction": "mean"}, {"dy": pooled}, {"dx": X}),
        (
            "group_norm_backward",
            NORM,
            {"dy": X, "x": X, "statistics": statistics, "dskip": X},
            {"dx": X},
        ),
        (
            "group_norm_forward",
            rms,
            {"x": rows, "residual": rows},
            {"y": rows, "statistics": pairs, "moments": pairs},
        ),
        (
            "group_norm_backward",
            rms,
            {"dy": rows, "x": rows, "scale": bias, "residual": rows, "statistics": pairs},
            {"dx": rows, "dscale": bias, "dinput_bias": rows},
        ),
        ("conv_forward", CONV, {"x": X, "w": W, "bias": bias}, {"y": X}),
        ("conv_forward", CONV | {"fp8": 1}, {"x": X, "w": W}, {"y": X}),
        ("conv_backward", CONV | {"fp8": 1}, {"dy": X, "x": X, "w": W}, {"dx": X, "dw": W}),
        ("conv_backward", CONV, {"dy": X, "x": X, "w": W}, {"dx": X, "dw": W, "dbias": bias}),
        ("conv_forward", depthwise, {"x": X, "w": taps}, {"y": X, "preactivation": X}),
        ("conv_backward", depthwise, {"dy": X, "x": X, "w": taps}, {"dx": X, "dw": taps}),
        (
            "conv_forward",
            depthwise | {"channels_last": 0, "activation": "none"},
            {"x": planes, "w": taps},
            {"y": planes},
        ),
        ("group_norm_forward", NORM, norm_inputs, {"y": X, "statistics": statistics}),
        ("group_norm_forward", NORM, {"x": X, "input_bias": bias}, {"moments": statistics}),
        ("group_norm_forward", NORM, {"x": rows}, {"moments": statistics}),
        (
            "group_norm_backward",
            NORM | {"activation": "relu"},
            {"dy": X, **norm_inputs, "statistics": statistics},
            {"dx": X, "dscale": bias, "dresidual": X},
        ),
    ]


ROLES = [
    "x",
    "y",
    "w",
    "dy",
    "dx",
    "bias",
    "dw",
    "statistics",
    "z",
    "coefficient1",
    "dcoefficient3",
]
ROLES += ["prologue", "dprologue", "moments", "dskip", "activated", "largest", "head"]
ROLES += ["input_coefficient1", "dinput_coefficient0", "coefficient9", "kernel_scale"]


def _mutate(rng, attributes, operands, results):
    """Changes one thing. Returns whether that is sure to make a valid call invalid."""
    pick = lambda options: options[rng.integers(len(options))]
    buffers = pick([side for side in (operands, results) if side])
    name, kind = pick(list(buffers)), rng.integers(6)
    shape, dtype = list(buffers[name].shape), buffers[name].dtype
    texts = [
        key for key, text in attributes.items() if "expression" in key and isinstance(text, str)
    ]
    if texts and rng.random() < 0.5:
        words = attributes[key := pick(texts)].split(" ")
        words[rng.integers(len(words))] = pick(
            ["", ";", "0", "1", "5", "9;", "255", "2**9", "not", "select_n 0", "return", "constant"]
        )
        attributes[key] = " ".join(words)
        return False
    if kind == 0:
        shape[rng.integers(len(shape))] = pick([0, 1, 2, 3, 5, 16])
    elif kind == 1:
        shape = pick([shape[:-1] or [1], [*shape, 2]])
    elif kind == 2:
        dtype = pick(["float16", "bfloat16", "uint8", "int32"])
    elif kind == 3:
        moved = buffers.pop(name)
        if rng.random() < 0.7 or not results:
            buffers[pick(ROLES)] = moved
        return False
    else:
        key = pick([*attributes, "shard_axis"])
        number = pick([-1, 0, 1, 2, 3, 7, 2**31 - 1, 2**31, 2**62, -(2**63)])
        attributes[key] = pick(
            [number, number, number * ONE, number * ONE, np.tile(ONE, 4), 0.5, "kio", "relu"]
        )
        if rng.random() < 0.1:
            del attributes[key]
        return False
    buffers[name] = np.ones(shape, jnp.dtype(dtype))
    # A norm may read one width and write another.
    is_cast = name in ("x", "y", "dy") and "epsilon" in attributes
    return (
        kind == 2
        and not (is_cast and "float" in str(dtype))
        and (name, dtype) != ("choice", "uint8")
    )


@pytest.mark.host
@pytest.mark.parametrize("seed", range(int(os.getenv("FUZZ_SEEDS", "4"))))
def test_fuzzed_calls_run_or_are_refused(seed):
    """A call that gets through must stay within its buffers, which `make sanitize` checks."""
    rng, outcomes = np.random.default_rng(seed), set()
    for target, *parts in _valid_calls() * 8:
        attributes, operands, results = map(dict, parts)
        verdicts = [_mutate(rng, attributes, operands, results) for _ in range(rng.integers(3))]
        names = {"operands": " ".join(operands), "results": " ".join([*results, "workspace"])}
        try:
            with jax.default_device(jax.devices("cpu")[0]):
                workspace = int(rng.choice([1 << 20, 1 << 20, 64])) if verdicts else 1 << 20
                call(target, operands.values(), attributes | names, results.values(), workspace)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            assert verdicts and "jaxconv_" + target in str(error)
            outcomes.add("refused")
        else:
            assert verdicts != [True]
            outcomes.add("ran")
    assert outcomes == {"ran", "refused"}

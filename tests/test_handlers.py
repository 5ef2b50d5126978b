"""The FFI boundary, called directly."""

import jax
import numpy as np
import pytest
from support import normal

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
        ((X, W), {"activation": "tanh"}, "unknown activation 'tanh'"),
    ],
)
def test_an_inconsistent_call_is_an_error(operands, change, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        call("conv_forward", operands, CONV | change)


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
        (
            "group_norm_backward",
            (X, X, X[:, :, :2, :2]),
            NORM | {"operands": "dy x statistics", "results": "dscale workspace"},
            X[:, :1, 0],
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

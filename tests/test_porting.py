"""The recipes of docs/porting.md give PyTorch's results, which store_pytorch_results.py saved."""

import pathlib
import re

import jax
import numpy as np
import pytest
from support import normal, run_ours

import jaxconv

FOLDER = pathlib.Path(__file__).parent
RESULTS = FOLDER / "pytorch_results.npz"
X, CHANNELS = (2, 4, 6, 5), (4,)
# The function, its arguments with a shape for each array, and its keywords.
CASES = {
    "strided": ("conv2d", [X, (6, 4, 3, 3), (6,)], {"stride": 2, "padding": 1}),
    "grouped": ("conv2d", [X, (6, 2, 3, 2)], {"padding": 2, "dilation": 2, "groups": 2}),
    "same": ("conv2d", [X, (2, 4, 4, 2)], {"padding": "same"}),
    **{
        mode: ("padded_conv2d", [X, (2, 4, 3, 3), 2, mode], {})
        for mode in ("reflect", "replicate", "circular")
    },
    "transposed": ("conv_transpose2d", [X, (4, 2, 4, 4), (2,)], {"stride": 2, "padding": 1}),
    "transposed-groups": (
        "conv_transpose2d",
        [X, (4, 3, 3, 2), (6,)],
        {"stride": 2, "padding": 1, "output_padding": 1, "groups": 2},
    ),
    "transposed-dilated": (
        "conv_transpose2d",
        [X, (4, 1, 2, 3)],
        {"stride": 3, "padding": 3, "output_padding": 2, "groups": 4, "dilation": 2},
    ),
    "group_norm": ("group_norm", [X, 2, CHANNELS, CHANNELS], {}),
    "instance_norm": ("instance_norm", [X], {}),
    "batch_norm": ("batch_norm", [X, *[CHANNELS] * 4], {}),
    "layer_norm": ("layer_norm", [X, (5,), (5,)], {}),
    "rms_norm": ("rms_norm", [X, (5,)], {}),
}


def inputs_of(arguments):
    """x is small, so that a norm's epsilon matters."""
    return [
        normal(i, a, scale=1 if i else 0.01) if isinstance(a, tuple) else a
        for i, a in enumerate(arguments)
    ]


@pytest.fixture(scope="module")
def recipes():
    page, names = (FOLDER.parent / "docs/porting.md").read_text(), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    with jax.default_matmul_precision("highest"):
        yield names


def assert_as_pytorch(name, *results):
    with np.load(RESULTS) as stored:
        for index, ours in enumerate(results):
            theirs = stored[f"{name}.{index}"]
            np.testing.assert_allclose(ours, theirs, atol=1e-5 * np.abs(theirs).max(), strict=True)


@pytest.mark.parametrize("name", CASES)
def test_a_recipe(name, recipes):
    function, arguments, keywords = CASES[name]
    x, *others = inputs_of(arguments)
    results = run_ours(lambda x: recipes[function](x, *others, **keywords), x)
    assert_as_pytorch(name, *jax.tree.leaves(results))


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("strided", jaxconv.linen.Conv(6, (3, 3), 2, padding=1)),
        ("transposed", jaxconv.linen.ConvTranspose(2, (4, 4), (2, 2), 2, transpose_kernel=True)),
    ],
)
def test_weights_for_flax(name, layer, recipes):
    x, weight, bias = inputs_of(CASES[name][1])
    parameters = {"params": {"kernel": recipes["to_flax"](weight), "bias": bias}}
    y = run_ours(layer.apply, parameters, np.moveaxis(x, 1, -1))
    assert_as_pytorch(name, np.moveaxis(y, -1, 1))

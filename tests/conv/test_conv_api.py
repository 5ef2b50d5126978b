"""The convolution functions' signatures, extras, fallbacks and errors."""

import inspect

import jax
import numpy as np
import pytest
from helpers.accelerated import assert_close, with_pullback
from helpers.support import (
    assert_accurate,
    custom_calls,
    lower_for_cuda,
    normal,
    run_ours,
    run_plain,
)
from jax import lax

import jaxconv

X, W = normal(0, (2, 4, 7, 6)), normal(1, (6, 4, 3, 3))


def assert_like_lax(name, *arrays, **keywords):
    ours = run_ours(lambda *a: getattr(jaxconv, name)(*a, **keywords, precision="highest"), *arrays)
    theirs = run_plain(lambda *a: getattr(lax, name)(*a, **keywords), *arrays)
    assert_accurate({"y": ours}, {"y": theirs})
    return ours


@pytest.mark.host
@pytest.mark.parametrize(
    "name", ["conv", "conv_general_dilated", "conv_transpose", "conv_with_general_padding"]
)
def test_signatures_are_laxs(name):
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind != p.KEYWORD_ONLY]

    assert positional(getattr(jaxconv, name)) == positional(getattr(lax, name))


@pytest.mark.parametrize("mode", ["wrap", "reflect", "edge"])
@pytest.mark.parametrize(
    ("padding", "widths", "cropped"),
    [
        ("SAME", [(1, 1), (2, 2)], 0),
        ([(9, 0), (-1, 3)], [(9, 0), (0, 3)], 1),
    ],
    ids=["same", "long-and-negative"],
)
def test_padding_modes(padding, widths, cropped, mode):
    window = {"window_strides": (2, 1), "rhs_dilation": (1, 2), "precision": "highest"}
    ours = lambda x, w: jaxconv.conv_general_dilated(
        x, w, padding=padding, padding_mode=mode, **window
    )

    def stock(x, w):
        x = jax.numpy.pad(x, [(0, 0), (0, 0), *widths], mode)
        return lax.conv_general_dilated(x[..., cropped:], w, padding="VALID", **window)

    assert_close(run_ours(with_pullback(ours), X, W), run_plain(with_pullback(stock), X, W))


@pytest.mark.host
@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"padding_mode": "circular"}, "padding_mode must be one of .* got 'circular'"),
        ({"padding_mode": ["wrap"]}, r"padding_mode must be one of .* got \['wrap'\]"),
        ({"padding_mode": "edge", "lhs_dilation": (1, 2)}, r"no lhs_dilation, got \(1, 2\)"),
    ],
)
def test_a_bad_padding_mode_is_named(keywords, message):
    with pytest.raises(ValueError, match=message):
        jaxconv.conv_general_dilated(X, W, (1, 1), [(1, 1)] * 2, **keywords)


def test_convenience_forms():
    assert_like_lax("conv", X, W, window_strides=[2, 1], padding="same_lower")
    assert_like_lax(
        "conv_with_general_padding",
        X,
        W,
        window_strides=np.array([1, 1]),
        padding=[[1, 2], [0, 1]],
        lhs_dilation=(2, 1),
        rhs_dilation=None,
    )


@pytest.mark.parametrize(
    ("padding", "consistent", "side"),
    [
        ("VALID", False, 32),
        ("SAME", False, 32),
        (((0, 0),) * 2, False, 26),
        (((0, 0),) * 2, True, 32),
    ],
)
def test_what_padding_means_when_transposed(padding, consistent, side):
    x, w = normal(0, (1, 8, 8, 5)), normal(1, (4, 4, 3, 5))
    y = assert_like_lax(
        "conv_transpose",
        x,
        w,
        strides=(4, 4),
        padding=padding,
        transpose_kernel=True,
        use_consistent_padding=consistent,
    )
    assert y.shape == (1, side, side, 3)


def test_transposed_channels_first_and_dilated():
    assert_like_lax(
        "conv_transpose",
        X,
        W,
        strides=(2, 3),
        padding="SAME",
        rhs_dilation=(2, 1),
        dimension_numbers=("NCHW", "OIHW", "NCHW"),
    )


def test_grouped_transpose_is_the_input_gradient():
    x, w, dy = normal(0, (2, 10, 8)), normal(1, (3, 4, 6)), normal(2, (2, 5, 6))
    strided = lambda x: lax.conv_general_dilated(
        x, w, (2,), [(1, 1)], None, None, ("NHC", "HIO", "NHC"), 2
    )
    (expected,) = run_plain(lambda x, dy: jax.vjp(strided, x)[1](dy), x, dy)
    ours = run_ours(
        lambda dy, w: jaxconv.conv_transpose(
            dy,
            w,
            (2,),
            [(1, 1)],
            transpose_kernel=True,
            precision="highest",
            use_consistent_padding=True,
            feature_group_count=2,
            output_padding=1,
        ),
        dy,
        w,
    )
    assert_accurate({"y": ours}, {"y": expected})


@pytest.mark.host
@pytest.mark.parametrize(
    ("x", "w", "reason"),
    [
        (X.astype("int32"), (3 * W).astype("int32"), "int32"),
        (X.astype("complex64"), W.astype("complex64"), "complex64"),
        (X[:, :, 0, 0], W[:, :, 0, 0], "got 0"),
        (X[..., None, None], W[..., None, None], "got 4"),
    ],
    ids=["integers", "complex", "rank-0", "rank-4"],
)
def test_what_no_engine_takes(x, w, reason):
    conv = lambda module: lambda x, w: module.conv(x, w, (1,) * (x.ndim - 2), "SAME")
    np.testing.assert_array_equal(conv(jaxconv)(x, w), conv(lax)(x, w))
    assert not custom_calls(lower_for_cuda(conv(jaxconv), x, w))
    with jaxconv.options(implementation="native"), pytest.raises(NotImplementedError, match=reason):
        conv(jaxconv)(x, w)


@pytest.mark.host
@pytest.mark.parametrize(
    "mistake",
    [
        {"rhs": W[:, :3]},
        {"rhs": W[0]},
        {"rhs": W.astype("float16")},
        {"window_strides": (1,)},
        {"padding": "FULL"},
        {"padding": [1, 1]},
        {"padding": [(1, 1)]},
        {"padding": [(-9, 0), (0, 0)]},
        {"lhs_dilation": (2, 2)},
        {"dimension_numbers": ("NCHW", "OIHW")},
        {"dimension_numbers": ("NCHH", "OIHW", "NCHW")},
        {"feature_group_count": 0},
        {"feature_group_count": 3},
        {"batch_group_count": 4},
        {"precision": "best"},
        {"preferred_element_type": "int8"},
    ],
    ids=lambda mistake: next(iter(mistake)),
)
def test_mistakes_raise_what_lax_raises(mistake):
    arguments = {"lhs": X, "rhs": W, "window_strides": (1, 1), "padding": "SAME"} | mistake
    with pytest.raises((TypeError, ValueError, RuntimeError)) as theirs:
        lax.conv_general_dilated(**arguments)
    with pytest.raises(theirs.type):
        jaxconv.conv_general_dilated(**arguments)


@pytest.mark.host
@pytest.mark.parametrize(
    ("extras", "error", "message"),
    [
        ({"bias": np.ones(5, "float32")}, ValueError, r"bias must have shape \(6,\), got \(5,\)"),
        ({"bias": np.ones(6, "float16")}, TypeError, "bias must have dtype float32, got float16"),
        ({"activation": "tanh"}, ValueError, "activation must be one of .* got 'tanh'"),
        ({"activation": jax.nn.relu}, ValueError, "activation must be one of"),
        ({"output_padding": -1}, ValueError, "output_padding .* got -1"),
        ({"output_padding": (1,)}, ValueError, r"output_padding .* got \(1,\)"),
        ({"feature_group_count": 0}, ValueError, "feature_group_count .* got 0"),
    ],
)
def test_bad_extras_are_named(extras, error, message):
    with pytest.raises(error, match=message):
        jaxconv.conv_transpose(X, W, (2, 2), "SAME", None, ("NCHW", "OIHW", "NCHW"), **extras)


@pytest.mark.host
@pytest.mark.cuda_build
def test_long_calls_stay_out_of_cuda_graphs():
    def target(batch, groups):
        conv = lambda x, w: jaxconv.conv_general_dilated(
            x, w, (1,), "SAME", feature_group_count=groups
        )
        shapes = (batch, 128, 256), (128, 128 // groups, 3)
        (call,) = custom_calls(
            lower_for_cuda(conv, *(jax.ShapeDtypeStruct(s, "float16") for s in shapes))
        )
        return call.target

    assert target(2048, 1) == target(2048, 16) == "conv_forward_uncaptured"
    assert target(64, 1) == target(64, 16) == "conv_forward"


@pytest.mark.host
@pytest.mark.cuda_build
def test_rewrites_leave_no_zeros_or_padded_copies():
    numbers = ("NHWC", "HWIO", "NHWC")
    x = normal(0, (2, 16, 16, 16))
    causal = lambda x, w: jaxconv.conv_general_dilated(
        x, w, (1, 1), [(2, 0), (0, 2)], None, None, numbers
    )
    transposed = lambda x, w: jaxconv.conv_transpose(x, w, (2, 2), "SAME")
    for function in (causal, transposed):
        lowered = lower_for_cuda(function, x, normal(1, (3, 3, 16, 16)))
        assert len(custom_calls(lowered)) == 1
        assert "stablehlo.pad" not in lowered.as_text()

    dilated = lambda x, w: jaxconv.conv_general_dilated(
        x, w, (1,), "SAME", None, (16,), ("NWC", "WIO", "NWC")
    )
    text = lower_for_cuda(dilated, normal(0, (2, 80, 128)), normal(1, (3, 128, 128))).as_text()
    assert "tensor<2x5x16x128xf32>" in text and "stablehlo.pad" not in text

    patches = lambda x, w: jaxconv.conv_general_dilated(
        x, w, (16, 16), "VALID", None, None, numbers
    )
    odd = normal(0, (8, 224, 224, 3), "bfloat16"), normal(1, (16, 16, 3, 768), "bfloat16")
    assert "tensor<8x14x16x14x16x3xbf16>" in lower_for_cuda(patches, *odd).as_text()

    # Padding that is no multiple of the stride adds no block of taps.
    upsampling = lambda x, w: jaxconv.conv_transpose(x, w, (4, 4), "SAME")
    x, w = normal(0, (1, 4, 4, 128)), normal(1, (8, 8, 128, 128))
    assert "tensor<1x2x2x2048x128xf32>" in lower_for_cuda(upsampling, x, w).as_text()


@pytest.mark.optimised
def test_a_padded_window_of_two_under_a_stride_of_two():
    """Written without padding, its dx makes XLA abort."""
    x, w = normal(0, (8, 3, 4, 8)), normal(1, (2, 4, 8, 8))
    window = (2, 2), [(2, 1), (1, 2)], None, None, ("NHWC", "HWIO", "NHWC"), 1, 1, "highest"
    ours, stock = (
        jax.jit(jax.grad(lambda x, conv=conv: (conv(x, w, *window) ** 2).sum()))(x)
        for conv in (jaxconv.conv_general_dilated, jax.lax.conv_general_dilated)
    )
    np.testing.assert_allclose(ours, stock, atol=1e-3)


@pytest.mark.optimised
@pytest.mark.parametrize("implementation", ["auto", "native"])
def test_a_transposed_kernel_that_xla_cannot_reverse_in_bfloat16(implementation):
    """On a CPU with only AVX2, jaxlib 0.12.1 would abort."""
    x, w = normal(0, (2, 4, 4, 8), "bfloat16"), normal(1, (5, 8, 4, 3), "bfloat16")
    window = (1, 1), [(3, 3), (2, 2)], (4, 1), None, ("NHWC", "OIHW", "NHWC")
    with jaxconv.options(implementation=implementation):
        ours, stock = (
            jax.jit(jax.grad(lambda *a, conv=conv: (conv(*a, *window) ** 2).sum(), (0, 1)))(x, w)
            for conv in (jaxconv.conv_general_dilated, jax.lax.conv_general_dilated)
        )
    for a, b in zip(map(np.float32, ours), map(np.float32, stock), strict=True):
        np.testing.assert_allclose(a, b, atol=0.02 * abs(b).max())

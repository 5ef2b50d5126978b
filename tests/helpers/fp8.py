"""What FP8 makes of a convolution's operands, with ml_dtypes' E4M3."""

import jax.numpy as jnp
import numpy as np

from helpers.oracle import wide

# Of its products' magnitudes, what Hopper may lose of a sum: csrc/conv/dense/wgmma/carry.cuh.
HOPPERS_SUMS = {"mixed signs": 2e-3, "one sign": 0.03}


def rounded(array, axes):
    """In float64. Elements that differ only along `axes` share a scale."""
    array = wide(array)
    largest = np.abs(np.where(np.isfinite(array), array, 0)).max(axes, keepdims=True)
    with np.errstate(divide="ignore"):
        factor = 2.0 ** np.minimum(np.floor(np.log2(448 / largest)), 126)
    # The cast gives a NaN for an infinity.
    return wide((array * factor).astype(jnp.float8_e4m3fn)) / factor


def exact_results(case, inputs, dy, magnitudes=False):
    """Of a case without an activation, where y and dx are in FP8; or their products' magnitudes."""
    each = np.abs if magnitudes else lambda array: array
    samples = lambda array: each(rounded(array, tuple(range(1, array.ndim))))
    w, taps = inputs["w"], tuple(range(len(case.w) - 2))
    by_output = rounded(w, (*taps, -2))
    by_input = rounded(w.reshape(*w.shape[:-1], case.groups, -1), (*taps, -1)).reshape(w.shape)
    inputs = {name: each(wide(array)) for name, array in inputs.items()}
    with np.errstate(invalid="ignore"):
        y, _ = case.exact(**inputs | {"x": samples(inputs["x"]), "w": each(by_output)})
        dx = case.exact(**inputs | {"w": each(by_input)})[1](samples(dy))["x"]
        return case.exact(**inputs)[1](each(wide(dy))) | {"y": y, "x": dx}


def assert_as_rounded(case, inputs, dy, results, summing=0.0):
    """Besides its dtype's rounding, an element may lose `summing` of its products' magnitudes."""
    exact, magnitudes = (exact_results(case, inputs, dy, which) for which in (False, True))
    types = jnp.finfo(case.dtype)
    for name, value in results.items():
        is_nan, found = np.isnan(exact[name]), wide(value)
        assert np.isnan(found[is_nan]).all(), name
        limit = float(types.eps) * np.abs(exact[name]) + float(types.smallest_subnormal)
        limit += (summing + 1e-6) * magnitudes[name]
        assert (np.abs(found - exact[name]) <= limit)[~is_nan].all(), name

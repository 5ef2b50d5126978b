"""An x that the kernels read from two arrays, or from one without its repeats."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.accelerated import assert_close, conv
from helpers.cases import Conv
from helpers.gathered import NARROW, WIDE, Joined, Repeated, case_of
from helpers.geometries.wgmma import ON_HOPPER
from helpers.support import ON_GPU, custom_calls, forced, normal, run_ours, with_gradients

import jaxconv
from jaxconv._core.notes import Inquiry, explaining
from jaxconv._graph import costs

ENGINES = [*["implicit-gemm"] * ON_GPU, *["wgmma"] * ON_HOPPER] or ["reference"]
SMALL = Conv((2, 6, 6, 4), (3, 3, 4, 4), bias="float32")
KINDS = {
    "rows": lambda conv: Joined(conv, 1),
    "channels": lambda conv: Joined(conv, 3, 1),
    "repeats": lambda conv: Repeated(conv, (2, 3)),
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"][: 1 + ON_GPU])
@pytest.mark.parametrize(
    ("engine", "name"), [(e, n) for e in ENGINES for n in (WIDE if e == "wgmma" else WIDE | NARROW)]
)
def test_geometries(engine, name, dtype):
    with forced(engine, passes=2 if "depthwise" in name else 3):  # Its dx has a kernel of its own.
        case_of(name, dtype).check()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(
    ("factors", "window", "padding"),
    [
        ((2, 2), (3, 3), "SAME"),
        ((3, 1), (2, 5), ((3, 0), (0, 2))),
        ((4,), (3,), "VALID"),
        ((2, 2), (1, 1), "SAME"),
    ],
    ids=str,
)
def test_the_gradients_of_repeats_multiply_no_copies(factors, window, padding, dtype):
    x, w = (2, *[12] * len(window), 16), (*window, 16, 24)
    case = Repeated(Conv(x, w, dtype=dtype, padding=padding, bias="float32"), factors)
    case.check()
    inputs = case.inputs()
    with jaxconv.options(implementation="native"):
        step = jax.jit(with_gradients(case.ours, ("x", "w")))
        text = step.lower(inputs, jax.eval_shape(case.plain, **inputs)).as_text()
    calls = [line for line in text.splitlines() if "@jaxconv_conv_backward" in line]
    expected = {"float32": [True], "bfloat16": [True, True], "float16": [True, False]}
    assert ["transposed = 1" in call for call in calls] == expected[dtype]


def test_the_sums_of_dy_keep_what_a_kernel_that_cancels_leaves():
    x, w = normal(0, (2, 8, 8, 16), "bfloat16"), normal(1, (3, 3, 16, 8), "bfloat16")
    dy = (normal(2, (2, 16, 16, 16)) + 60 * normal(3, (2, 16, 16, 1))).astype(x.dtype)

    def layer(x, w):
        return conv(x.repeat(2, 1).repeat(2, 2), jnp.concatenate([w, -w], -1))

    dx = lambda layer: lambda x, w, dy: jax.vjp(lambda x: layer(x, w), x)[1](dy)[0]
    ours = run_ours(dx(jaxconv.accelerate(layer)), x, w, dy)
    assert_close(ours.astype("float32"), dx(layer)(*map(jnp.float32, (x, w, dy))), 2**-8)


@pytest.mark.parametrize("wanted", [("head",), ("x", "w"), ("bias",)])
def test_each_part_gets_only_the_gradient_that_is_wanted(wanted):
    case = KINDS["channels"](SMALL)
    case.check(wanted)
    with jaxconv.options(implementation="native"):
        step = jax.jit(with_gradients(case.ours, wanted))
        calls = custom_calls(step.lower(case.inputs(), np.ones(SMALL.x, "float32")))
    assert sum("dx" in call.results for call in calls) == (wanted != ("bias",))


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("kind", KINDS)
def test_forward_mode_higher_derivatives_and_vmap(kind, activation):
    case = KINDS[kind](Conv(**vars(SMALL) | {"activation": activation}))
    inputs = case.inputs()

    def derivatives(f):
        slope = jax.grad(lambda inputs: jnp.sin(f(**inputs)).sum())
        size = lambda some: sum((g**2).sum() for g in slope(inputs | some).values())
        of_x = lambda x: slope(inputs | {"x": x})
        return (
            jax.jvp(slope, (inputs,), (inputs,))[1],
            jax.jvp(of_x, (inputs["x"],), (inputs["x"],))[1],
            jax.grad(size)(inputs),
            jax.vmap(of_x)(np.stack([inputs["x"], -inputs["x"]])),
        )

    with jaxconv.options(implementation="native"):
        ours = jax.jit(lambda: derivatives(case.ours))()
    for a, b in zip(ours, jax.jit(lambda: derivatives(case.plain))(), strict=True):
        assert_close(a, b, 1e-4)


@pytest.mark.host
@pytest.mark.cuda_build
@pytest.mark.parametrize("kind", KINDS)
def test_a_program_that_was_traced_for_a_gpu_runs_on_a_cpu(kind, monkeypatch):
    monkeypatch.setattr(costs, "of_gathering", lambda *_: [0, 0])
    with explaining(Inquiry("cuda")), jax.default_device(jax.devices("cpu")[0]):
        KINDS[kind](SMALL).check(implementation="auto")


@pytest.mark.skipif(not ON_HOPPER, reason="needs Hopper")
@pytest.mark.parametrize(
    "gathered",
    [
        *(lambda conv, i=i: Joined(conv, i) for i in (1, 2, 3)),
        lambda conv: Joined(conv, 4, 128),
        lambda conv: Repeated(conv, (1, 3, 2)),
    ],
)
def test_fp8_gives_the_same_bits_as_on_a_copy(gathered):
    case = gathered(Conv((3, 5, 9, 12, 256), (3, 3, 3, 256, 128), dtype="bfloat16", precision=None))
    inputs = case.inputs()
    inputs["x"][1] *= inputs["x"].dtype.type(64)
    with jaxconv.options(fp8=True), forced("wgmma fp8", passes=2):
        ours = run_ours(lambda inputs: case.ours(**inputs), inputs)
        expected = run_ours(lambda inputs: case.conv.ours(**inputs), case._whole(np, **inputs))
    np.testing.assert_array_equal(ours, expected)

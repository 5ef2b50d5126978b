"""Sizes past what 16- and 32-bit indices reach."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import pytest
from helpers.cases import Conv, Norm
from helpers.geometries.wgmma import ON_HOPPER
from helpers.support import custom_calls, lower_for_cuda, normal, run_ours, with_gradients

import jaxconv

MANY = 66_000
HALF = {"dtype": "bfloat16"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        Conv((MANY, 3, 8), (3, 1, 8), **HALF),
        Conv((MANY, 3, 8), (3, 4, 8), **HALF),
        Conv((MANY, 2, 3), (2, 3, 5), bias="float32", precision=None, dtype="float16"),
        Conv((2, 5, MANY), (3, 1, MANY), bias="float32", activation="silu", **HALF),
        Conv((2, 5, MANY), (3, 4, MANY), **HALF),
        Conv((2, 5, 8), (3, 8, MANY), bias="float32", **HALF),
        Norm((MANY, 3, 8), 2),
        Norm((2, 5, MANY), MANY // 4),
        Norm((2, 5, MANY), 3, axis=1),
    ],
    ids=lambda case: f"{case.x}-{getattr(case, 'w', case.groups)}",
)
def test_batches_and_channels_past_65535(case):
    case.check(with_plain=False)  # XLA takes minutes over so many groups on a CPU.


def check_tensors_past_32_bits():
    """Each tensor repeats a small block, so every repeat must give the block's results."""
    x, dy = (normal(seed, (1, 48, 64, 128), "bfloat16") for seed in range(2))
    repeats = 2**31 // x.size + 3

    block = normal(0, (1, 16, 1200, 128), "bfloat16")

    def gap_in_one_sample(block, tiles=1008):
        norm = lambda x: jaxconv.group_norm(x, num_groups=32).astype("float32")
        large = norm(jnp.tile(block, (1, tiles, 1, 1)))
        return abs(large.reshape(tiles, *block.shape[1:]) - norm(block)).max()

    assert run_ours(gap_in_one_sample, block) <= 2.0**-5  # One rounding of the largest values.

    for case in (
        Conv(x.shape, (3, 3, 1, 128), **HALF),
        Conv(x.shape, (3, 3, 8, 128), **HALF),
        *[Conv(x.shape, (3, 3, 128, 128), **HALF)] * ON_HOPPER,
        Norm(x.shape, 32, **HALF),
    ):
        inputs = case.inputs()

        def gaps(inputs, dy, case=case):
            run = with_gradients(case.ours, tuple(inputs))
            tiled = lambda block: jnp.broadcast_to(block, (repeats, *block.shape[1:]))
            small, large = run(inputs, dy), run(inputs | {"x": tiled(inputs["x"])}, tiled(dy))
            wide = lambda name: large[name].astype("float32") / (1 if name in "xy" else repeats)
            return {name: abs(wide(name) - a).max() / abs(a).max() for name, a in small.items()}

        with jaxconv.options(autotune=False):
            assert max(run_ours(gaps, inputs, dy).values()) <= 2.0**-7


@pytest.mark.gpu
def test_more_elements_than_32_bits_index(monkeypatch):
    """In a process without a pool, which would keep over half of the GPU from the other tests."""
    monkeypatch.setenv("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(check_tensors_past_32_bits).result()


@pytest.mark.host
@pytest.mark.cuda_build
def test_what_is_too_large_goes_to_xla_or_is_refused():
    case = Conv((2**14, 32, 32, 128), (3, 3, 128, 128))  # in true float32
    x, w = (jax.ShapeDtypeStruct(shape, case.dtype) for shape in (case.x, case.w))
    assert not custom_calls(lower_for_cuda(case.ours, x, w))
    with (
        jaxconv.options(implementation="native"),
        pytest.raises(NotImplementedError, match="a tensor of 2147483648 elements is too large"),
    ):
        lower_for_cuda(case.ours, x, w)

"""A concatenation along the channels is taken apart, up to the convolutions that read it."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen
from helpers.accelerated import X, assert_as_accurate_as_stock, check, conv
from helpers.support import lower_for_cuda, normal
from jax.nn import relu, silu

import jaxconv

pytestmark = pytest.mark.host

SKIP, W, GAMMA = normal(4, (4, 6, 6, 4)), normal(5, (3, 3, 12, 8), scale=0.1), normal(6, (12,))
PARAMS = {"params": {"scale": GAMMA, "bias": -GAMMA}}


def group_norm(h, groups=3):
    return linen.GroupNorm(groups).apply(PARAMS, h)


def batch_norm(h, w):
    variables = PARAMS | {"batch_stats": {"mean": GAMMA, "var": GAMMA**2}}
    y, updated = linen.BatchNorm(False).apply(variables, h, mutable="batch_stats")
    return conv(relu(y), w), updated


def channels_first(h, w):
    def one(h):
        h = jaxconv.group_norm(h[None], GAMMA, num_groups=6, channel_axis=1)[0]
        return jax.lax.conv(silu(h)[None], w.transpose(3, 2, 0, 1), (2, 1), "SAME", "highest")[0]

    return jax.vmap(one)(h.transpose(0, 3, 1, 2))


READERS = {
    "conv": conv,
    "unet-block": lambda h, w: conv(silu(group_norm(h)), w) + conv(h, w[:1, :1]),
    "batch-norm": batch_norm,
    "frozen-norm": lambda h, w: conv(relu((h - GAMMA) * GAMMA), w),
    "two-activations": lambda h, w: conv(relu(h), w) * conv(silu(h), w),
    "padded": lambda h, w: conv(jnp.pad(h, [(0, 0), (1, 0), (0, 2), (0, 0)]), w, "VALID"),
    "channels-first": channels_first,
    "as-positions": lambda h, w: conv(h.swapaxes(2, 3), w[:, :, :6]),
}
NEAR_MISSES = {
    "a-group-in-both": lambda h, w: conv(group_norm(h, 2), w),
    "layer-norm": lambda h, w: conv(jaxconv.layer_norm(h), w),
    "returned": lambda h, w: (conv(h, w), h),
    "second-use": lambda h, w: conv(h, w) * h.mean(),
    "residual": lambda h, w: conv(h + normal(0, h.shape), w),
    "no-conv": lambda h, w: group_norm(h) * w.sum(),
    "grouped": lambda h, w: conv(h, w[:, :, :6]),
    "padded-channels": lambda h, w: conv(
        jnp.pad(h, [(0, 0)] * 3 + [(1, 0)]), w[:, :, :1].repeat(13, 2)
    ),
    "reshaped": lambda h, w: conv(h.reshape(4, 6, 12, 6), w[:, :, :6]),
    "as-the-kernel": lambda h, w: conv(w[..., :6], h),
}


def joined(reader):
    return lambda x, skip, w: reader(jnp.concatenate([x, skip], -1), w)


@pytest.mark.parametrize("name", READERS | NEAR_MISSES)
def test_readers(name):
    records = check(joined((READERS | NEAR_MISSES)[name]), X, SKIP, W)
    assert {"concatenation" in record.fused for record in records} == {name in READERS}


def test_each_part_fuses_as_if_it_stood_alone():
    def function(small, x, w, b):
        h = jnp.concatenate([small.repeat(2, 1).repeat(2, 2), x[..., :1], x, x], -1)
        return relu(conv(h, w[:, :, :1].repeat(21, 2)) + b)

    records = check(function, SKIP[:, :3, :3], X, W, GAMMA[:8])
    assert [record.shapes[0][-1] for record in records] == [4, 1, 8, 8]
    assert records[0].fused == ("concatenation", "upsampling")


def test_a_frozen_part_gets_no_gradient():
    records = check(lambda x, w: joined(conv)(x, SKIP, w), X, W)
    assert [record.gradients for record in records] == [("x", "w"), ("w", "residual")]


def test_two_that_meet():
    doubled = lambda a: jnp.concatenate([a, a], -1)
    records = check(
        lambda a, b, w: conv(doubled(a) + doubled(b), w[:, :, :8]), SKIP[:, :1], SKIP[:, :, :1], W
    )
    assert len(records) == 2


@pytest.mark.cuda_build
def test_the_wide_tensor_never_exists():
    loss = jaxconv.accelerate(lambda *args: jnp.sin(joined(READERS["unet-block"])(*args)).sum())
    with jaxconv.options(implementation="native"):
        text = lower_for_cuda(jax.grad(loss, (0, 1, 2)), X, SKIP, W).as_text()
    assert "4x6x6x8xf32" in text and "4x6x6x12xf32" not in text


@pytest.mark.cuda_build
def test_auto_splits_only_what_gains():
    def splits(
        batch=32,
        widths=(128, 128),
        outputs=128,
        platform="cuda",
        first=lambda a: a,
        dtype="float32",
    ):
        shapes = [*((batch, 32, 32, n) for n in widths), (3, 3, sum(widths), outputs)]
        function = jaxconv.accelerate(lambda a, b, w: joined(conv)(first(a), first(b), w))
        arguments = (jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
        return len(jaxconv.explain(function, platform)(*arguments)) == 2

    assert splits() and not splits(platform="cpu") and not splits(first=jnp.tanh)
    assert not any([splits(batch=1), splits(widths=(8, 8), outputs=512), splits(dtype="bfloat16")])


def test_in_16_bits_each_convolution_reads_both_parts():
    def block(h, w):
        return conv(jaxconv.group_norm(h, num_groups=3, activation="silu"), w) * conv(h, w[:1, :1])

    arrays = [jnp.asarray(array, "bfloat16") for array in (X, SKIP, W)]
    records = check(joined(block), *arrays, tolerance=0.03)
    convs = [record for record in records if record.op == "convolution"]
    assert convs and all("concatenation" in record.fused for record in records)
    assert all(record.shapes[0][-1] == 12 for record in convs)
    assert_as_accurate_as_stock(joined(block), *arrays)

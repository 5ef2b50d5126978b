"""A transposed convolution's bias moves into the norm and the 1×1 shortcut that read it."""

import jax
import pytest
from accelerated import BIAS, MESHES, W, X, check, check_with_a_sharded_batch, conv
from flax import linen
from jax import lax

import jaxconv

pytestmark = pytest.mark.host


def upsampled(x, w):
    return conv(x.repeat(2, 1).repeat(2, 2), w)


def transposed(x, w):
    return lax.conv_transpose(x, w, (2, 2), "SAME", precision="highest")


def block(first, shortcut):
    def function(x, w, b):
        h = first(x, w) + b
        normed = linen.GroupNorm(2, use_scale=False, use_bias=False).apply({}, h)
        return jax.nn.silu(normed), shortcut(h, w[:1, :1], b[::-1])

    return function


def biased(h, w, b):
    return conv(h, w) + b


MOVED = {
    "upsampled": (upsampled, biased),
    "transposed": (transposed, biased),
    "bare-shortcut": (transposed, lambda h, w, b: conv(h, w)),
    "activated-shortcut": (transposed, lambda h, w, b: jax.nn.relu(biased(h, w, b))),
}
NEAR_MISSES = {
    "not-transposed": (conv, biased),
    "taps": (transposed, lambda h, w, b: biased(h, W, b)),
    "padded": (transposed, lambda h, w, b: conv(h, w, [(1, 1)] * 2)),
    "grouped": (transposed, lambda h, w, b: conv(h, w[:, :, :4])),
    "third-reader": (transposed, lambda h, w, b: conv(h, w) * h),
    "identity": (transposed, lambda h, w, b: h),
}


@pytest.mark.parametrize("name", MOVED | NEAR_MISSES)
def test_spellings(name):
    first, norm, *_ = check(block(*(MOVED | NEAR_MISSES)[name]), X, W, BIAS)
    assert ("input_bias" in norm.fused) == ("bias" not in first.fused) == (name in MOVED)


@pytest.mark.cuda_build
def test_auto_moves_it_on_a_gpu_only():
    function = jaxconv.accelerate(block(transposed, biased))
    norms = [jaxconv.explain(function, platform)(X, W, BIAS)[1] for platform in ("cuda", "cpu")]
    assert ["input_bias" in norm.fused for norm in norms] == [True, False]


@pytest.mark.optimised
@pytest.mark.parametrize("how", MESHES)
def test_a_sharded_batch(how):
    records = check_with_a_sharded_batch(how, block(transposed, biased), X, W, BIAS)
    assert "input_bias" in records[1].fused

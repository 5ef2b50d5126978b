"""Two pretrained networks in plain JAX. Weights are float32, and activations have x's dtype."""

import jax
import jax.numpy as jnp
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file


def vae_weights():
    """Stability AI's, under the MIT licence."""
    return load_file(
        hf_hub_download("stabilityai/sd-vae-ft-mse", "diffusion_pytorch_model.safetensors")
    )


def resnet50_weights():
    """timm's (Wightman et al., 2021), under Apache 2.0."""
    return load_file(hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors"))


def _conv(weights, name, x, stride=1, padding=None):
    w = weights[f"{name}.weight"].transpose(2, 3, 1, 0).astype(x.dtype)
    pads = [padding or (len(w) // 2,) * 2] * 2
    with jax.named_scope(name):
        y = jax.lax.conv_general_dilated(
            x, w, (stride,) * 2, pads, None, None, ("NHWC", "HWIO", "NHWC")
        )
    return y + weights[f"{name}.bias"].astype(x.dtype) if f"{name}.bias" in weights else y


def _group_norm(weights, name, x):
    groups = x.astype("float32").reshape(len(x), -1, 32, x.shape[-1] // 32)
    y = jax.nn.standardize(groups, (1, 3), epsilon=1e-6).reshape(x.shape)
    return (y * weights[f"{name}.weight"] + weights[f"{name}.bias"]).astype(x.dtype)


def _vae_blocks(weights, name, x, numbers):
    for block in (f"{name}.resnets.{number}" for number in numbers):
        h = x
        for i in "12":
            h = jax.nn.silu(_group_norm(weights, f"{block}.norm{i}", h))
            h = _conv(weights, f"{block}.conv{i}", h)
        x = h + (x if x.shape == h.shape else _conv(weights, f"{block}.conv_shortcut", x))
    return x


def _vae_middle(weights, side, x):
    name = f"{side}.mid_block.attentions.0"

    def dense(layer, x):
        w, bias = (weights[f"{name}.{layer}.{key}"].astype(x.dtype) for key in ("weight", "bias"))
        return x @ w.T + bias

    x = _vae_blocks(weights, f"{side}.mid_block", x, [0])
    h = _group_norm(weights, f"{name}.group_norm", x).reshape(len(x), -1, 1, x.shape[-1])
    h = jax.nn.dot_product_attention(*(dense(layer, h) for layer in ("query", "key", "value")))
    return _vae_blocks(
        weights, f"{side}.mid_block", x + dense("proj_attn", h).reshape(x.shape), [1]
    )


def _vae_end(weights, side, x):
    x = jax.nn.silu(_group_norm(weights, f"{side}.conv_norm_out", x))
    return _conv(weights, f"{side}.conv_out", x)


def vae_encode(weights, x):
    """The latents' means, of pictures in [-1, 1]."""
    x = _conv(weights, "encoder.conv_in", x)
    for level in range(4):
        x = _vae_blocks(weights, name := f"encoder.down_blocks.{level}", x, range(2))
        x = _conv(weights, f"{name}.downsamplers.0.conv", x, 2, (0, 1)) if level < 3 else x
    x = _vae_end(weights, "encoder", _vae_middle(weights, "encoder", x))
    return _conv(weights, "quant_conv", x)[..., :4]


def vae_decode(weights, x):
    x = _conv(weights, "decoder.conv_in", _conv(weights, "post_quant_conv", x))
    x = _vae_middle(weights, "decoder", x)
    for level in range(4):
        x = _vae_blocks(weights, name := f"decoder.up_blocks.{level}", x, range(3))
        if level < 3:
            x = _conv(weights, f"{name}.upsamplers.0.conv", x.repeat(2, 1).repeat(2, 2))
    return _vae_end(weights, "decoder", x)


def resnet50(weights, x):
    """The logits, of standardised pictures."""

    def layer(x, conv, norm, stride=1):
        y = _conv(weights, conv, x, stride)
        mean, variance, scale, bias = (
            weights[f"{norm}.{key}"] for key in ("running_mean", "running_var", "weight", "bias")
        )
        return ((y - mean) * (scale * jax.lax.rsqrt(variance + 1e-5)) + bias).astype(x.dtype)

    x, pads = jax.nn.relu(layer(x, "conv1", "bn1", 2)), [(0, 0), (1, 1), (1, 1), (0, 0)]
    x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), pads)
    for stage, count in enumerate([3, 4, 6, 3], 1):
        for index in range(count):
            name, stride = f"layer{stage}.{index}", 2 if stage > 1 and index == 0 else 1
            h = jax.nn.relu(layer(x, f"{name}.conv1", f"{name}.bn1"))
            h = jax.nn.relu(layer(h, f"{name}.conv2", f"{name}.bn2", stride))
            if index == 0:
                x = layer(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
            x = jax.nn.relu(x + layer(h, f"{name}.conv3", f"{name}.bn3"))
    return x.astype("float32").mean((1, 2)) @ weights["fc.weight"].T + weights["fc.bias"]

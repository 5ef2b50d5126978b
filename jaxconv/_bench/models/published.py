"""Other libraries' models as they are, with random weights, for inference and for a gradient."""

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxconv._bench.models.layers import DTYPE
from jaxconv._bench.models.network import Model, Network

# From whether it trains and its inputs, to a network's function, parameters and state.
Builder = Callable[..., tuple[Any, Any, Any]]


def _stable_diffusion_vae(training: bool, latents: Any) -> Any:
    from diffusers.models.vae_flax import FlaxAutoencoderKL

    model = FlaxAutoencoderKL(
        block_out_channels=(128, 256, 512, 512),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        layers_per_block=2,
        dtype=DTYPE,
    )

    def apply(parameters: Any, state: Any, latents: jax.Array) -> Any:
        return model.apply({"params": parameters}, latents, method=model.decode).sample, state

    return apply, jax.eval_shape(model.init_weights, jax.random.key(0)), {}


def _stable_diffusion_unet(training: bool, latents: Any, text: Any) -> Any:
    from diffusers.models.unets.unet_2d_condition_flax import FlaxUNet2DConditionModel

    model = FlaxUNet2DConditionModel(sample_size=64, cross_attention_dim=768, dtype=DTYPE)

    def apply(parameters: Any, state: Any, latents: jax.Array, text: jax.Array) -> Any:
        times = 100 * jnp.arange(len(latents))
        return model.apply({"params": parameters}, latents, times, text).sample, state

    return apply, jax.eval_shape(model.init_weights, jax.random.key(0)), {}


def _keras(name: str, training: bool, images: Any) -> Any:
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    keras.utils.set_random_seed(0)  # Both sides need the same weights.
    keras.mixed_precision.set_global_policy("mixed_bfloat16")
    with jax.default_device(jax.devices("cpu")[0]):
        model = getattr(keras.applications, name)(
            weights=None, input_shape=images.shape[1:], classifier_activation=None
        )

    def apply(parameters: Any, state: Any, images: jax.Array) -> Any:
        return model.stateless_call(parameters, state, images, training=training)

    groups = model.trainable_variables, model.non_trainable_variables
    return apply, *([np.asarray(variable.value) for variable in group] for group in groups)


def _haiku(name: str, training: bool, images: Any) -> Any:
    import haiku as hk
    import jmp

    def forward(images: jax.Array, training: bool) -> jax.Array:
        return getattr(hk.nets, name)(num_classes=1000)(images, training)

    for layer, dtype in ((getattr(hk.nets, name), "bfloat16"), (hk.BatchNorm, "float32")):
        policy = jmp.get_policy(f"params=float32,compute={dtype},output=bfloat16")
        hk.mixed_precision.set_policy(layer, policy)
    model = hk.without_apply_rng(hk.transform_with_state(forward))
    shapes = jax.eval_shape(lambda x: model.init(jax.random.key(0), x, True), images)
    return functools.partial(model.apply, training=training), *shapes


def _transformers(name: str, config: dict[str, Any], training: bool, data: Any) -> Any:
    library = importlib.import_module("transformers")
    configuration = getattr(library, f"{name}Config")(**config)
    model = getattr(library, f"Flax{name}Model")(
        configuration, (1, *data.shape[1:]), dtype=DTYPE, _do_init=False
    )

    def apply(parameters: Any, state: Any, data: jax.Array) -> Any:
        if data.ndim == 4:  # It is built with channels last, and called with them first.
            data = data.transpose(0, 3, 1, 2)
        # A mask that is left out is a large constant, which XLA takes half a minute to fold.
        mask = {"attention_mask": jnp.isfinite(data)} if data.ndim == 2 else {}
        return model(data, params=parameters, **mask).last_hidden_state, state

    return apply, model.params_shape_tree, {}


def _network(build: Builder, training: bool, *inputs: Any) -> Network:
    return Network(*build(training, *inputs), "gradient" if training else "inference")


_PHOTOS = (128, 224, 224, 3)
_WAV2VEC2 = {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True}
_BUILDERS: dict[str, tuple[Any, ...]] = {
    "sd-vae-decoder": ("diffusers", _stable_diffusion_vae, (8, 4, 32, 32)),
    "sd-1.5-unet": ("diffusers", _stable_diffusion_unet, (8, 4, 64, 64), (8, 77, 768)),
    "keras-resnet50": ("keras", functools.partial(_keras, "ResNet50"), _PHOTOS),
    "keras-vgg16": ("keras", functools.partial(_keras, "VGG16"), (64, 224, 224, 3)),
    "keras-inception-v3": ("keras", functools.partial(_keras, "InceptionV3"), (64, 299, 299, 3)),
    "haiku-mobilenet-v1": ("haiku", functools.partial(_haiku, "MobileNetV1"), _PHOTOS),
    "hf-vit-b16": ("transformers", functools.partial(_transformers, "ViT", {}), (64, 224, 224, 3)),
    "hf-wav2vec2": (
        "transformers",
        functools.partial(_transformers, "Wav2Vec2", _WAV2VEC2),
        (16, 80_000),
    ),
}
PUBLISHED = {
    f"{name}-{'training' if training else 'inference'}": Model(
        functools.partial(_network, build, training), tuple(shapes), package
    )
    for name, (package, build, *shapes) in _BUILDERS.items()
    for training in (False, True)
}

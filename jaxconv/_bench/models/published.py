"""Other libraries' models as they are, with random weights, for inference and for a gradient."""

import importlib
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxconv._bench.models.network import InTorch, Model, Network, Work
from jaxconv._bench.rows import Shape

# From whether it trains and its inputs, to a network's function, parameters and state.
Builder = Callable[..., tuple[Any, Any, Any]]


def _stable_diffusion_vae(training: bool, latents: Any) -> Any:
    from diffusers.models.vae_flax import FlaxAutoencoderKL

    model = FlaxAutoencoderKL(
        block_out_channels=(128, 256, 512, 512),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        layers_per_block=2,
        dtype=latents.dtype,
    )

    def apply(parameters: Any, state: Any, latents: jax.Array) -> Any:
        return model.apply({"params": parameters}, latents, method=model.decode).sample, state

    return apply, jax.eval_shape(model.init_weights, jax.random.key(0)), {}


def _stable_diffusion_unet(training: bool, latents: Any, text: Any) -> Any:
    from diffusers.models.unets.unet_2d_condition_flax import FlaxUNet2DConditionModel

    model = FlaxUNet2DConditionModel(sample_size=64, cross_attention_dim=768, dtype=latents.dtype)

    def apply(parameters: Any, state: Any, latents: jax.Array, text: jax.Array) -> Any:
        times = 100 * jnp.arange(len(latents))
        return model.apply({"params": parameters}, latents, times, text).sample, state

    return apply, jax.eval_shape(model.init_weights, jax.random.key(0)), {}


def _keras(name: str, training: bool, images: Any) -> Any:
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    keras.utils.set_random_seed(0)  # Both sides need the same weights.
    keras.mixed_precision.set_global_policy(
        "float32" if images.dtype == np.float32 else "mixed_bfloat16"
    )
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
    return partial(model.apply, training=training), *shapes


def _transformers(name: str, config: dict[str, Any], training: bool, data: Any) -> Any:
    library = importlib.import_module("transformers")
    configuration = getattr(library, f"{name}Config")(**config)
    model = getattr(library, f"Flax{name}Model")(
        configuration, (1, *data.shape[1:]), dtype=data.dtype, _do_init=False
    )

    def apply(parameters: Any, state: Any, data: jax.Array) -> Any:
        if data.ndim == 4:  # It is built with channels last, and called with them first.
            data = data.transpose(0, 3, 1, 2)
        # A mask that is left out is a large constant, which XLA takes half a minute to fold.
        mask = {"attention_mask": jnp.isfinite(data)} if data.ndim == 2 else {}
        return model(data, params=parameters, **mask).last_hidden_state, state

    return apply, model.params_shape_tree, {}


def _pdequinox(training: bool, fields: Any) -> Any:
    """Three steps in time of a periodic U-Net."""
    import equinox as eqx
    import pdequinox

    sizes = {"hidden_channels": 32, "num_levels": 4, "boundary_mode": "periodic"}
    channels, key = fields.shape[1], jax.random.key(0)
    model = eqx.filter_eval_shape(
        pdequinox.arch.ClassicUNet, 2, channels, channels, key=key, **sizes
    )
    shapes, rest = eqx.partition(model, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))

    def apply(parameters: Any, state: Any, fields: jax.Array) -> Any:
        advance = jax.vmap(eqx.combine(parameters, rest))
        return jax.lax.scan(lambda u, _: (advance(u),) * 2, fields, length=3)[1], state

    return apply, shapes, {}


class _Entry(NamedTuple):
    package: str
    build: Builder
    shapes: tuple[Shape, ...]
    dtypes: tuple[str, ...] = ("bfloat16",)
    in_torch: str = ""  # It takes channels first.


def _network(build: Builder, work: Work, *inputs: Any) -> Network:
    return Network(*build(work != "inference", *inputs), work)


def _model(entry: _Entry, work: Work, dtype: str) -> Model:
    twin = InTorch(entry.in_torch, work, channel_axis=1) if entry.in_torch else None
    return Model(partial(_network, entry.build, work), entry.shapes, entry.package, twin, dtype)


_PHOTOS, _BOTH = (128, 224, 224, 3), ("bfloat16", "float32")
_WAV2VEC2 = {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True}
_ENTRIES = {
    "sd-vae-decoder": _Entry(
        "diffusers", _stable_diffusion_vae, ((8, 4, 32, 32),), _BOTH, "VaeDecoder"
    ),
    "sd-1.5-unet": _Entry("diffusers", _stable_diffusion_unet, ((8, 4, 64, 64), (8, 77, 768))),
    "keras-resnet50": _Entry("keras", partial(_keras, "ResNet50"), (_PHOTOS,), _BOTH),
    "keras-vgg16": _Entry("keras", partial(_keras, "VGG16"), ((64, 224, 224, 3),), _BOTH),
    "keras-inception-v3": _Entry(
        "keras", partial(_keras, "InceptionV3"), ((64, 299, 299, 3),), _BOTH
    ),
    "haiku-mobilenet-v1": _Entry("haiku", partial(_haiku, "MobileNetV1"), (_PHOTOS,)),
    "hf-vit-b16": _Entry("transformers", partial(_transformers, "ViT", {}), ((64, 224, 224, 3),)),
    "hf-wav2vec2": _Entry(
        "transformers", partial(_transformers, "Wav2Vec2", _WAV2VEC2), ((16, 80_000),)
    ),
    "pdequinox-unet": _Entry("pdequinox", _pdequinox, ((20, 2, 160, 160),), ("float32",)),
}
_WORKS: dict[str, Work] = {"inference": "inference", "training": "gradient"}
PUBLISHED = {
    f"{name}-{title}{'-f32' * (dtype == 'float32')}": _model(entry, work, dtype)
    for name, entry in _ENTRIES.items()
    for dtype in entry.dtypes
    for title, work in _WORKS.items()
}

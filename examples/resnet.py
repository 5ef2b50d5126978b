"""ResNet-18 in stock Flax nnx, with timm's parameter names. Nothing here knows of jaxconv."""

import pathlib

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from PIL import Image, ImageOps
from safetensors.numpy import load_file

SIDE = 224
_MEAN, _DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
_TIMM_NAMES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}


def _conv(inputs: int, outputs: int, size: int, stride: int, rngs: nnx.Rngs) -> nnx.Conv:
    window = (size, size)
    return nnx.Conv(inputs, outputs, window, stride, padding=size // 2, use_bias=False, rngs=rngs)


def _norm(features: int, rngs: nnx.Rngs) -> nnx.BatchNorm:
    return nnx.BatchNorm(features, use_running_average=True, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, inputs: int, width: int, rngs: nnx.Rngs) -> None:
        stride = width // inputs
        self.conv1, self.bn1 = _conv(inputs, width, 3, stride, rngs), _norm(width, rngs)
        self.conv2, self.bn2 = _conv(width, width, 3, 1, rngs), _norm(width, rngs)
        shortcut = [_conv(inputs, width, 1, stride, rngs), _norm(width, rngs)] if stride > 1 else []
        self.downsample = nnx.List(shortcut)

    def __call__(self, x: jax.Array) -> jax.Array:
        h = self.bn2(self.conv2(nnx.relu(self.bn1(self.conv1(x)))))
        for layer in self.downsample:
            x = layer(x)
        return nnx.relu(x + h)


class ResNet18(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        def stage(inputs: int, width: int) -> nnx.List:
            return nnx.List([Block(inputs, width, rngs), Block(width, width, rngs)])

        self.conv1, self.bn1 = _conv(3, 64, 7, 2, rngs), _norm(64, rngs)
        self.layer1, self.layer2 = stage(64, 64), stage(64, 128)
        self.layer3, self.layer4 = stage(128, 256), stage(256, 512)
        self.fc = nnx.Linear(512, 1000, rngs=rngs)

    def __call__(self, pictures: jax.Array) -> jax.Array:
        """From RGB in [0, 1] to logits."""
        with jax.named_scope("stem"):  # `explain` shows these names.
            x = nnx.relu(self.bn1(self.conv1((pictures - _MEAN) / _DEVIATION)))
        x = nnx.max_pool(x, (3, 3), (2, 2), [(1, 1), (1, 1)])
        for stage in ("layer1", "layer2", "layer3", "layer4"):
            for index, block in enumerate(getattr(self, stage)):
                with jax.named_scope(f"{stage}.{index}"):
                    x = block(x)
        return self.fc(x.mean((1, 2)))


def load(path: pathlib.Path | str) -> ResNet18:
    """From timm's safetensors file."""
    tensors, model = load_file(path), nnx.eval_shape(lambda: ResNet18(nnx.Rngs(0)))
    for (*layers, leaf), variable in nnx.to_flat_state(nnx.state(model)):
        name = ".".join([*map(str, layers), _TIMM_NAMES.get(leaf, leaf)])
        if name not in tensors:
            raise ValueError(f"{path} holds no ResNet-18: it lacks {name}")
        tensor = tensors[name]
        tensor = tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor.T
        if tensor.shape != variable.shape:
            raise ValueError(f"{path} holds no ResNet-18: {name} has shape {tensors[name].shape}")
        variable.set_value(jnp.asarray(tensor, jnp.float32))
    return model


def centre_crop(picture: np.ndarray) -> np.ndarray:
    image = ImageOps.fit(Image.fromarray(np.uint8(255 * picture + 0.5)), (SIDE, SIDE))
    return np.asarray(image, np.float32) / 255

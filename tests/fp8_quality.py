"""Measures what `fp8=True` costs pretrained networks and training, for docs/numerics.md.

Every wide layer is rounded, whatever its size. A GPU runs the kernels, and a CPU simulates them.
With `--batch`, only the layers that an H100 takes by default are rounded, and the ResNet-50 is
planned for so many samples.
"""

import argparse
import contextlib
import io
import math
import pathlib
import sys
import types

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))

import denoise
import finetune
import jax
import numpy as np
import photos
import resnet
import skimage.data
from flax import nnx
from helpers import pretrained
from helpers.simulated_fp8 import simulated_fp8
from helpers.support import ON_GPU
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from unet import UNet

import jaxconv

BFLOAT16, SEEDS = jax.numpy.bfloat16, range(3)


def in_fp8():
    if ON_GPU:
        return jaxconv.options(implementation="auto" if command.batch else "native", fp8=True)
    return simulated_fp8(command.batch)


def colour_photos():
    names = "astronaut", "chelsea", "coffee", "rocket"
    arrays = [
        *(getattr(skimage.data, name)() for name in names),
        skimage.data.stereo_motorcycle()[0],
    ]
    return list(map(Image.fromarray, arrays))


def three_ways(function, weights, batches):
    """In float32, in bfloat16, and in that with FP8."""
    jitted = jax.jit(jaxconv.accelerate(function))
    run = lambda dtype: np.concatenate(
        [np.float32(jitted(weights, x.astype(dtype))) for x in batches]
    )
    with jax.default_matmul_precision("highest"):
        exact = run(np.float32)
    with in_fp8():
        rounded = run(BFLOAT16)
    return exact, run(BFLOAT16), rounded


def vae():
    weights = pretrained.vae_weights()
    clean = np.float32([ImageOps.fit(photo, (256, 256)) for photo in colour_photos()]) / 255
    latents = [jax.jit(pretrained.vae_encode)(weights, 2 * x[None] - 1) for x in clean]
    exact, *others = (
        np.clip(y / 2 + 0.5, 0, 1) for y in three_ways(pretrained.vae_decode, weights, latents)
    )
    psnr = lambda *pairs: np.array(list(map(denoise.psnr, *pairs)))
    for name, pictures in zip(("bfloat16", "FP8"), others, strict=True):
        print(f"{name}: dB from float32's pictures {psnr(pictures, exact).round(1)}")
        print(f"  PSNR changes by {(psnr(pictures, clean) - psnr(exact, clean)).round(3)}")


def resnet50():
    rng, crops = np.random.default_rng(0), []
    for photo in colour_photos() * 200:
        side = rng.uniform(0.6, 1) * min(photo.size)
        left, top = (rng.uniform(0, extent - side) for extent in photo.size)
        crop = np.asarray(photo.resize((224, 224), box=(left, top, left + side, top + side)))
        crops.append(crop[:, :: rng.choice([1, -1])])
    x = (np.float32(crops) / 255 - resnet._MEAN) / resnet._DEVIATION
    size = (ON_GPU and command.batch) or 20
    batches = np.resize(x, (math.ceil(len(x) / size), size, *x.shape[1:]))
    results = three_ways(pretrained.resnet50, pretrained.resnet50_weights(), batches)
    exact, *others = (logits[: len(x)] for logits in results)
    is_sure = np.asarray(jax.nn.softmax(exact).max(1)) > 0.5
    for name, logits in zip(("bfloat16", "FP8"), others, strict=True):
        agrees = logits.argmax(1) == exact.argmax(1)
        print(f"{name}: float32's top class on {agrees.mean():.1%} of {len(x)} crops,")
        print(
            f"  and on {agrees[is_sure].mean():.1%} of the {is_sure.sum()} where that has over half"
        )


def compare_training(final_loss):
    pairs = []
    for seed in SEEDS:
        with contextlib.redirect_stdout(io.StringIO()):
            without = final_loss(seed)
            with in_fp8():
                pairs.append((without, final_loss(seed)))
        print("final loss {:.4g}, and with FP8 {:.4g}".format(*pairs[-1]), flush=True)
    print(f"The mean changes by {np.divide(*np.mean(pairs, 0)[::-1]) - 1:+.1%}.")


def denoising():
    arguments = types.SimpleNamespace(width=128, steps=200, batch=8, crop=16)
    model, pictures = UNet(arguments.width, BFLOAT16), photos.bundled()

    def final_loss(seed):
        initial = jax.jit(model.init)(jax.random.key(seed), np.zeros((1, 16, 16, 3), np.float32))
        return np.mean(
            denoise.train(model.apply, initial, pictures, arguments, arguments.steps).losses[-50:]
        )

    compare_training(final_loss)


def finetuning():
    path, pictures = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"), photos.bundled()

    def final_loss(seed):
        model = resnet.load(path)
        model.fc = nnx.Linear(model.fc.in_features, len(pictures), rngs=nnx.Rngs(seed))
        return np.mean(finetune.train(jaxconv.accelerate(model), pictures, 40)[-10:])

    compare_training(final_loss)


if __name__ == "__main__":
    measures = {each.__name__: each for each in (vae, resnet50, denoising, finetuning)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--batch", type=int)
    command = parser.parse_args()
    measures[command.measure]()

"""Decodes one clip, with its width split over all devices. The weights and the latent are random.

The default size suits a CPU. On GPUs, try `--size 720 1280 --frames 9 --channels 128`.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from video_decoder import GROUPS, LATENT_CHANNELS, SCALE, Decoder

import jaxconv


def measure(name: str, decode: Callable[..., jax.Array], *arguments: Any) -> jax.Array:
    compiled = jax.jit(decode).lower(*arguments).compile()
    compiled(*arguments).block_until_ready()  # The first call tunes.
    start = time.perf_counter()
    clip = compiled(*arguments).block_until_ready()
    seconds, memory = time.perf_counter() - start, compiled.memory_analysis().temp_size_in_bytes
    print(
        f"{name:10} {1e3 * seconds:9.1f} ms, {memory / 1e6:8.1f} MB of temporaries on each device"
    )
    return clip.astype(jnp.float32)


def decode_split(model: Decoder, shape: tuple[int, ...], compare: bool) -> None:
    mesh = jax.sharding.Mesh(jax.devices(), "devices")
    by_width = jax.NamedSharding(mesh, jax.P(None, None, None, "devices"))

    def decode(parameters: Any, latent: jax.Array) -> jax.Array:
        latent = jax.lax.with_sharding_constraint(latent, by_width)  # shows accelerate the split
        return jax.lax.with_sharding_constraint(model.apply(parameters, latent), by_width)

    latent = jax.random.normal(jax.random.key(0), shape, model.dtype)
    parameters = jax.jit(model.init)(jax.random.key(1), latent[:, :1, :1, :1])
    arguments = jax.device_put((parameters, latent), (jax.NamedSharding(mesh, jax.P()), by_width))

    accelerated = jaxconv.accelerate(decode)
    print(jaxconv.explain(accelerated)(*arguments), end="\n\n")
    clip = measure("jaxconv", accelerated, *arguments)
    if compare:
        plain = measure("plain JAX", decode, *arguments)
        print(f"The clips are {jnp.linalg.norm(clip - plain) / jnp.linalg.norm(plain):.1e} apart.")
    print(f"Each of {mesh.size} devices holds {by_width.shard_shape(clip.shape)} of {clip.shape}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, nargs=2, default=(96, 256), metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--frames", type=int, default=3, help="1 gives a picture (default: 3)")
    parser.add_argument("--channels", type=int, default=16, help="of the last level (default: 16)")
    parser.add_argument("--simulate", type=int, metavar="N", help="run on N simulated CPU devices")
    parser.add_argument("--compare", action="store_true", help="decode with plain JAX too")
    arguments = parser.parse_args()

    def require(name: str, value: int, step: int = 1) -> None:
        if value < 1 or value % step:
            parser.error(f"{name} must be a positive multiple of {step}, got {value}")

    if arguments.simulate is not None:
        require("--simulate", arguments.simulate)
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", arguments.simulate)
    height, width = arguments.size
    require("--size: the height", height, SCALE)
    require(
        f"--size: on {jax.device_count()} devices, the width", width, SCALE * jax.device_count()
    )
    require("--frames", arguments.frames)
    require("--channels", arguments.channels, GROUPS)

    dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    shape = (1, arguments.frames, height // SCALE, width // SCALE, LATENT_CHANNELS)
    decode_split(Decoder(arguments.channels, dtype), shape, arguments.compare)


if __name__ == "__main__":
    main()

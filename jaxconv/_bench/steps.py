"""Times whole steps: stock JAX, and the same loss under `accelerate`."""

import functools
import multiprocessing
import time
from collections.abc import Collection
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxconv
from jaxconv._bench import backend, turns
from jaxconv._bench.models import audio, classifiers, games, layers, unets, video
from jaxconv._bench.models.network import InTorch, Model, Network
from jaxconv._bench.report import IN_JAX
from jaxconv._bench.rows import Shape, random_array
from jaxconv._compare import clock
from jaxconv._compare.program import Call, Program

_OPTIMIZER = optax.adam(1e-4)
_CLIPPED_NORM = 1.0
_QUEUED_STEPS, _AWAITED_STEPS = 20, 15
# Of a step. Paused jobs keep their memory, so the largest steps wait for those to end.
_BYTES_TO_SHARE_A_GPU, _BYTES_BESIDE_PAUSED_JOBS = 5e9, 20e9


def _linen(module: Any, *inputs: Any) -> Network:
    def apply(parameters: Any, state: Any, *inputs: jax.Array) -> Any:
        return module.apply({"params": parameters, **state}, *inputs, mutable=list(state))

    state = jax.eval_shape(module.init, jax.random.key(0), *inputs)
    return Network(apply, state.pop("params"), state)


def _private(*inputs: Any) -> Network:
    return _linen(classifiers.WideResNet16(), *inputs)._replace(work="private")


def _equinox_unet(image: Any, time: Any) -> Network:
    import equinox as eqx

    from jaxconv._bench.models.equinox_unet import DiffusionUNet

    model = eqx.filter_eval_shape(DiffusionUNet, image.shape[1], time.shape[1], jax.random.key(0))
    shapes, rest = eqx.partition(model, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))

    def apply(parameters: Any, state: Any, *inputs: jax.Array) -> Any:
        rounded = jax.tree.map(lambda array: array.astype(layers.DTYPE), parameters)
        return jax.vmap(eqx.combine(rounded, rest))(*inputs), state

    return Network(apply, shapes, {})


def from_linen(module: Any, *shapes: Shape, in_torch: str = "", dtype: str = "bfloat16") -> Model:
    twin = InTorch(in_torch) if in_torch else None
    return Model(functools.partial(_linen, module), shapes, in_torch=twin, dtype=dtype)


_PHOTOS = (128, 224, 224, 3)
MODELS = {
    "diffusion-unet": from_linen(
        unets.DiffusionUNet(), (64, 64, 64, 3), (64, 128), in_torch="DiffusionUNet"
    ),
    "diffusion-unet-equinox": Model(_equinox_unet, ((64, 3, 64, 64), (64, 128))),
    "resnet-50-group-norm": from_linen(classifiers.ResNet50(layers.GroupNorm), _PHOTOS),
    "resnet-50-batch-norm": from_linen(
        classifiers.ResNet50(layers.BatchNorm), _PHOTOS, in_torch="ResNet50"
    ),
    "efficientnet-b0": from_linen(classifiers.EfficientNetB0(), _PHOTOS),
    "convnext-t": from_linen(classifiers.ConvNeXtTiny(), _PHOTOS, in_torch="ConvNeXtTiny"),
    "conformer": from_linen(audio.Conformer(), (32, 1024, 512)),
    "hifi-gan": from_linen(audio.HifiGan(), (16, 32, 80)),
    "unet-3d": from_linen(unets.UNet3d(), (2, 64, 64, 64, 1)),
    "dp-sgd-wrn-16": Model(_private, ((256, 32, 32, 3),)),
    "resnet-50-batch-norm-f32": from_linen(
        classifiers.ResNet50(layers.BatchNorm), _PHOTOS, in_torch="ResNet50", dtype="float32"
    ),
    "audio-codec-f32": from_linen(audio.Codec(), (16, 16896, 1), dtype="float32"),
    "video-vae-decoder-f32": from_linen(video.VaeDecoder(), (1, 3, 30, 52, 16), dtype="float32"),
    "alphazero-f32": from_linen(games.AlphaZero(), (4096, 9, 9, 17), dtype="float32"),
}


def _initial(path: Any, like: Any) -> np.ndarray:
    """Drawn on the host: compiling an initialiser would tune XLA's convolutions in advance."""
    if isinstance(like, np.ndarray):
        return like
    name, noise = jax.tree_util.keystr(path), random_array(like.shape, "float32")
    if not jnp.issubdtype(like.dtype, jnp.floating):
        return np.ones(like.shape, like.dtype)
    if sum(size > 1 for size in like.shape) > 1 and "bias" not in name:
        outputs = like.shape[0 if "weight" in name else -1]
        return noise * np.float32(np.sqrt(outputs / like.size))
    return 0.1 * noise + any(word in name for word in ("scale", "weight", "var", "alpha"))


def training_step(network: Network, ours: bool) -> Any:
    def loss(parameters: Any, state: Any, target: jax.Array, *inputs: jax.Array) -> Any:
        y, state = network.apply(parameters, state, *inputs)
        return jnp.mean((y.astype(jnp.float32) - target) ** 2), state

    forward: Any = jaxconv.accelerate(loss) if ours else loss
    gradient = jax.value_and_grad(forward, has_aux=True)

    def clipped_gradient(parameters: Any, state: Any, *batch: jax.Array) -> Any:
        one = functools.partial(gradient, parameters, state)
        (values, _), each = jax.vmap(one)(*(array[:, None] for array in batch))
        factors = _CLIPPED_NORM / jnp.maximum(jax.vmap(optax.tree.norm)(each), _CLIPPED_NORM)
        total = jax.tree.map(lambda g: jax.vmap(jnp.multiply)(factors, g).sum(0), each)
        return (values.mean(), state), total

    def step(carried: Any, *batch: jax.Array) -> Any:
        parameters, state, moments = carried
        if network.work == "inference":
            return carried, forward(parameters, state, *batch)[0]
        (value, state), gradients = (clipped_gradient if network.work == "private" else gradient)(
            parameters, state, *batch
        )
        if network.work == "gradient":
            return (parameters, state, gradients), value
        updates, moments = _OPTIMIZER.update(gradients, moments)
        return (optax.apply_updates(parameters, updates), state, moments), value

    return jax.jit(step, donate_argnums=0, keep_unused=True)


def prepare(model: Model) -> tuple[Network, Any, list[np.ndarray]]:
    """Also returns a step's arguments, on the host."""
    inputs = [random_array(shape, model.dtype) for shape in model.shapes]
    network = model.build(*inputs)
    y, _ = jax.eval_shape(network.apply, network.parameters, network.state, *inputs)
    of_optimizer = jax.eval_shape(_OPTIMIZER.init, network.parameters)
    moments = {"inference": (), "gradient": network.parameters}.get(network.work, of_optimizer)
    carried = (
        *jax.tree.map_with_path(_initial, (network.parameters, network.state)),
        jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), moments),
    )
    return network, carried, [np.flip(random_array(y.shape, model.dtype)).copy(), *inputs]


def _measure_in_torch(model: Model, compiled: bool) -> tuple[dict[str, float], np.ndarray]:
    from jaxconv._bench import torch_steps

    return torch_steps.measure(model, compiled, _QUEUED_STEPS, _AWAITED_STEPS), np.ones(0)


def _measure_in_jax(model: Model, ours: bool) -> tuple[dict[str, float], np.ndarray]:
    network, carried, batch = prepare(model)
    step = Call(training_step(network, ours), (carried, *batch), {})
    jax.clear_caches()
    start = time.perf_counter()
    program = Program(step)
    compiling = time.perf_counter() - start
    size = program.memory.temporaries + program.memory.arguments
    if size > _BYTES_BESIDE_PAUSED_JOBS:
        turns.go_last()
    if size > _BYTES_TO_SHARE_A_GPU:
        turns.take()
    run, results, losses = program.repeating(step.arrays), list[jax.Array](), list[jax.Array]()

    def call() -> jax.Array:
        results[:] = run()
        losses.append(results[-1])
        return results[-1]

    first = compiling + clock.seconds(lambda: jax.block_until_ready(call()))
    moments = jax.tree.unflatten(jax.tree.structure(carried), results[:-1])[2]
    leaves = jax.tree.leaves(moments[0].mu if network.work in ("adam", "private") else moments)
    gradients = np.concatenate([np.ravel(leaf) for leaf in leaves] or [np.ones(0)])
    each = turns.median_seconds(call, jax.block_until_ready, _QUEUED_STEPS)
    awaited = turns.median_seconds(call, jax.block_until_ready, 1, _AWAITED_STEPS)
    figures = {
        "microseconds": 1e6 * each,
        "awaited_microseconds": 1e6 * awaited,
        "first_call_seconds": first,
        "megabytes": size / 1e6,
        "temporary_megabytes": program.memory.temporaries / 1e6,
        "loss": float(losses[0]),
    }
    return figures, gradients


def is_written_for(model: Model, implementation: str) -> bool:
    return implementation in IN_JAX or bool(model.in_torch)


def measure_here(model: Model, implementation: str) -> tuple[dict[str, float], np.ndarray]:
    """Also returns a multiple of the first step's gradients, if it is JAX's."""
    if implementation not in IN_JAX:
        return _measure_in_torch(model, implementation == "compile")
    with jaxconv.options(fp8=implementation == "fp8"):
        return _measure_in_jax(model, implementation != "xla")


def gradient_gap(gradients: dict[str, np.ndarray]) -> dict[str, float]:
    """A figure for jaxconv, if both sides have gradients."""
    if not (gradients.keys() >= {"jaxconv", "xla"} and gradients["xla"].size):
        return {}
    squares = (gradients["jaxconv"] - gradients["xla"]) ** 2, gradients["xla"] ** 2
    gap, whole = (square.sum(dtype=np.float64) for square in squares)
    return {"gradient_gap": float(np.sqrt(gap / whole))}


def measure(model: Model, implementations: Collection[str]) -> dict[str, dict[str, float]]:
    """Each side gets a new process: XLA keeps what it has tuned until its process ends."""
    results: dict[str, dict[str, float]] = {}
    gradients: dict[str, np.ndarray] = {}
    for name in implementations:
        if is_written_for(model, name):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                process.submit(backend.require, jax.default_backend()).result()
                results[name], gradients[name] = process.submit(measure_here, model, name).result()
    if gap := gradient_gap(gradients):
        results["jaxconv"] |= gap
    return results

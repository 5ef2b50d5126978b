"""Times whole training steps: stock JAX, and the same loss under `accelerate`."""

import functools
import multiprocessing
from collections.abc import Callable, Collection
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxconv
from jaxconv._bench import clock
from jaxconv._bench.models import audio, classifiers, layers, unets
from jaxconv._bench.workloads import Shape, random_array

_OPTIMIZER = optax.adam(1e-4)
_CLIPPED_NORM = 1.0
_QUEUED_STEPS, _AWAITED_STEPS = 20, 15


class Network(NamedTuple):
    """`apply(parameters, state, *inputs)` gives the output and the new state."""

    apply: Callable[..., tuple[jax.Array, Any]]
    parameters: Any  # their shapes, as for the state
    state: Any
    private: bool = False  # whether each example's gradient is clipped, as in DP-SGD


class Model(NamedTuple):
    build: Callable[..., Network]  # from the inputs
    shapes: tuple[Shape, ...]  # of the inputs


def _linen(module: Any, *inputs: Any) -> Network:
    def apply(parameters: Any, state: Any, *inputs: jax.Array) -> Any:
        return module.apply({"params": parameters, **state}, *inputs, mutable=list(state))

    state = jax.eval_shape(module.init, jax.random.key(0), *inputs)
    return Network(apply, state.pop("params"), state)


def _private(*inputs: Any) -> Network:
    return _linen(classifiers.WideResNet16(), *inputs)._replace(private=True)


def _equinox_unet(image: Any, time: Any) -> Network:
    import equinox as eqx

    from jaxconv._bench.models.equinox_unet import DiffusionUNet

    model = eqx.filter_eval_shape(DiffusionUNet, image.shape[1], time.shape[1], jax.random.key(0))
    shapes, rest = eqx.partition(model, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))

    def apply(parameters: Any, state: Any, *inputs: jax.Array) -> Any:
        rounded = jax.tree.map(lambda array: array.astype(layers.DTYPE), parameters)
        return jax.vmap(eqx.combine(rounded, rest))(*inputs), state

    return Network(apply, shapes, {})


def from_linen(module: Any, *shapes: Shape) -> Model:
    return Model(functools.partial(_linen, module), shapes)


_PHOTOS = (128, 224, 224, 3)
MODELS = {
    "diffusion-unet": from_linen(unets.DiffusionUNet(), (64, 64, 64, 3), (64, 128)),
    "diffusion-unet-equinox": Model(_equinox_unet, ((64, 3, 64, 64), (64, 128))),
    "resnet-50-group-norm": from_linen(classifiers.ResNet50(layers.GroupNorm), _PHOTOS),
    "resnet-50-batch-norm": from_linen(classifiers.ResNet50(layers.BatchNorm), _PHOTOS),
    "convnext-t": from_linen(classifiers.ConvNeXtTiny(), _PHOTOS),
    "conformer": from_linen(audio.Conformer(), (32, 1024, 512)),
    "hifi-gan": from_linen(audio.HifiGan(), (16, 32, 80)),
    "unet-3d": from_linen(unets.UNet3d(), (2, 64, 64, 64, 1)),
    "dp-sgd-wrn-16": Model(_private, ((256, 32, 32, 3),)),
}


def _initial(path: Any, like: Any) -> np.ndarray:
    """Drawn on the host: compiling an initialiser would tune XLA's convolutions in advance."""
    name, noise = jax.tree_util.keystr(path), random_array(like.shape, "float32")
    if like.ndim > 1 and "bias" not in name:
        outputs = like.shape[-1 if "kernel" in name else 0]
        return noise * np.float32(np.sqrt(outputs / like.size))
    return 0.1 * noise + any(word in name for word in ("scale", "weight", "var"))


def training_step(network: Network, ours: bool) -> Callable[..., Any]:
    def loss(parameters: Any, state: Any, target: jax.Array, *inputs: jax.Array) -> Any:
        y, state = network.apply(parameters, state, *inputs)
        return jnp.mean((y.astype(jnp.float32) - target) ** 2), state

    gradient = jax.value_and_grad(jaxconv.accelerate(loss) if ours else loss, has_aux=True)

    def clipped_gradient(parameters: Any, state: Any, *batch: jax.Array) -> Any:
        one = functools.partial(gradient, parameters, state)
        (values, _), each = jax.vmap(one)(*(array[:, None] for array in batch))
        factors = _CLIPPED_NORM / jnp.maximum(jax.vmap(optax.tree.norm)(each), _CLIPPED_NORM)
        total = jax.tree.map(lambda g: jax.vmap(jnp.multiply)(factors, g).sum(0), each)
        return (values.mean(), state), total

    def step(carried: Any, *batch: jax.Array) -> Any:
        parameters, state, moments = carried
        (value, state), gradients = (clipped_gradient if network.private else gradient)(
            parameters, state, *batch
        )
        updates, moments = _OPTIMIZER.update(gradients, moments)
        return (optax.apply_updates(parameters, updates), state, moments), value

    return jax.jit(step, donate_argnums=0)


def prepare(model: Model) -> tuple[Network, Any, list[np.ndarray]]:
    """Also returns a step's arguments, on the host."""
    inputs = [random_array(shape, "bfloat16") for shape in model.shapes]
    network = model.build(*inputs)
    y, _ = jax.eval_shape(network.apply, network.parameters, network.state, *inputs)
    moments = jax.eval_shape(_OPTIMIZER.init, network.parameters)
    carried = (
        *jax.tree.map_with_path(_initial, (network.parameters, network.state)),
        jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), moments),
    )
    return network, carried, [np.flip(random_array(y.shape, "bfloat16")).copy(), *inputs]


def _measure(model: Model, ours: bool) -> tuple[dict[str, float], np.ndarray]:
    """Also returns a multiple of the first step's gradients."""
    network, *arguments = prepare(model)
    carried, batch = jax.block_until_ready(jax.device_put(arguments, may_alias=False))
    jax.clear_caches()
    step = training_step(network, ours)
    losses = []

    def call() -> jax.Array:
        nonlocal carried
        carried, loss = step(carried, *batch)
        losses.append(loss)
        return loss

    first = clock.seconds(lambda: jax.block_until_ready(call()))
    gradients = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(carried[2][0].mu)])
    each = clock.median_seconds(call, jax.block_until_ready, _QUEUED_STEPS)
    awaited = clock.median_seconds(call, jax.block_until_ready, 1, _AWAITED_STEPS)
    memory = step.lower(carried, *batch).compile().memory_analysis()  # type: ignore[attr-defined]
    size = memory.temp_size_in_bytes + memory.argument_size_in_bytes
    figures = {
        "microseconds": 1e6 * each,
        "awaited_microseconds": 1e6 * awaited,
        "first_call_seconds": first,
        "megabytes": size / 1e6,
        "loss": float(losses[0]),
    }
    return figures, gradients.astype(np.float64)


def measure(model: Model, implementations: Collection[str]) -> dict[str, dict[str, float]]:
    """Each side gets a new process: XLA keeps what it has tuned until its process ends."""
    results, gradients = {}, {}
    for name in implementations:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            measured = process.submit(_measure, model, name == "jaxconv")
            results[name], gradients[name] = measured.result()
    if len(gradients) == 2:
        gap = np.linalg.norm(gradients["jaxconv"] - gradients["xla"])
        results["jaxconv"]["gradient_gap"] = float(gap / np.linalg.norm(gradients["xla"]))
    return results

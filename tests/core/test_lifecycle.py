"""Buffers, rematerialisation, caches, export and other platforms."""

import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.layers import LAYERS, assert_close, calls_in, check, compile_ours, grad_of, over_layers
from helpers.support import child_environment, custom_calls, lower_for_cuda, run_plain
from jax.experimental import serialize_executable
from store_programs import PROGRAMS, step_of

import jaxconv


@over_layers()
def test_donated_arguments(layer):
    def step(f):
        def run(*args):
            y, pullback = jax.vjp(f, *args)
            return y + 1, pullback(jnp.cos(y))

        return run

    with jaxconv.options(implementation="native"):
        ours = jax.jit(step(layer.ours), donate_argnums=(0, 1, 2))(*map(jnp.array, layer.args))
    assert_close(ours, run_plain(step(layer.plain), *layer.args))


@over_layers("conv", "norm")
def test_a_pullback_whose_input_was_donated_raises(layer):
    x, w, b = map(jnp.array, layer.args)
    with jaxconv.options(implementation="native"):
        y, pullback = jax.vjp(layer.ours, x, w, b)
    jax.jit(jnp.negative, donate_argnums=0)(x)
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        pullback(y)


@over_layers("transposed-relu")
def test_a_pullback_whose_output_was_donated_raises(layer):
    with jaxconv.options(implementation="native"):
        y, pullback = jax.vjp(layer.ours, *layer.args)
    dy = jax.jit(jnp.negative, donate_argnums=0)(y)
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        pullback(dy)


@over_layers("conv", "conv-silu", "transposed-relu")
@pytest.mark.parametrize(
    ("policy", "forwards"),
    [
        (jax.checkpoint_policies.dots_saveable, 2),
        (jaxconv.checkpoint_policies.dots_saveable, 1),
        (jaxconv.checkpoint_policies.convs_saveable, 1),
    ],
    ids=["jax", "dots", "convs"],
)
def test_remat_policies(policy, forwards, layer):
    transform = lambda f: grad_of(jax.checkpoint(lambda *a: jnp.sin(f(*a)), policy=policy))
    check(transform, layer)
    with jaxconv.options(implementation="native"):
        jaxpr = jax.make_jaxpr(transform(layer.ours))(*layer.args)
    assert str(jaxpr).count("jaxconv_conv_forward") == forwards


_CACHED_STEP = """
import sys, jax, jaxconv
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
from helpers.layers import LAYERS, grad_of
conv, norm = LAYERS["conv-silu"], LAYERS["norm"]
x, w, b = conv.args
mesh = jax.make_mesh((2, 2), ("d", "m"), (jax.sharding.AxisType.Auto,) * 2)
x = jax.device_put(x, jax.NamedSharding(mesh, jax.P("d")))
jax.monitoring.register_event_listener(lambda event, **_: print(event))
jaxconv.set_options(implementation="native")
layers = lambda x, w, b: norm.ours(conv.ours(x, w, b), b, b)
by_position = jax.NamedSharding(mesh, jax.P("d", "m"))
split = lambda x, w, b: layers(jax.lax.with_sharding_constraint(x, by_position), w, b)
steps = [jax.jit(grad_of(function)) for function in (layers, jaxconv.accelerate(split))]
print([step(x, w, b)[2].tolist() for step in steps])
"""


@pytest.mark.host
def test_the_compilation_cache_hits_across_processes(tmp_path):
    command = [sys.executable, "-c", _CACHED_STEP, str(tmp_path)]
    first, second = (
        subprocess.check_output(command, env=child_environment(), text=True) for _ in range(2)
    )
    assert "cache_misses" in first
    assert "cache_hits" in second and "cache_misses" not in second
    assert first[first.index("[") :] == second[second.index("[") :]


@over_layers("conv-silu", "norm")
def test_a_serialized_executable_runs(layer):
    compiled = compile_ours(grad_of(layer.ours), *layer.args)
    compiled(*layer.args)  # The calls now hold state, which is not serialized.
    restored = serialize_executable.deserialize_and_load(
        *serialize_executable.serialize(compiled), execution_devices=jax.devices()[:1]
    )
    assert len(calls_in(restored)) == 2
    assert_close(restored(*layer.args), run_plain(grad_of(layer.plain), *layer.args))


@over_layers(*(name for name in LAYERS if name != "batch-norm"))
def test_export_with_a_symbolic_batch(layer):
    x, w, b = layer.args
    (batch,) = jax.export.symbolic_shape("n")
    with jaxconv.options(implementation="native"):
        exported = jax.export.export(jax.jit(layer.ours), disabled_checks=jaxconv.export_checks())(
            jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype), w, b
        )
        restored = jax.export.deserialize(exported.serialize(vjp_order=1))
    for data in (x[:1], np.tile(x, (10, 1, 1))):
        compiled = compile_ours(grad_of(restored.call), data, w, b)
        assert len(calls_in(compiled)) == 2
        assert_close(compiled(data, w, b), run_plain(grad_of(layer.plain), data, w, b))


@pytest.mark.host
@over_layers("conv-silu", "norm")
def test_a_symbolic_length_goes_to_xla(layer):
    x, w, b = layer.args
    shape = jax.export.symbolic_shape("n, l + 2, 8")
    exported = jax.export.export(jax.jit(layer.ours))(jax.ShapeDtypeStruct(shape, x.dtype), w, b)
    assert_close(exported.call(x, w, b), run_plain(layer.plain, x, w, b))


@pytest.mark.host
@over_layers("conv-silu", "depthwise-gelu", "norm")
@pytest.mark.parametrize("platform", ["tpu", "rocm"])
def test_other_platforms_get_plain_jax(platform, layer):
    lower = lambda: (
        jax.jit(grad_of(layer.ours)).trace(*layer.args).lower(lowering_platforms=(platform,))
    )
    assert not custom_calls(lower())
    with (
        jaxconv.options(implementation="native"),
        pytest.raises(NotImplementedError, match="CUDA and the CPU only"),
    ):
        lower()


@pytest.mark.host
@over_layers("conv-silu", "norm-silu")
def test_one_export_for_several_platforms(layer):
    exported = jax.export.export(
        jax.jit(grad_of(layer.ours)),
        platforms=("cpu", "cuda", "tpu"),
        disabled_checks=jaxconv.export_checks(),
    )(*layer.args)
    assert_close(exported.call(*layer.args), run_plain(grad_of(layer.plain), *layer.args))


@pytest.mark.host
@pytest.mark.cuda_build
@over_layers("conv-silu", "depthwise-gelu", "norm")
def test_float64_on_cuda_goes_to_xla(layer):
    with jax.enable_x64():
        args = [a.astype("float64") for a in layer.args]
        assert not custom_calls(lower_for_cuda(grad_of(layer.ours), *args))
        with (
            jaxconv.options(implementation="native"),
            pytest.raises(NotImplementedError, match="float64"),
        ):
            lower_for_cuda(grad_of(layer.ours), *args)


STORED = sorted(pathlib.Path(__file__).parents[1].glob("stored/*/*.bin"))


@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_programs_exported_by_a_release_still_run(path):
    """Each is the gradient of a layer, under "native", for the CPU and CUDA."""
    layer, stored = PROGRAMS[path.stem], jax.export.deserialize(bytearray(path.read_bytes()))
    expected = run_plain(step_of(layer.plain, layer.args), *layer.args)
    assert_close(stored.call(*layer.args), expected, getattr(layer, "tolerance", 1e-4))

"""`explain` says what runs where, and why."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from helpers.accelerated import BIAS, DEPTHWISE, W, X, conv

import jaxconv
from jaxconv import accelerate, explain

pytestmark = pytest.mark.host


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Conv(16, (3, 3), name="stem")(x))
        x = nn.silu(nn.GroupNorm(2, name="norm")(x))
        x = nn.Conv(16, (7, 7), feature_group_count=16, dtype=jnp.bfloat16, name="spatial")(x)
        return (x.astype("float32") ** 2).sum()


PARAMETERS = jax.eval_shape(Net().init, jax.random.key(0), X)["params"]


def loss(trained, frozen, x):
    return Net().apply({"params": trained | frozen}, x)


@pytest.mark.cuda_build
def test_what_a_gpu_would_run():
    trained = dict(PARAMETERS)
    frozen = {"stem": trained.pop("stem")}
    records = explain(jax.jit(jax.grad(accelerate(loss))), "gpu")(trained, frozen, X)
    assert [(r.name, r.engines, r.fused, r.gradients, r.skipped) for r in records] == [
        ("Net/stem", ("implicit-gemm",), (), (), ("x", "w")),
        (
            "Net/norm",
            ("norm-registers",),
            ("prior relu", "input_bias", "silu"),
            ("scale", "bias"),
            ("x", "input_bias"),
        ),
        ("Net/spatial", ("depthwise-tensor",), ("bias",), ("x", "w", "bias"), ()),
    ]
    assert records[0].shapes == (X.shape, (3, 3, 8, 16), (4, 6, 6, 16))
    header, *lines = str(records).splitlines()
    (stem,) = (line for line in lines if line.endswith("Net/stem"))
    assert header.index("engine") == stem.index("implicit-gemm") and "4×6×6×8, 3×3×8×16" in stem


def test_fallbacks_have_reasons():
    reasons = lambda *how: [
        r.reason for r in explain(*how)(PARAMETERS, {}, X) if "xla" in r.engines
    ]
    assert ["not under accelerate" in reason for reason in reasons(loss)] == [True] * 3
    assert reasons(accelerate(loss), "cpu") == ["depthwise: takes one channel per group"]
    assert reasons(accelerate(loss), "tpu") == ["jaxconv has kernels for CUDA and the CPU only"] * 3
    (record,) = explain(accelerate(conv))(X.astype("int32"), W.astype("int32"))
    assert "got int32" in record.reason
    with jaxconv.options(implementation="xla"):
        (record,) = explain(jaxconv.group_norm)(X, num_groups=2)
    assert record.reason == "implementation='xla'"


@pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["plain", "jit", "remat"]
)
def test_equal_layers_are_told_apart(wrap):
    layer = wrap(lambda x, w: jnp.sin(conv(x, w, module=jaxconv)))
    three = lambda w: layer(layer(layer(X, DEPTHWISE), w), DEPTHWISE).sum()
    records = explain(jax.value_and_grad(three))(DEPTHWISE)
    assert [record.gradients for record in records] == [(), ("w",), ("x",)]


def test_dropped_and_summed_gradients():
    function = lambda x, w, bias: (conv(x, w, module=jaxconv, bias=bias) ** 2).sum()
    (record,) = explain(lambda *a: jax.grad(function, (0, 1))(*a)[1])(X, DEPTHWISE, BIAS)
    assert record.gradients == ("w",)
    (record,) = explain(jax.grad(function, 2))(X, DEPTHWISE, BIAS)
    assert record.gradients == ("bias",)


def test_it_leaves_an_nnx_model_alone():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Conv(8, 8, (3, 3), rngs=rngs), nnx.BatchNorm(8, rngs=rngs))
    records = explain(nnx.grad(accelerate(lambda model: model(X).sum())))(model)
    assert [(r.op, r.skipped) for r in records] == [
        ("convolution", ("x",)),
        ("batch norm", ("input_bias",)),
    ]
    assert not model.layers[1].mean[...].any()


@pytest.mark.cuda_build
def test_the_totals():
    parameters = Net().init(jax.random.key(0), X)["params"]

    def function(x):
        y = accelerate(loss)(parameters, {}, x)
        large = jax.numpy.tile(x, (16, 4, 4, 32))
        wide = conv(large, jax.numpy.ones((3, 3, 256, 256)), module=jaxconv).sum()
        return y + wide + conv(x.astype("int32"), W.astype("int32"))

    assert str(explain(function, "cuda")(X)).splitlines()[-2:] == [
        "4 convolutions: 2 on jaxconv's kernels, 1 on cuDNN, 1 on XLA",
        "1 group norm: 1 on jaxconv's kernels, 0 on XLA",
    ]


@pytest.mark.filterwarnings("ignore:This function takes a gradient")
def test_a_gradient_that_is_computed_elsewhere_is_not_skipped():
    gradient = jax.grad(lambda x, w: (conv(x, w) ** 2).sum(), (0, 1))
    assert {r.skipped for r in explain(accelerate(gradient))(X, DEPTHWISE)} == {()}
    summed = lambda bias: conv(X, DEPTHWISE, module=jaxconv, bias=bias).sum()
    (record,) = explain(jax.value_and_grad(summed))(BIAS)
    assert "bias" not in record.skipped


def test_a_large_model_fits_a_screen_with_what_is_left_first():
    def function(x, kernels):
        for index, w in enumerate(kernels):
            with jax.named_scope(f"a/very/long/path/of/modules/that/ends/in/block{index}"):
                x = jax.nn.silu(conv(conv(x[:, 1:], w), w) + BIAS)
        return conv(x.astype("int32"), W.astype("int32"))

    x = jax.ShapeDtypeStruct((4, 64, 64, 8), "float32")
    explanation = explain(accelerate(function))(x, [DEPTHWISE] * 40)
    lines = str(explanation).splitlines()
    assert len(explanation) == 81 and len(lines) <= 24 and max(map(len, lines)) <= 120
    assert lines[1].startswith("Left to XLA, because") and "int32" in lines[1]
    assert lines[4].split()[3] == "4×63×64×8," and lines[4].endswith("/block0")
    assert "more, with" in lines[-3] and "block39" in explanation.table()


def test_equal_layers_a_scans_trips_and_a_vmaps_size_are_counted():
    layer = accelerate(lambda x: jnp.sin(conv(x, DEPTHWISE)))

    def function(x):
        x = jax.lax.scan(lambda x, _: (layer(layer(x)), None), x, length=5)[0]
        return jax.vmap(layer)(jnp.stack([x] * 30))

    first, _, mapped = explanation = explain(function)(X)
    assert [(r.trips, r.mapped) for r in explanation] == [(5, 1), (5, 1), (1, 30)]
    assert mapped.microseconds == pytest.approx(6 * first.microseconds, rel=0.1)
    rows = [line.split()[:6] for line in str(explanation).splitlines()[2:4]]
    assert [row[1] for row in rows] == ["1", "10"] and rows[0][3:5] == ["30", "of"]
    assert str(explanation).splitlines()[-1].startswith("11 convolutions")


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.grad])
def test_copies_are_listed_beside_the_records(wrap):
    def function(x):
        x = conv(jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), "wrap"), DEPTHWISE, "VALID")
        x = conv(jnp.concatenate([x, x], 1), DEPTHWISE)
        x = conv(jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), DEPTHWISE, "VALID")  # It is fused.
        return jnp.sin(conv(jax.image.resize(x, (4, 36, 18, 8), "nearest"), DEPTHWISE)).sum()

    explanation = explain(wrap(accelerate(function)))(X)
    assert len(explanation) == 4 and "because it copies a layer's input" in str(explanation)
    assert [copy.op for copy in explanation.copies] == ["pad", "concatenation", "gather"]


def test_a_pad_of_nothing_is_no_copy():
    function = lambda x: conv(jnp.pad(jnp.concatenate([x, x], 1), 0), DEPTHWISE)
    assert [copy.op for copy in explain(function)(X).copies] == ["concatenation"]


@pytest.mark.parametrize("wrap", [accelerate, jax.grad, lambda f: jax.grad(accelerate(f))])
def test_a_root_whose_norm_nothing_reads_is_no_layer(wrap):
    """As in a modulated convolution that scales its result instead of its kernel."""

    def function(kernels):
        factor = jax.lax.rsqrt(jnp.square(kernels).sum((1, 2), keepdims=True) + 1e-8)
        _unread = kernels * factor
        return jnp.sin(conv(X, DEPTHWISE) * factor[:, None]).sum()

    records = explain(wrap(function))(jnp.ones((len(X), 9, 5, 8)))
    assert [record.op for record in records] == ["convolution"]


@pytest.mark.parametrize("wrap", [lambda f: f, accelerate])
def test_weight_normalisation_is_no_missed_norm(wrap):
    def standardised(w):
        return (w - w.mean((0, 1, 2))) / jnp.sqrt(w.var((0, 1, 2)) + 1e-5)

    layer = nn.WeightNorm(nn.Conv(8, (3, 3)))
    norm = nn.GroupNorm(2, use_bias=False, use_scale=False)
    function = lambda v, w: conv(norm.apply({}, layer.apply(v, X)), jax.jit(standardised)(w))
    records = explain(wrap(function))(jax.eval_shape(layer.init, jax.random.key(0), X), W)
    assert [record.op for record in records] == ["convolution", "group norm", "convolution"]


def test_nor_is_it_a_layer_where_it_runs_on_the_kernels():
    def function(w):
        w = (w - w.mean((0, 1, 2))) * jax.lax.rsqrt(w.var((0, 1, 2)) + 1e-5)
        return jnp.sin(conv(X, w)).sum()

    step = jax.grad(accelerate(function))
    with jaxconv.options(implementation="native"):
        assert "jaxconv_group_norm_backward" in jax.jit(step).lower(W).as_text()
        assert [record.op for record in explain(step)(W)] == ["convolution"]
    assert "jaxconv_group_norm_backward" in jax.jit(step).lower(W).as_text()


@pytest.mark.filterwarnings("ignore:This function takes a gradient")
@pytest.mark.parametrize("wrap", [lambda f: f, accelerate])
def test_a_written_out_gradient_counts_each_layer_once(wrap):
    totals = str(explain(wrap(jax.grad(loss)))(PARAMETERS, {}, X)).splitlines()[-3:]
    assert [total.split(":")[0] for total in totals] == [
        *("2 convolutions", "3 backward passes of convolutions", "1 group norm")
    ]


def test_a_notebook_gets_a_table_in_which_names_stay_text():
    name = "<img src=x onerror=alert&1>"
    page = explain(jax.named_call(conv, name=name))(X, W)._repr_html_()
    assert page.startswith("<table>") and "&lt;img src=x onerror=alert&amp;1&gt;" in page
    assert "<img" not in page


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"platform must be .* got 'h100'"):
        explain(abs, "h100")
    assert str(explain(abs)(X)) == "no convolutions or norms"

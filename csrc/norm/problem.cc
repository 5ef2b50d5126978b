#include "norm/engine.h"

#include <climits>
#include <numeric>

namespace jaxconv::norm {
namespace {

Prologue parse_prologue(const Call& call, const Problem& p) {
  Prologue prologue;
  const int count =
      call.coefficients("input_coefficient", p.dtype, p.batch, p.channels, prologue.coefficients);
  if (!count && !call.has_attribute("prologue_activation") &&
      !call.has_attribute("prologue_expression"))
    return prologue;
  require(p.dtype != DType::kFloat64, "a prologue does not take float64");
  static_cast<InputActivation&>(prologue) = call.input_activation(p.dtype, count, p.backward);
  return prologue;
}

}  // namespace

Problem parse_problem(const Call& call, bool backward) {
  if (backward) {
    call.expect_roles({"dy", "x", "scale", "bias", "input_bias", "residual", "y", "statistics",
                       "dskip", "coefficient", "input_coefficient"},
                      {"dx", "dscale", "dbias", "dinput_bias", "dresidual", "dcoefficient",
                       "dinput_coefficient", "workspace"});
    call.get("statistics");
  } else {
    call.expect_roles(
        {"x", "scale", "bias", "input_bias", "residual", "coefficient", "input_coefficient"},
        {"y", "statistics", "moments", "workspace"});
  }

  const Buffer& x = call.either("x", "x", greater(call.get("x").shape.size(), 2u));
  require(x.dtype != DType::kByte, "'x' must be a float array, got ", x.dtype);
  Problem p{};
  p.backward = backward;
  p.dtype = x.dtype;
  const char* y_name = backward ? "dy" : call.find("moments") && !call.find("y") ? "x" : "y";
  p.result_dtype = call.get(y_name).dtype;
  const int bytes = size_of(p.dtype) + size_of(p.result_dtype);
  require(p.result_dtype == p.dtype || bytes == 4 + 2, "'", y_name, "' cannot be ", p.result_dtype,
          " when 'x' is ", p.dtype);
  p.channels_last = call.flag("channels_last");
  p.batch = x.shape[0];
  const int64_t outer_axes =
      call.has_attribute("outer_axes") ? call.attribute<int64_t>("outer_axes") : 0;
  require(0 <= outer_axes && outer_axes < int64_t(x.shape.size()) - 1, "'x' cannot have ",
          outer_axes, " outer_axes");
  p.channels = p.channels_last ? x.shape.back() : x.shape[1 + outer_axes];
  p.positions = x.elements() / p.batch / p.channels;
  if (outer_axes) {
    require(!p.channels_last && x.elements() <= INT_MAX,
            "outer_axes needs channels_last=0, and at most ", INT_MAX, " elements");
    p.outer = int(std::accumulate(&x.shape[1], &x.shape[1 + outer_axes], 1, std::multiplies()));
    p.middle = int(p.channels), p.inner = int(p.positions / p.outer.value);
  }
  p.groups = call.attribute<int64_t>("groups");
  require(p.groups > 0 && p.channels % p.groups == 0, "groups=", p.groups, " does not divide ",
          p.channels, " channels");
  p.takes_no_mean = !call.flag("centred", true);
  p.root = call.root("");

  auto like_y = [&](const char* name) { return call.data(name, p.result_dtype, x.shape); };
  p.x = call.data("x", p.dtype, x.shape);
  p.dy = like_y("dy");
  p.y = backward ? nullptr : like_y("y");
  p.dx = call.tensor("dx", p.dtype, x.shape);
  p.dresidual = call.tensor("dresidual", p.result_dtype, x.shape);
  const Buffer* saved = call.find("statistics");
  const int width = saved && !saved->shape.empty() && saved->shape.back() == 2 ? 2 : 3;
  p.statistics = {call.data("statistics", accumulator_of(x.dtype), {p.batch, p.groups, width}),
                  width};
  p.moments = call.data("moments", accumulator_of(x.dtype), {p.batch, p.groups, 2});

  auto per_channel = [&](const char* name) {
    return call.parameter(name, x.dtype, true, p.batch, {p.channels});
  };
  p.prologue = parse_prologue(call, p);
  (p.prologue.activates() ? p.prologue.bias : p.input_bias) = per_channel("input_bias");
  p.epilogue = call.epilogue(x.dtype, call.get(y_name), p.channels);
  p.affine_weight = !p.epilogue.preactivation;
  if (p.epilogue.preactivation) std::swap(p.epilogue.residual, p.epilogue.preactivation);
  p.dskip = call.tensor("dskip", p.dtype, x.shape);
  require(!p.dskip || (p.dx && p.result_dtype == p.dtype && !p.epilogue.residual),
          "'dskip' needs 'dx' in the dtype of 'dy', and neither 'residual' nor 'y'");
  p.dscale = per_channel("dscale");
  p.dbias = per_channel("dbias");
  p.dinput_bias = per_channel("dinput_bias");
  call.coefficient_gradients("coefficient", x.dtype, p.batch, p.channels, p.dcoefficients);
  call.coefficient_gradients("input_coefficient", x.dtype, p.batch, p.channels,
                             p.dinput_coefficients);
  return p;
}

std::string reproduction(const Problem& p) {
  const Shape shape = p.channels_last ? Shape{p.batch, p.positions, p.channels}
                                      : Shape{p.batch, p.channels, p.positions};
  const char* call = p.takes_no_mean ? "rms_norm(x, p, " : "group_norm(x, p, p, ";
  std::string keywords = concat("epsilon=", p.root.epsilon);
  if (!p.takes_no_mean)
    keywords += concat(", num_groups=", p.groups, ", channel_axis=", p.channels_last ? -1 : 1);
  if (p.input_bias) keywords += ", input_bias=p";
  if (p.epilogue.residual) keywords += ", residual=x";
  if (p.result_dtype != p.dtype) keywords += concat(", dtype='", p.result_dtype, "'");
  if (p.epilogue.program.name != Activation::kNone)
    keywords += concat(", activation='", p.epilogue.program.name, "'");
  return concat("import jax, jax.numpy as jnp, jaxconv\n",  //
                "x, p = jnp.ones(", to_tuple(shape), ", '", p.dtype, "'), jnp.ones(", p.channels,
                ")\n",                                                   //
                "f = lambda x, p: jaxconv.", call, keywords, ")\n",      //
                "with jaxconv.options(implementation='native'):\n    ",  //
                p.backward ? "y, pullback = jax.vjp(f, x, p); pullback(y)\n" : "f(x, p)\n");
}

}  // namespace jaxconv::norm

#include "conv/problem.h"

#include <climits>

namespace jaxconv::conv {
namespace {

Shape join(std::initializer_list<Shape> parts) {
  Shape all;
  all.reserve(kMaxRank + 2);
  for (const Shape& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

Shape data_shape(const Geometry& g, int64_t batch, int64_t Axis::* extent, int64_t channels) {
  return g.planar ? join({{batch, channels}, g.per_axis(extent)})
                  : join({{batch}, g.per_axis(extent), {channels}});
}

Shape input_shape(const Geometry& g, int64_t batch) {
  return data_shape(g, batch, &Axis::input, g.in_channels);
}

Shape output_shape(const Geometry& g, int64_t batch) {
  return data_shape(g, batch, &Axis::output, g.out_channels);
}

Shape kernel_shape(const Geometry& g) {
  const Shape taps = g.per_axis(&Axis::kernel);
  return g.layout == KernelLayout::kOki ? join({{g.out_channels}, taps, {g.group_inputs()}})
                                        : join({taps, {g.group_inputs(), g.out_channels}});
}

void read_axes(const Call& call, const char* name, int64_t Axis::* field, int64_t least,
               Geometry& g) {
  const Shape& values = call.attribute<Shape>(name);
  bool valid = int(values.size()) == g.rank;
  for (int64_t value : values) valid &= least <= value && value <= INT_MAX;
  if (!valid) {
    fail("'", name, "' must be ", g.rank, " integers from ", least, " to ", INT_MAX, ", got ",
         to_tuple(values));
  }
  for (int i = 0; i < g.rank; ++i) g.axes[kMaxRank - g.rank + i].*field = values[i];
}

// The output side follows from the rest; the caller checks its buffers against that.
Geometry parse_geometry(const Call& call, bool transposed) {
  Geometry g{};
  g.rank = int(call.attribute<Shape>("strides").size());
  require(1 <= g.rank && g.rank <= kMaxRank, "'strides' must have 1 to 3 entries, got ", g.rank);
  read_axes(call, "strides", &Axis::stride, 1, g);
  read_axes(call, "dilations", &Axis::dilation, 1, g);
  read_axes(call, "padding_low", &Axis::pad_low, 0, g);
  read_axes(call, "padding_high", &Axis::pad_high, 0, g);

  const std::string& layout = call.attribute<std::string>("kernel_layout");
  require(layout == "oki" || layout == "kio", "unknown kernel_layout '", layout, "'");
  g.layout = layout == "oki" ? KernelLayout::kOki : KernelLayout::kKio;

  const size_t axes = g.rank + 2;
  const Shape& input =
      (transposed ? call.either("y", "dy", axes) : call.either("x", "dx", axes)).shape;
  const Shape& kernel = call.either("w", "dw", axes + 1).shape;
  const bool oki = g.layout == KernelLayout::kOki;
  g.planar = !call.flag("channels_last");
  g.in_channels = g.planar ? input[1] : input.back();
  g.out_channels = oki ? kernel[1] : kernel.back();
  g.groups = call.attribute<int64_t>("groups");
  require(g.groups > 0 && g.in_channels % g.groups == 0 && g.out_channels % g.groups == 0,
          "groups=", g.groups, " does not divide ", g.in_channels, " and ", g.out_channels,
          " channels");
  for (int i = 0; i < g.rank; ++i) {
    Axis& axis = g.axes[kMaxRank - g.rank + i];
    axis.input = input[1 + g.planar + i];
    axis.kernel = kernel[1 + oki + i];
    require(axis.kernel <= INT_MAX, "a kernel extent of ", axis.kernel, " exceeds ", INT_MAX);
    const int64_t reach = (axis.kernel - 1) * axis.dilation + 1;
    const int64_t padded = axis.pad_low + axis.input + axis.pad_high;
    require(reach <= padded, "the kernel spans ", reach, " positions of only ", padded);
    axis.output = (padded - reach) / axis.stride + 1;
  }
  return g;
}

}  // namespace

Problem parse_problem(const Call& call, bool backward) {
  Problem p{};
  p.backward = backward;
  p.transposed = call.flag("transposed");
  p.activation = parse_activation(call.attribute<std::string>("activation"));
  p.numerics = {call.flag("tf32"), call.flag("deterministic"), call.flag("autotune")};
  const char* saved = backward && p.activation == Activation::kRelu ? "y" : "preactivation";
  p.has_saved = call.find(saved);
  p.wants_dx = call.find("dx");
  p.has_residual = call.find("residual");

  if (backward) {
    call.expect_roles({{"dy", false},
                       {"x", false},
                       {"w", false},
                       {"bias", false},
                       {saved, false},
                       {"dx", true},
                       {"dw", true},
                       {"dbias", true},
                       {"workspace", true}});
  } else {
    call.expect_roles({{"x", false},
                       {"w", false},
                       {"bias", false},
                       {"residual", false},
                       {"y", true},
                       {saved, true},
                       {"workspace", true}});
  }
  const bool convolves_x = !backward || p.recomputes_activation();
  if (convolves_x || call.find("dw")) call.get("x");
  if (convolves_x || p.wants_dx) call.get("w");

  p.geometry = parse_geometry(call, p.transposed);
  const Geometry& g = p.geometry;
  const char* y_name = backward ? "dy" : "y";
  const Buffer& y = call.either(y_name, y_name, g.rank + 2);
  require(y.dtype != DType::kByte, "'", y_name, "' must be a float array, got ", y.dtype);
  p.dtype = y.dtype;
  p.batch = y.shape[0];

  Shape x_shape = input_shape(g, p.batch), y_shape = output_shape(g, p.batch);
  if (p.transposed) std::swap(x_shape, y_shape);
  p.x = call.data("x", p.dtype, x_shape);
  p.dx = call.data("dx", p.dtype, x_shape);
  p.dy = call.data("dy", p.dtype, y_shape);
  p.residual = call.data("residual", p.dtype, y_shape);
  p.saved = call.data(saved, p.dtype, y_shape);
  if (!backward) p.y = call.data("y", p.dtype, y_shape);
  p.w = call.parameter("w", p.dtype, false, p.batch, kernel_shape(g));
  p.dw = call.parameter("dw", p.dtype, false, p.batch, kernel_shape(g));
  p.bias = call.parameter("bias", p.dtype, true, p.batch, {p.y_channels()});
  p.dbias = call.parameter("dbias", p.dtype, true, p.batch, {p.y_channels()});
  const bool bare =
      !p.bias && !p.dbias && !p.has_saved && !p.has_residual && p.activation == Activation::kNone;
  require(
      !g.planar || (g.is_depthwise() && bare && g.axes[2].stride == 1),
      "channels_last=0 needs a depthwise conv with a last stride of 1, and no bias or activation");
  return p;
}

std::string reproduction(const Problem& p) {
  const Geometry& g = p.geometry;
  const std::string spatial = std::string("DHW").substr(kMaxRank - g.rank);
  const std::string data = g.planar ? "NC" + spatial : "N" + spatial + "C";
  std::string padding;
  for (int i = kMaxRank - g.rank; i < kMaxRank; ++i) {
    const Axis& a = g.axes[i];
    const int64_t reach = (a.kernel - 1) * a.dilation;
    const int64_t low = p.transposed ? reach - a.pad_low : a.pad_low;
    const int64_t high =
        p.transposed ? a.input - 1 + reach - (a.output - 1) * a.stride - low : a.pad_high;
    padding += to_tuple({low, high}) + ", ";
  }
  const Shape x = p.transposed ? output_shape(g, p.batch) : input_shape(g, p.batch);
  const Shape w =
      join({g.per_axis(&Axis::kernel), {(g.planar ? x[1] : x.back()) / g.groups, p.y_channels()}});
  const std::string strides = to_tuple(g.per_axis(&Axis::stride));
  const std::string ones = to_tuple(Shape(g.rank, 1));
  std::string keywords = concat("precision='", p.numerics.tf32 ? "default" : "highest", "'");
  if (p.bias || p.dbias) keywords += concat(", bias=jnp.ones(", p.y_channels(), ")");
  if (p.activation != Activation::kNone) keywords += concat(", activation='", p.activation, "'");
  return concat("import jax, jax.numpy as jnp, jaxconv\n",  //
                "x, w = jnp.ones(", to_tuple(x), ", '", p.dtype, "'), jnp.ones(", to_tuple(w),
                ", '", p.dtype, "')\n",  //
                "f = lambda x, w: jaxconv.conv_general_dilated(x, w, ",
                p.transposed ? ones : strides, ", [", padding, "], ", p.transposed ? strides : ones,
                ", ", to_tuple(g.per_axis(&Axis::dilation)), ", ('", data, "', '", spatial,
                "IO', '", data, "'), ", g.groups, ", ", keywords, ")\n",  //
                "with jaxconv.options(implementation='native', deterministic=",
                p.numerics.deterministic ? "True" : "False", "):\n    ",  //
                p.backward ? "y, pullback = jax.vjp(f, x, w); pullback(y)\n" : "f(x, w)\n");
}

}  // namespace jaxconv::conv

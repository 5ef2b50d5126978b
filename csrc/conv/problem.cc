#include "conv/problem.h"

#include <climits>
#include <tuple>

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

// The output side follows from the rest; the caller checks its buffers against that.
Geometry parse_geometry(const Call& call, bool transposed) {
  Geometry g = parse_steps(call);
  read_axes(call, "dilations", &Axis::dilation, 1, g);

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
    const int64_t taps = g.axes[kMaxRank - g.rank + i].kernel = kernel[1 + oki + i];
    require(taps <= INT_MAX, "a kernel extent of ", taps, " exceeds ", INT_MAX);
  }
  place_windows(g, &input[1 + g.planar]);
  return g;
}

Prologue parse_prologue(const Call& call, const Problem& p) {
  Prologue prologue{call.flag("prologue_affine")};
  const int64_t affine_rows = prologue.is_affine * Prologue::kAffineRows;
  const int64_t rows = call.find("prologue") || prologue.is_affine
                           ? call.either("prologue", "prologue", 3).shape[1]
                           : 0;
  require(affine_rows <= rows && rows <= affine_rows + kMaxCoefficients, "'prologue' cannot have ",
          rows, " rows");
  std::tie(prologue.program, prologue.slope) =
      call.activation("prologue_", p.dtype, int(rows - affine_rows), false);
  prologue.table = call.parameter("prologue", DType::kFloat32, false, p.batch,
                                  {prologue.rows(), p.geometry.in_channels});
  require(bool(prologue), "a prologue must be affine or have an activation");
  return prologue;
}

void parse_neighbours(const Call& call, const Shape& x_shape, Problem& p) {
  Neighbours &of_x = p.neighbours, &of_dx = p.dx_neighbours;
  of_x.moments = call.parameter("moments", DType::kFloat32, false, p.batch, {p.y_channels(), 3});
  if (call.has_attribute("prologue_affine")) {
    require(!p.transposed && !(p.backward && (p.epilogue || p.dbias)),
            "a prologue takes no transposed convolution, and going backward no epilogue");
    call.get("x");
    of_x.prologue = parse_prologue(call, p);
  }
  if (of_x.prologue && p.dx) {
    Prologue& prologue = of_dx.prologue = of_x.prologue;
    prologue.derivative =
        call.activation("prologue_gradient_", p.dtype, prologue.program.coefficients, true).first;
    require(prologue.derivative.name == prologue.program.name,
            "a prologue and its gradient must have one activation");
    of_dx.activated = call.tensor("activated", p.dtype, x_shape);
    of_dx.x = call.tensor("x", p.dtype, x_shape);
    of_dx.dskip = call.tensor("dskip", p.dtype, x_shape);
    of_dx.sums = call.parameter("dprologue", DType::kFloat32, false, p.batch,
                                {of_dx.prologue.summed_rows(), p.geometry.in_channels});
    require(!of_dx.sums || of_dx.sums.size, "'dprologue' needs a 'prologue'");
  }
  require(of_x.prologue || !call.find("prologue"), "'prologue' needs 'prologue_affine'");
  require(of_dx || !(call.find("dskip") || call.find("dprologue") || call.find("activated")),
          "'dskip', 'dprologue' and 'activated' need a prologue and 'dx'");
  const int64_t samples = p.w.samples_per_instance;
  require(!of_x.moments || p.epilogue.samples_sharing(samples) == samples,
          "'moments' needs an epilogue whose parameters have one instance, or those of 'w'");
  require(!of_x || (!p.geometry.planar && p.dtype != DType::kFloat64),
          "a prologue and 'moments' need channels_last=1, and take no float64");
}

}  // namespace

Problem parse_problem(const Call& call, bool backward) {
  Problem p{};
  p.backward = backward;
  p.transposed = call.flag("transposed");
  p.numerics = {call.flag("tf32"), call.flag("deterministic"), call.flag("autotune"),
                call.flag("fp8", false) ? Fp8::kAlways : Fp8::kNever};
  if (backward) {
    call.expect_roles({"dy", "x", "w", "bias", "y", "preactivation", "prologue", "dskip"},
                      {"dx", "dw", "dbias", "dprologue", "activated", "workspace"});
  } else {
    call.expect_roles({"x", "w", "offset", "scale", "bias", "residual", "prologue"},
                      {"y", "preactivation", "moments", "workspace"});
    for (const char* name : {"x", "w"}) call.get(name);
  }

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
  p.dx = call.tensor("dx", p.dtype, x_shape);
  p.dy = call.data("dy", p.dtype, y_shape);
  if (!backward) p.y = call.data("y", p.dtype, y_shape);
  p.w = call.parameter("w", p.dtype, size_of(p.dtype) == 2, p.batch, kernel_shape(g));
  p.dw = call.parameter("dw", p.dtype, size_of(p.dtype) == 2, p.batch, kernel_shape(g));
  p.epilogue = call.epilogue(p.dtype, y, p.y_channels());
  p.dbias = call.parameter("dbias", p.dtype, true, p.batch, {p.y_channels()});
  call.coefficient_gradients(p.dtype, p.batch, p.y_channels(), p.dcoefficients);
  if (p.recomputes_activation() || p.dw) call.get("x");
  if (p.recomputes_activation() || p.dx) call.get("w");
  require(!g.planar || (!p.epilogue && !p.dbias),
          "channels_last=0 takes no scale, bias, residual or activation");
  parse_neighbours(call, x_shape, p);
  return p;
}

std::string reproduction(const Problem& p) {
  const Geometry& g = p.geometry;
  const std::string spatial = std::string("DHW").substr(kMaxRank - g.rank);
  const std::string data = g.planar ? "NC" + spatial : "N" + spatial + "C";
  std::string padding;
  for (int i = kMaxRank - g.rank; i < kMaxRank; ++i) {
    const Axis& a = g.axes[i];
    const int64_t low = p.transposed ? a.reach() - a.pad_low : a.pad_low;
    const int64_t high =
        p.transposed ? a.input - 1 + a.reach() - (a.output - 1) * a.stride - low : a.pad_high;
    padding += to_tuple({low, high}) + ", ";
  }
  const Shape x = p.transposed ? output_shape(g, p.batch) : input_shape(g, p.batch);
  const Shape w =
      join({g.per_axis(&Axis::kernel), {(g.planar ? x[1] : x.back()) / g.groups, p.y_channels()}});
  const std::string strides = to_tuple(g.per_axis(&Axis::stride));
  const std::string ones = to_tuple(Shape(g.rank, 1));
  std::string keywords = concat("precision='", p.numerics.tf32 ? "default" : "highest", "'");
  if (p.epilogue.bias || p.dbias) keywords += concat(", bias=jnp.ones(", p.y_channels(), ")");
  if (p.epilogue.program.name != Activation::kNone)
    keywords += concat(", activation='", p.epilogue.program.name, "'");
  return concat("import jax, jax.numpy as jnp, jaxconv\n",  //
                "x, w = jnp.ones(", to_tuple(x), ", '", p.dtype, "'), jnp.ones(", to_tuple(w),
                ", '", p.dtype, "')\n",  //
                "f = lambda x, w: jaxconv.conv_general_dilated(x, w, ",
                p.transposed ? ones : strides, ", [", padding, "], ", p.transposed ? strides : ones,
                ", ", to_tuple(g.per_axis(&Axis::dilation)), ", ('", data, "', '", spatial,
                "IO', '", data, "'), ", g.groups, ", ", keywords, ")\n",  //
                "with jaxconv.options(implementation='native', deterministic=",
                p.numerics.deterministic ? "True" : "False",
                p.numerics.fp8 == Fp8::kAlways ? ", fp8=True" : "", "):\n    ",  //
                p.backward ? "y, pullback = jax.vjp(f, x, w); pullback(y)\n" : "f(x, w)\n");
}

}  // namespace jaxconv::conv

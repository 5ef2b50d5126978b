#include "conv/problem.h"

#include <climits>

namespace jaxconv::conv {
namespace {

constexpr int kMostRepeats = 1024;  // along an axis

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

// Of the tensor that holds the input, or else its head.
Shape stored_shape(Geometry g, int64_t batch, bool of_head) {
  int64_t& joined = g.join_axis < kMaxRank ? g.axes[g.join_axis].input : g.in_channels;
  joined = of_head ? g.head : joined - g.head;
  for (Axis& a : g.axes) a.input /= a.repeats;
  return input_shape(g, batch);
}

Shape kernel_shape(const Geometry& g) {
  Shape shape;
  for (char axis : std::string_view(kKernelLayoutNames[int(g.layout)])) {
    shape = join({shape, axis == 'o'   ? Shape{g.out_channels}
                         : axis == 'i' ? Shape{g.group_inputs()}
                                       : g.per_axis(&Axis::kernel)});
  }
  return shape;
}

void parse_kernel(const Call& call, Geometry& g) {
  const std::string& layout = call.attribute<std::string>("kernel_layout");
  g.layout = parse_kernel_layout(layout);
  const int64_t* size = &call.either("w", "dw", g.rank + 3).shape[1];
  for (char axis : layout) {
    if (axis == 'o') g.out_channels = *size;
    if (axis == 'o' || axis == 'i') ++size;
    for (int i = kMaxRank - g.rank; i < kMaxRank && axis != 'o' && axis != 'i'; ++i, ++size) {
      require(*size <= INT_MAX, "a kernel extent of ", *size, " exceeds ", INT_MAX);
      g.axes[i].kernel = *size;
    }
  }
}

void parse_padding_modes(const Call& call, bool transposed, Geometry& g) {
  if (!call.has_attribute("padding_modes")) return;
  read_axes(call, "padding_modes", &Axis::mode, kZeros, g);
  for (const Axis& a : g.axes) {
    require(a.mode <= kEdge, "unknown padding mode ", a.mode);
    const int64_t widest = greater(a.pad_low, a.pad_high);
    require(a.mode == kZeros || a.mode == kEdge || widest <= a.input - (a.mode == kReflect),
            "a padding of ", widest, " is too wide for mode ", a.mode, " on ", a.input,
            " positions");
    require(a.is_invertible() || !(transposed || call.find("dx")), "padding mode ", a.mode,
            " gives no gradient of ", a.input, " inputs from ", a.output, " outputs");
  }
}

// The output side follows from the rest; the caller checks its buffers against that.
Geometry parse_geometry(const Call& call, bool transposed) {
  Geometry g = parse_steps(call);
  read_axes(call, "dilations", &Axis::dilation, 1, g);
  const size_t axes = g.rank + 2;
  Shape input = (transposed ? call.either("y", "dy", axes) : call.either("x", "dx", axes)).shape;
  parse_kernel(call, g);
  g.planar = !call.flag("channels_last");
  if (call.find("head")) {
    const int64_t axis = call.attribute<int64_t>("join_axis");
    require(0 <= axis && axis <= g.rank, "join_axis=", axis, " is neither one of ", g.rank,
            " axes nor the channels behind them");
    g.join_axis = kMaxRank - g.rank + int(axis);
    input[1 + axis] += g.head = call.either("head", "head", axes).shape[1 + axis];
  } else if (call.has_attribute("repeats")) {
    read_axes(call, "repeats", &Axis::repeats, 1, g);
    for (const Axis& a : g.axes)
      require(a.repeats <= kMostRepeats, "'repeats' may be at most ", kMostRepeats, ", got ",
              a.repeats);
  }
  require(g.is_stored_whole() ||
              !(transposed || g.planar || call.find("dx") || call.has_attribute("prologue_affine")),
          "'head' and 'repeats' need channels_last=1, and take no prologue, 'dx' or transposed "
          "convolution");
  g.in_channels = g.planar ? input[1] : input.back();
  g.groups = call.attribute<int64_t>("groups");
  require(g.groups > 0 && g.in_channels % g.groups == 0 && g.out_channels % g.groups == 0,
          "groups=", g.groups, " does not divide ", g.in_channels, " and ", g.out_channels,
          " channels");
  require(g.groups == 1 || !g.head_channels(), "a join of channels needs groups=1, got ", g.groups);
  place_windows(g, &input[1 + g.planar]);
  parse_padding_modes(call, transposed, g);
  return g;
}

Prologue parse_prologue(const Call& call, const Problem& p, bool has_derivative) {
  const bool is_affine = call.flag("prologue_affine");
  const int64_t affine_rows = is_affine * Prologue::kAffineRows;
  const int64_t rows =
      call.find("prologue") || is_affine ? call.either("prologue", "prologue", 3).shape[1] : 0;
  require(affine_rows <= rows && rows <= affine_rows + kMaxCoefficients, "'prologue' cannot have ",
          rows, " rows");
  Prologue prologue{call.input_activation(p.dtype, int(rows - affine_rows), has_derivative),
                    is_affine};
  prologue.table = call.parameter("prologue", DType::kFloat32, false, p.batch,
                                  {prologue.rows(), p.geometry.in_channels});
  if (call.has_attribute("prologue_norm")) {
    const std::string& kind = call.attribute<std::string>("prologue_norm");
    require(is_affine && (kind == "layer" || kind == "rms"),
            "'prologue_norm' needs prologue_affine=1, and must be 'layer' or 'rms', got '", kind,
            "'");
    prologue.normalises = true, prologue.centres = kind == "layer";
    prologue.root = call.root("prologue_").as<float>();
  }
  require(bool(prologue), "a prologue must be affine or have an activation");
  return prologue;
}

KernelNorm parse_kernel_norm(const Call& call, const Problem& p) {
  if (!call.has_attribute("kernel_epsilon")) {
    require(!call.find("kernel_scale"), "'kernel_scale' needs 'kernel_epsilon'");
    return {};
  }
  require(!p.backward && !p.transposed,
          "'kernel_epsilon' takes no backward pass or transposed convolution");
  return {true, call.root("kernel_").as<float>(),
          call.parameter("kernel_scale", DType::kFloat32, false, p.w.instances, {p.y_channels()})};
}

void parse_neighbours(const Call& call, const Shape& x_shape, Problem& p) {
  Neighbours &of_x = p.neighbours, &of_dx = p.dx_neighbours;
  of_x.moments = call.parameter("moments", DType::kFloat32, false, p.batch, {p.y_channels(), 3});
  if (call.has_attribute("prologue_affine")) {
    require(!p.transposed && !(p.backward && (p.epilogue || p.dbias)),
            "a prologue takes no transposed convolution, and going backward no epilogue");
    call.get("x");
    of_x.prologue = parse_prologue(call, p, false);
  }
  if (of_x.prologue && p.dx) {
    of_dx.prologue = parse_prologue(call, p, true);
    of_dx.activated = call.tensor("activated", p.dtype, x_shape);
    of_dx.x = call.tensor("x", p.dtype, x_shape);
    of_dx.dskip = call.tensor("dskip", p.dtype, x_shape);
    of_dx.sums = call.parameter("dprologue", DType::kFloat32, false, p.batch,
                                {of_dx.prologue.summed_rows(), p.geometry.in_channels});
    require(!of_dx.sums || of_dx.sums.size, "'dprologue' needs a 'prologue'");
  }
  of_x.kernel_norm = parse_kernel_norm(call, p);
  of_x.largest = call.tensor("largest", DType::kFloat32, {p.batch});
  require(of_x.prologue || !of_x.largest, "'largest' needs a prologue");
  require(of_x.prologue || !call.find("prologue"), "'prologue' needs 'prologue_affine'");
  require(of_dx || !(call.find("dskip") || call.find("dprologue") || call.find("activated")),
          "'dskip', 'dprologue' and 'activated' need a prologue and 'dx'");
  const int64_t samples = p.w.samples_per_instance;
  require(!of_x.moments || p.epilogue.samples_sharing(samples) == samples,
          "'moments' needs an epilogue whose parameters have one instance, or those of 'w'");
  require(!of_x || (!p.geometry.planar && p.dtype != DType::kFloat64),
          "a prologue, 'moments' and 'kernel_epsilon' need channels_last=1, and take no float64");
}

}  // namespace

Problem parse_problem(const Call& call, bool backward) {
  Problem p{};
  p.backward = backward;
  p.transposed = call.flag("transposed");
  p.numerics = {call.flag("tf32"), call.flag("deterministic"), call.flag("autotune"),
                call.flag("fp8", false) ? Fp8::kAlways : Fp8::kNever};
  if (backward) {
    call.expect_roles(
        {"dy", "x", "head", "w", "bias", "y", "preactivation", "prologue", "dskip", "coefficient"},
        {"dx", "dw", "dbias", "dprologue", "activated", "dcoefficient", "workspace"});
  } else {
    call.expect_roles({"x", "w", "offset", "scale", "bias", "residual", "prologue", "largest",
                       "head", "kernel_scale", "coefficient"},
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

  Shape x_shape = stored_shape(g, p.batch, false), y_shape = output_shape(g, p.batch);
  if (p.transposed) std::swap(x_shape, y_shape);
  p.x = call.data("x", p.dtype, x_shape);
  p.head = call.data("head", p.dtype, stored_shape(g, p.batch, true));
  p.dx = call.tensor("dx", p.dtype, x_shape);
  p.dy = call.data("dy", p.dtype, y_shape);
  if (!backward) p.y = call.data("y", p.dtype, y_shape);
  p.w = call.parameter("w", p.dtype, size_of(p.dtype) == 2, p.batch, kernel_shape(g));
  p.dw = call.parameter("dw", p.dtype, size_of(p.dtype) == 2, p.batch, kernel_shape(g));
  p.epilogue = call.epilogue(p.dtype, y, p.y_channels());
  p.dbias = call.parameter("dbias", p.dtype, true, p.batch, {p.y_channels()});
  call.coefficient_gradients("coefficient", p.dtype, p.batch, p.y_channels(), p.dcoefficients);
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
  constexpr const char* kModes[] = {"zeros", "wrap", "reflect", "edge"};
  if (const int64_t mode = g.axes[kMaxRank - 1].mode)
    keywords += concat(", padding_mode='", kModes[mode], "'");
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

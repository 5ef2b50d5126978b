#include "pool/problem.h"

namespace jaxconv::pool {
namespace {

using conv::Axis;

constexpr std::string_view kReductionNames[] = {"max", "sum", "mean", "shared max"};
constexpr int kMostTaps = 256, kMostSharingTaps = 8;  // A choice is one byte.
constexpr int kMostIndices = 1 << 30;                 // The sum of two must fit 32 bits.

Shape shape_of(const Problem& p, int64_t Axis::* extent) {
  Shape shape = p.geometry.per_axis(extent);
  shape.insert(shape.begin(), p.batch);
  shape.push_back(p.geometry.in_channels);
  return shape;
}

}  // namespace

Problem parse_problem(const Call& call, bool backward) {
  backward ? call.expect_roles({"dy", "choice"}, {"dx", "workspace"})
           : call.expect_roles({"x"}, {"y", "choice", "workspace"});
  Problem p{backward};
  p.reduction =
      parse<Reduction>(kReductionNames, "reduction", call.attribute<std::string>("reduction"));
  p.factor = call.attribute<double>("factor");

  conv::Geometry& g = p.geometry = conv::parse_steps(call);
  conv::read_axes(call, "window", &Axis::kernel, 1, g);
  const char *x_name = backward ? "dx" : "x", *y_name = backward ? "dy" : "y";
  const Buffer& x = call.either(x_name, x_name, g.rank + 2);
  require(x.dtype != DType::kByte, "'", x_name, "' must be a float array, got ", x.dtype);
  p.dtype = x.dtype;
  p.batch = x.shape[0];
  g.in_channels = g.out_channels = g.groups = x.shape.back();
  conv::place_windows(g, &x.shape[1]);

  call.get(y_name);
  void* input = call.data(x_name, p.dtype, shape_of(p, &Axis::input));
  void* output = call.data(y_name, p.dtype, shape_of(p, &Axis::output));
  p.source = backward ? output : input, p.target = backward ? input : output;
  p.choice = call.data("choice", DType::kByte, shape_of(p, &Axis::output));
  if (backward && p.is_max()) call.get("choice");
  require(p.is_max() || !call.find("choice"), "only a maximum has a 'choice'");
  return p;
}

std::string refusal(const Problem& p, Platform platform) {
  if (platform == Platform::kCuda && !JAXCONV_CUDA) return "jaxconv was built without CUDA";
  if (platform == Platform::kCuda && p.dtype == DType::kFloat64)
    return "the CUDA kernels do not take float64";
  double taps = 1;
  int64_t largest = greater(p.input_vectors(), p.output_vectors());
  for (const Axis& a : p.geometry.axes) {
    taps *= a.kernel;
    largest = std::max({largest, a.stride, a.pad_low + a.input + a.pad_high});
  }
  const int most = p.reduction == Reduction::kSharedMax ? kMostSharingTaps : kMostTaps;
  if (taps > most) return concat("a window may have ", most, " taps, got ", taps);
  return largest > kMostIndices ? concat("an index may be ", kMostIndices, ", got ", largest) : "";
}

}  // namespace jaxconv::pool

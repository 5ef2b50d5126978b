#include "runtime/call.h"

#include "runtime/expression.h"

#include <algorithm>
#include <cmath>
#include <tuple>

namespace jaxconv {
namespace {

bool has_role(std::string_view name, std::string_view role) {
  constexpr std::string_view kNumbered = "coefficient";
  if (role.find(kNumbered) == role.npos) return name == role;
  return name.substr(0, name.size() - 1) == role && unsigned(name.back() - '0') < kMaxCoefficients;
}

}  // namespace

std::string to_tuple(const Shape& shape) {
  std::string text = "(";
  for (size_t i = 0; i < shape.size(); ++i) text += concat(i ? ", " : "", shape[i]);
  return text + (shape.size() == 1 ? ",)" : ")");
}

int64_t Buffer::elements() const {
  int64_t count = 1;
  for (int64_t extent : shape) count *= extent;
  return count;
}

void Call::expect_roles(Names operands, Names results) const {
  for (const Buffer& buffer : signature.buffers) {
    const Names& side = buffer.is_result ? results : operands;
    const bool known = std::any_of(side.begin(), side.end(),
                                   [&](auto role) { return has_role(buffer.name, role); });
    require(known, "unexpected ", buffer.is_result ? "result '" : "operand '", buffer.name, "'");
    require(find(buffer.name) == &buffer, "'", buffer.name, "' is given twice");
  }
}

const Buffer* Call::find(std::string_view name) const {
  for (const Buffer& buffer : signature.buffers) {
    if (buffer.name == name) return &buffer;
  }
  return nullptr;
}

const Buffer& Call::get(std::string_view name) const {
  const Buffer* buffer = find(name);
  require(buffer, "'", name, "' is missing");
  return *buffer;
}

const Buffer& Call::either(std::string_view name, std::string_view other, size_t rank) const {
  const Buffer& buffer = find(name) || !find(other) ? get(name) : get(other);
  if (buffer.shape.size() != rank || buffer.elements() == 0) {
    fail("'", buffer.name, "' must have ", rank, " axes and no empty one, got shape ",
         to_tuple(buffer.shape));
  }
  return buffer;
}

void* Call::data(std::string_view name, DType dtype, const Shape& shape) const {
  const Buffer* buffer = find(name);
  if (!buffer) return nullptr;
  if (buffer->dtype != dtype || buffer->shape != shape) {
    fail("'", name, "' must be ", dtype, to_tuple(shape), ", got ", buffer->dtype,
         to_tuple(buffer->shape));
  }
  return address(*buffer);
}

Parameter Call::parameter(std::string_view name, DType dtype, bool or_float32, int64_t batch,
                          const Shape& shape) const {
  const Buffer* buffer = find(name);
  if (!buffer) return {};
  const int64_t instances = buffer->shape.empty() ? 0 : buffer->shape[0];
  require(instances > 0 && batch % instances == 0, "'", name, "' has ", instances,
          " instances, which do not divide the batch of ", batch);
  Shape full = shape;
  full.insert(full.begin(), instances);
  if (or_float32 && buffer->dtype == DType::kFloat32) dtype = DType::kFloat32;
  return {data(name, dtype, full), dtype, instances, batch / instances,
          buffer->elements() / instances};
}

Tensor Call::tensor(std::string_view name, DType dtype, const Shape& shape) const {
  return {data(name, dtype, shape), find(name) != nullptr};
}

std::pair<Program, double> Call::activation(const std::string& prefix, DType dtype,
                                            int coefficients, bool is_backward) const {
  if (const std::string name = prefix + "expression"; has_attribute(name)) {
    require(dtype != DType::kFloat64, "'", name, "' does not take float64");
    return {parse_expression(attribute<std::string>(name), coefficients, is_backward), 0};
  }
  require(!coefficients, "coefficients need the attribute '", prefix, "expression'");
  const Activation name = parse_activation(attribute<std::string>(prefix + "activation"));
  return {{name}, name == Activation::kLeakyRelu ? attribute<double>(prefix + "slope") : 0};
}

Epilogue Call::epilogue(DType dtype, const Buffer& y, int64_t channels) const {
  auto per_channel = [&](std::string_view name) {
    return parameter(name, dtype, true, y.shape[0], {channels});
  };
  const bool reads_output = find("dy") && find("y");
  Epilogue e{per_channel("scale"), per_channel("bias"), tensor("residual", y.dtype, y.shape)};
  e.preactivation = tensor(reads_output ? "y" : "preactivation", y.dtype, y.shape);
  e.offset = per_channel("offset");
  require(!e.offset || e.scale, "'offset' needs a 'scale'");
  const int count = coefficients("coefficient", dtype, y.shape[0], channels, e.coefficients);
  std::tie(e.program, e.slope) = activation("", dtype, count, find("dy"));
  require(!reads_output ||
              (e.program.name == Activation::kRelu && !e.residual && !find("preactivation")),
          "'y' can only replace the input of a ReLU");
  return e;
}

InputActivation Call::input_activation(DType dtype, int coefficients, bool has_derivative) const {
  InputActivation found;
  std::tie(found.program, found.slope) = activation("prologue_", dtype, coefficients, false);
  if (!has_derivative) return found;
  found.derivative = activation("prologue_gradient_", dtype, coefficients, true).first;
  require(found.derivative.name == found.program.name,
          "a prologue and its gradient must have one activation");
  return found;
}

int Call::coefficients(const std::string& stem, DType dtype, int64_t batch, int64_t channels,
                       Parameter (&found)[kMaxCoefficients]) const {
  int count = 0;
  for (int i = 0; i < kMaxCoefficients; ++i) {
    if ((found[i] = parameter(stem + char('0' + i), dtype, true, batch, {channels}))) count = i + 1;
  }
  for (int i = 0; i < count; ++i) get(stem + char('0' + i));
  return count;
}

void Call::coefficient_gradients(const std::string& stem, DType dtype, int64_t batch,
                                 int64_t channels, Parameter (&gradients)[kMaxCoefficients]) const {
  for (int i = 0; i < kMaxCoefficients; ++i) {
    const std::string name = stem + char('0' + i);
    if ((gradients[i] = parameter("d" + name, dtype, true, batch, {channels}))) get(name);
  }
}

Root<double> Call::root(const std::string& prefix) const {
  const double floor = has_attribute(prefix + "floor") ? attribute<double>(prefix + "floor") : 0;
  require(floor >= 0, prefix, "floor must not be negative, got ", floor);
  return {attribute<double>(prefix + "epsilon"), floor ? 1 / std::sqrt(floor) : INFINITY};
}

bool Call::has_attribute(std::string_view name) const {
  return std::any_of(signature.attributes.begin(), signature.attributes.end(),
                     [&](const auto& entry) { return entry.first == name; });
}

Workspace Call::workspace() const {
  const Buffer* buffer = find("workspace");
  if (!buffer) return {};
  require(buffer->dtype == DType::kByte, "'workspace' must be uint8, got ", buffer->dtype);
  return {address(*buffer), buffer->elements()};
}

}  // namespace jaxconv

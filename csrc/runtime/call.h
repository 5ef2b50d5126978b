// A custom call, free of XLA's and Python's types: named buffers and named attributes.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "device/names.h"
#include "device/root.h"
#include "device/stages.h"
#include "device/workspace.h"

namespace jaxconv {

using Shape = std::vector<int64_t>;

// Formats a shape as a Python tuple.
std::string to_tuple(const Shape& shape);

struct Buffer {
  std::string name;
  DType dtype;
  Shape shape;
  bool is_result = false;

  int64_t elements() const;
  int64_t bytes() const { return elements() * size_of(dtype); }
};

using Names = std::initializer_list<std::string_view>;
using Attribute = std::variant<int64_t, double, std::string, Shape>;

// What all executions of a call have in common.
struct Signature {
  std::vector<Buffer> buffers;  // of one shard
  std::vector<std::pair<std::string, Attribute>> attributes;
  int64_t shards = 1;
};

struct Call {
  const Signature& signature;
  std::vector<void*> addresses = {};  // of the buffers; none while it is planned

  // `buffer` is one of the signature's.
  void* address(const Buffer& buffer) const {
    return addresses.empty() ? nullptr : addresses[&buffer - signature.buffers.data()];
  }

  // Checks that no buffer is unknown, repeated, or on the wrong side of the call. A name that ends
  // in "coefficient" stands for those of an expression, with their numbers.
  void expect_roles(Names operands, Names results) const;

  const Buffer* find(std::string_view name) const;
  const Buffer& get(std::string_view name) const;
  // The first of two buffers that the call has, checked to have `rank` axes and no empty one.
  const Buffer& either(std::string_view name, std::string_view other, size_t rank) const;

  // A buffer's address after checking its type, or null if the call has no such buffer.
  void* data(std::string_view name, DType dtype, const Shape& shape) const;
  // A parameter with instances of `shape`, in `dtype` or, if `or_float32`, in float32.
  Parameter parameter(std::string_view name, DType dtype, bool or_float32, int64_t batch,
                      const Shape& shape) const;
  Tensor tensor(std::string_view name, DType dtype, const Shape& shape) const;
  Workspace workspace() const;

  // From the attributes `expression`, or `activation` and `slope`, whose names follow `prefix`.
  std::pair<Program, double> activation(const std::string& prefix, DType dtype, int coefficients,
                                        bool is_backward) const;
  // Of a core whose input has `dtype`. `expect_roles` refuses the stages that an op lacks.
  Epilogue epilogue(DType dtype, const Buffer& y, int64_t channels) const;
  // From the attributes that begin with `prologue_`.
  InputActivation input_activation(DType dtype, int coefficients, bool has_derivative) const;
  // The buffers whose names are `stem` and a number. It returns how many there are.
  int coefficients(const std::string& stem, DType dtype, int64_t batch, int64_t channels,
                   Parameter (&found)[kMaxCoefficients]) const;
  void coefficient_gradients(const std::string& stem, DType dtype, int64_t batch, int64_t channels,
                             Parameter (&gradients)[kMaxCoefficients]) const;

  // From the attributes `epsilon` and `floor`, whose names follow `prefix`.
  Root<double> root(const std::string& prefix) const;

  bool has_attribute(std::string_view name) const;

  template <class T>
  const T& attribute(std::string_view name) const {
    for (const auto& [key, value] : signature.attributes) {
      if (key != name) continue;
      require(std::holds_alternative<T>(value), "attribute '", name, "' has the wrong type");
      return std::get<T>(value);
    }
    fail("attribute '", name, "' is missing");
  }

  bool flag(std::string_view name) const { return attribute<int64_t>(name) != 0; }
  // For one that the programs of earlier releases lack.
  bool flag(std::string_view name, bool otherwise) const {
    return has_attribute(name) ? flag(name) : otherwise;
  }
};

}  // namespace jaxconv

// The only file that knows XLA's types.
//
// The attributes `operands` and `results` name a call's buffers in order. Unless `shard_axis` is 0,
// every buffer has a leading axis along which XLA may partition the call. Shards are independent
// problems.
#include "common/ffi.h"

#include <cstdlib>
#include <cstring>

#include "common/cpu/pages.h"
#include "common/cuda/services.h"
#include "conv/handlers.h"
#include "norm/handlers.h"
#include "xla/ffi/api/ffi.h"

namespace jaxconv {
namespace {

namespace ffi = xla::ffi;

DType to_dtype(ffi::DataType type, std::string_view name) {
  switch (type) {
    case ffi::F16: return DType::kFloat16;
    case ffi::BF16: return DType::kBFloat16;
    case ffi::F32: return DType::kFloat32;
    case ffi::F64: return DType::kFloat64;
    case ffi::U8: return DType::kByte;
    default: fail("'", name, "' has the unsupported dtype ", type);
  }
}

Attribute to_attribute(const ffi::Dictionary& attributes, std::string_view name) {
  if (attributes.contains<int64_t>(name)) return *attributes.get<int64_t>(name);
  if (attributes.contains<double>(name)) return *attributes.get<double>(name);
  if (attributes.contains<std::string_view>(name)) {
    return std::string(*attributes.get<std::string_view>(name));
  }
  auto values = attributes.get<ffi::Span<const int64_t>>(name);
  require(values.has_value(), "attribute '", name, "' has an unsupported type");
  return Shape(values->begin(), values->end());
}

// A call's first shard, and the number of shards.
struct ShardedCall {
  Call call;
  int64_t shards = -1;
  bool has_shard_axis = true;

  void add_buffers(const char* attribute, bool is_result, const std::vector<ffi::AnyBuffer>& all) {
    std::istringstream names(call.attribute<std::string>(attribute));
    std::string name;
    for (const ffi::AnyBuffer& buffer : all) {
      require(bool(names >> name), "'", attribute, "' names fewer than ", all.size(), " buffers");
      const auto dims = buffer.dimensions();
      require(!has_shard_axis || (dims.size() > 0 && (shards < 0 || dims[0] == shards)), "'", name,
              "' lacks the common leading shard axis");
      shards = has_shard_axis ? dims[0] : 1;
      call.buffers.push_back({name, to_dtype(buffer.element_type(), name),
                              Shape(dims.begin() + has_shard_axis, dims.end()), is_result,
                              buffer.untyped_data()});
    }
    require(!(names >> name), "'", attribute, "' names more than ", all.size(), " buffers");
  }

  // Shards run one after the other, so they all use the first one's workspace.
  void next_shard() {
    for (Buffer& buffer : call.buffers) {
      if (!buffer.data || buffer.name == "workspace") continue;
      buffer.data = static_cast<char*>(buffer.data) + buffer.elements() * size_of(buffer.dtype);
    }
  }
};

ShardedCall decode(ffi::RemainingArgs args, ffi::RemainingRets rets, ffi::Dictionary attributes) {
  ShardedCall sharded;
  for (std::string_view name : attributes) {
    sharded.call.attributes.emplace_back(name, to_attribute(attributes, name));
  }
  if (attributes.contains("shard_axis")) sharded.has_shard_axis = sharded.call.flag("shard_axis");
  std::vector<ffi::AnyBuffer> operands, results;
  for (size_t i = 0; i < args.size(); ++i) operands.push_back(*args.get<ffi::AnyBuffer>(i));
  for (size_t i = 0; i < rets.size(); ++i) results.push_back(**rets.get<ffi::AnyBuffer>(i));
  sharded.add_buffers("operands", false, operands);
  sharded.add_buffers("results", true, results);
  return sharded;
}

// With JAXCONV_POISON set, results and workspace start as NaN, so that what is never written shows.
void poison_if_asked(const Call& call, const Context& context) {
  static const bool asked = getenv("JAXCONV_POISON");
  if (!asked) return;
  for (const Buffer& buffer : call.buffers) {
    const int64_t bytes = buffer.elements() * size_of(buffer.dtype);
    if (!buffer.is_result || !bytes) continue;
    if (context.platform == Platform::kCuda)
      cuda::fill(buffer.data, 0xff, bytes, context);
    else
      std::memset(buffer.data, 0xff, bytes);
  }
}

// No exception may cross the FFI.
ffi::Error invoke(const Target& target, bool execute, const Context& context,
                  ffi::RemainingArgs args, ffi::RemainingRets rets, ffi::Dictionary attributes) {
  try {
    ShardedCall sharded = decode(args, rets, attributes);
    if (context.platform == Platform::kCpu) {
      for (const Buffer& buffer : sharded.call.buffers) {
        if (buffer.is_result)
          cpu::prefer_huge_pages(buffer.data,
                                 sharded.shards * buffer.elements() * size_of(buffer.dtype));
      }
    }
    if (execute) {
      for (int64_t i = 0; i < sharded.shards; ++i, sharded.next_shard()) {
        poison_if_asked(sharded.call, context);
        target.run(sharded.call, context);
      }
    } else if (target.prepare) {
      target.prepare(sharded.call, context);
    }
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal(concat(target.name, ": ", error.what()));
  }
}

template <const Target& kTarget, ffi::ExecutionStage kStage, ffi::Traits... kTraits>
XLA_FFI_Error* cuda_handler(XLA_FFI_CallFrame* frame) {
  static auto* handler =
      ffi::Ffi::Bind<kStage>()
          .template Ctx<ffi::PlatformStream<void*>>()
          .RemainingArgs()
          .RemainingRets()
          .Attrs()
          .To(
              [](void* stream, auto args, auto rets, auto attributes) -> ffi::Error {
                return invoke(kTarget, kStage == ffi::ExecutionStage::kExecute,
                              {Platform::kCuda, stream}, args, rets, attributes);
              },
              {kTraits...})
          .release();
  return handler->Call(frame);
}

template <const Target& kTarget>
XLA_FFI_Error* cpu_handler(XLA_FFI_CallFrame* frame) {
  static auto* handler =
      ffi::Ffi::Bind()
          .Ctx<ffi::ThreadPool>()
          .RemainingArgs()
          .RemainingRets()
          .Attrs()
          .To([](ffi::ThreadPool pool, auto args, auto rets, auto attributes) -> ffi::Error {
            const Context context{
                Platform::kCpu, nullptr, int(greater(pool.num_threads(), 1)),
                [&](std::function<void()> task) { pool.Schedule(std::move(task)); }};
            return invoke(kTarget, true, context, args, rets, attributes);
          })
          .release();
  return handler->Call(frame);
}

template <const Target& kTarget, ffi::Traits... kTraits>
Handlers handlers_of(const char* suffix = "") {
  return {
      concat(kTarget.name, suffix), &kTarget,
      reinterpret_cast<void*>(cuda_handler<kTarget, ffi::ExecutionStage::kInitialize, kTraits...>),
      reinterpret_cast<void*>(cuda_handler<kTarget, ffi::ExecutionStage::kExecute, kTraits...>),
      reinterpret_cast<void*>(cpu_handler<kTarget>)};
}

}  // namespace

const std::vector<Handlers>& all_handlers() {
  constexpr ffi::Traits kCaptured = ffi::Traits::kCmdBufferCompatible;
  static const std::vector<Handlers> all = {
      handlers_of<conv::kForward, kCaptured>(),   handlers_of<conv::kBackward, kCaptured>(),
      handlers_of<conv::kForward>("_uncaptured"), handlers_of<conv::kBackward>("_uncaptured"),
      handlers_of<norm::kForward, kCaptured>(),   handlers_of<norm::kBackward, kCaptured>()};
  return all;
}

std::pair<int, int> ffi_version() { return {XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR}; }

}  // namespace jaxconv

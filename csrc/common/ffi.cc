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

Attribute to_attribute(const ffi::Dictionary& attributes, ffi::Dictionary::Iterator one) {
  // By name: jaxlib 0.10's `get` with an iterator converts every value to size_t.
  if (attributes.isa<int64_t>(one)) return *attributes.get<int64_t>(*one);
  if (attributes.isa<double>(one)) return *attributes.get<double>(*one);
  if (attributes.isa<std::string_view>(one)) {
    return std::string(*attributes.get<std::string_view>(*one));
  }
  auto values = attributes.get<ffi::Span<const int64_t>>(*one);
  require(values.has_value(), "attribute '", *one, "' has an unsupported type");
  return Shape(values->begin(), values->end());
}

// Removes the first word of `text`, and returns it. It is empty if there is none.
std::string_view take_word(std::string_view& text) {
  text.remove_prefix(lesser(text.find_first_not_of(' '), text.size()));
  const std::string_view word = text.substr(0, text.find(' '));
  text.remove_prefix(word.size());
  return word;
}

// A call's first shard, and the number of shards.
struct ShardedCall {
  Call call;
  int64_t shards = -1;
  bool has_shard_axis = true;

  template <class BufferAt>
  void add_buffers(const char* attribute, bool is_result, size_t count, BufferAt buffer_at) {
    std::string_view names = call.attribute<std::string>(attribute);
    for (size_t i = 0; i < count; ++i) {
      const ffi::AnyBuffer buffer = buffer_at(i);
      const std::string name(take_word(names));
      require(!name.empty(), "'", attribute, "' names fewer than ", count, " buffers");
      const auto dims = buffer.dimensions();
      require(!has_shard_axis || (dims.size() > 0 && (shards < 0 || dims[0] == shards)), "'", name,
              "' lacks the common leading shard axis");
      shards = has_shard_axis ? dims[0] : 1;
      call.buffers.push_back({name, to_dtype(buffer.element_type(), name),
                              Shape(dims.begin() + has_shard_axis, dims.end()), is_result,
                              buffer.untyped_data()});
    }
    require(take_word(names).empty(), "'", attribute, "' names more than ", count, " buffers");
  }

  // Shards run one after the other, so they all use the first one's workspace.
  void next_shard() {
    for (Buffer& buffer : call.buffers) {
      if (!buffer.data || buffer.name == "workspace") continue;
      buffer.data = static_cast<char*>(buffer.data) + buffer.elements() * size_of(buffer.dtype);
    }
  }
};

// A step waits for all of its convolutions to be decoded before its first kernel starts.
ShardedCall decode(ffi::RemainingArgs args, ffi::RemainingRets rets, ffi::Dictionary attributes) {
  ShardedCall sharded;
  sharded.call.attributes.reserve(attributes.size());
  sharded.call.buffers.reserve(args.size() + rets.size());
  for (auto one = attributes.begin(); one != attributes.end(); ++one) {
    sharded.call.attributes.emplace_back(*one, to_attribute(attributes, one));
  }
  if (attributes.contains("shard_axis")) sharded.has_shard_axis = sharded.call.flag("shard_axis");
  sharded.add_buffers("operands", false, args.size(),
                      [&](size_t i) { return *args.get<ffi::AnyBuffer>(i); });
  sharded.add_buffers("results", true, rets.size(),
                      [&](size_t i) { return **rets.get<ffi::AnyBuffer>(i); });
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
    } else {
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

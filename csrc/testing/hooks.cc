#include "testing/hooks.h"

#include <atomic>
#include <cstdlib>
#include <random>

#include "runtime/boundary.h"
#include "runtime/memory.h"

namespace jaxconv::testing {
namespace {

constexpr int kMostElementsOff = 17, kSlackBytes = kMostElementsOff * sizeof(double);

std::atomic<unsigned> displacement_seed = 0;

}  // namespace

void poison_if_asked(const Call& call, const Context& context) {
  static const bool asked = getenv("JAXCONV_POISON");
  if (!asked) return;
  for (const Buffer& buffer : call.signature.buffers) {
    if (buffer.is_result && buffer.bytes())
      fill(call.address(buffer), 0xff, buffer.bytes(), context);
  }
}

void displace_buffers(unsigned seed) { displacement_seed = seed; }

// Each buffer has a room, in which it starts a few elements in. A result may move in with an
// operand instead.
bool run_displaced(const Target& target, const Call& call, const Context& context) {
  if (!displacement_seed) return false;
  std::mt19937 random(displacement_seed);
  const auto& buffers = call.signature.buffers;
  auto bytes = [&](size_t i) { return call.signature.shards * buffers[i].bytes(); };
  auto moves = [&](size_t i) { return buffers[i].name != "workspace"; };
  int64_t room_bytes = 0;
  for (size_t i = 0; i < buffers.size(); ++i) room_bytes = greater(room_bytes, moves(i) * bytes(i));
  room_bytes = round_up(room_bytes + kSlackBytes, kWorkspaceAlignment);
  const Loan rooms(-1, buffers.size() * room_bytes, context);

  Call moved = call;
  std::vector<size_t> operands;  // that have their room to themselves
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (!moves(i)) continue;
    size_t room = i;
    if (!buffers[i].is_result) {
      operands.insert(operands.begin() + random() % (operands.size() + 1), i);
    } else if (!operands.empty() && random() % 2) {
      room = operands.back();
      operands.pop_back();
    }
    const int64_t elements_off = random() % 3 ? random() % kMostElementsOff : 0;
    moved.addresses[i] =
        rooms.data() + room * room_bytes + elements_off * size_of(buffers[i].dtype);
    if (!buffers[i].is_result) copy(moved.addresses[i], call.addresses[i], bytes(i), context);
  }
  run_on_views(target, moved, context);
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (moves(i) && buffers[i].is_result)
      copy(call.addresses[i], moved.addresses[i], bytes(i), context);
  }
  return true;
}

}  // namespace jaxconv::testing

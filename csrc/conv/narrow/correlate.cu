// gradient[channel, unit] = sum over pixels of target[pixel, channel] * source[window + unit].
//
// A block owns a piece of one instance's gradient, in registers, and walks over that instance's
// tiles, fetching the next while it multiplies one. So a per-example gradient is no special case.
// A warp owns one band and a run of units. If there are too few pieces to fill the GPU, several
// blocks share each one's tiles, and a second kernel adds up their sums in a fixed order.
// Groups, thin layers and per-example gradients are bound by memory, the rest by the tensor cores.
#include "conv/narrow/correlate.h"

#include "common/cuda/partial_sums.h"
#include "conv/narrow/staging.cuh"

namespace jaxconv::conv::narrow {
namespace {

constexpr int kQuad = 4;  // elements of the gradient that a thread stores at once

template <class T, int kRows, int kColumns>
class Correlator {
 public:
  __device__ __forceinline__ explicit Correlator(const Correlate& c)
      : c_(c), t_(c.tiling), lane_(threadIdx.x % kWarp) {
    const Bands& b = t_.bands;
    const int warp = cuda::warp_index();
    int rest = blockIdx.x / c.pieces;
    first_unit_ = (blockIdx.x % c.pieces * c.runs + warp % c.runs) * kColumns;
    band_ = warp / c.runs % b.per_slab, split_ = warp / c.runs / b.per_slab;
    slice_ = b.slices.take(rest), slab_ = b.slabs.take(rest), row_ = rest;
#pragma unroll
    for (int j = 0; j < kUnitOffsets; ++j)
      units_[j] = unit_offset(first_unit_ + (kIsFloat ? j : 2 * j + lane_ / kStep));
  }

  __device__ __forceinline__ void run() {
    int* windows = reinterpret_cast<int*>(cuda::dynamic_shared_memory());
    for (int pixel = threadIdx.x; pixel < t_.target.pixels; pixel += blockDim.x)
      windows[pixel] = t_.window_offset(pixel);

    const int tiles = t_.tiles_per_instance(), end = (row_ / c_.parts + 1) * tiles;
    const int first = end - tiles + row_ % c_.parts;
    char* buffers = cuda::dynamic_shared_memory() + c_.table_bytes;
    // The first round only fetches.
    for (int next = first, buffer = c_.buffer_bytes; next - c_.parts < end; next += c_.parts) {
      const char* shared = buffers + buffer;
      buffer = c_.buffer_bytes - buffer;
      cuda::wait_for_copies<0>();
      __syncthreads();
      // Two warps share a scheduler. While one fetches, the other keeps the tensor core busy.
      const bool fetches_late = c_.staggers && cuda::warp_index() >= kMaxWarps / 2;
      const int pixels = next == first ? 0 : t_.target.pixels;
      int pixel = split_ * kStep;
#pragma unroll 1
      for (int part = 0; part < 2; ++part) {
        if (part == fetches_late && next < end) fetch(TileIndex(t_, next), buffers + buffer);
        multiply(shared, windows, pixel, part ? pixels : pixels / 4);
      }
    }
#pragma unroll
    for (int m = 0; m < kRows; ++m) leave(m);
  }

 private:
  static constexpr bool kIsFloat = sizeof(T) == 4;
  // With ldmatrix, each half of a warp names the rows of one unit.
  static constexpr int kUnitOffsets = kIsFloat ? kColumns : (kColumns + 1) / 2;
  static constexpr int kExitPitch = exit_pitch({kRows, kColumns});

  static __device__ __forceinline__ int chunk_of(int channel) {
    return channel / (kChunkBytes / sizeof(T));
  }

  // Units past the last are computed like the first, and dropped.
  __device__ __forceinline__ int unit_offset(int unit) const {
    if (unit >= c_.units()) unit = 0;
    const int channel = band_ * t_.bands.source_step + c_.slice_units.take(unit) * kUnit;
    int offset = chunk_of(channel) * t_.source.chunk_pitch;
#pragma unroll
    for (int i = kMaxRank - 1; i >= 0; --i)
      offset += c_.kernel_extent[i].take(unit) * c_.dilation[i] * t_.source.pitch(1 + i);
    return offset;
  }

  __device__ __forceinline__ void fetch(const TileIndex& tile, char* shared) const {
    fetch_box<T>(t_.source, c_.source, tile, t_.source_channels(slab_, slice_), shared);
    fetch_box<T>(t_.target, c_.target, tile, t_.target_channels(slab_), shared + t_.source.bytes);
    cuda::commit_copies();
  }

  // Advances `pixel` in steps, up to `end`.
  __device__ __forceinline__ void multiply(const char* shared, const int* windows, int& pixel,
                                           int end) {
    const Box& box = t_.target;
    const char* targets =
        shared + t_.source.bytes + chunk_of(band_ * t_.bands.target_step) * box.chunk_pitch;
    int window = pixel < end ? windows[pixel + lane_ % kStep] : 0;
#pragma unroll 1
    while (pixel < end) {
      const char *step = targets + pixel * box.pixel_pitch, *sources = shared + window;
      const int* step_windows = windows + pixel;
      pixel += c_.splits * kStep;
      if constexpr (kIsFloat) {
        for (int half = 0; half < kStep; half += kStep / 2)
          multiply_floats(shared, step_windows + half, step + half * box.pixel_pitch);
      } else {
        if (pixel < end) window = windows[pixel + lane_ % kStep];
        multiply_halves(sources, step);
      }
    }
  }

  // One step. `sources` is the window of pixel lane % 16.
  __device__ __forceinline__ void multiply_halves(const char* sources, const char* targets) {
    const Box& box = t_.target;
    targets += (lane_ / 16 * 8 + lane_ % 8) * box.pixel_pitch + lane_ / 8 % 2 * box.chunk_pitch;
    uint4 rows[kRows];
#pragma unroll
    for (int m = 0; m < kRows; ++m)
      rows[m] = cuda::load_transposed_matrix(targets + 2 * m * box.chunk_pitch);
#pragma unroll
    for (int n = 0; n < kColumns; n += 2) {
      const uint4 two = cuda::load_transposed_matrix(sources + units_[n / 2]);
#pragma unroll
      for (int m = 0; m < kRows; ++m) {
        sums_[m][n] = cuda::multiply_add<T>(rows[m], {two.x, two.y}, sums_[m][n]);
        if (n + 1 < kColumns)
          sums_[m][n + 1] = cuda::multiply_add<T>(rows[m], {two.z, two.w}, sums_[m][n + 1]);
      }
    }
  }

  // Half a step. ldmatrix cannot transpose 32-bit values, so each lane loads its own: channel
  // lane / 4 of each unit, in two neighbouring pixels.
  __device__ __forceinline__ void multiply_floats(const char* sources, const int* windows,
                                                  const char* targets) {
    auto channel_in = [&](const Box& box) {
      return lane_ / 16 * box.chunk_pitch + lane_ / 4 % 4 * 4;
    };
    auto load = [](const char* from) {
      return cuda::to_tf32(*reinterpret_cast<const float*>(from));
    };
    const Box& box = t_.target;
    const int pixel = lane_ % 4 * 2;
    targets += pixel * box.pixel_pitch + channel_in(box);
    uint4 rows[kRows];
#pragma unroll
    for (int m = 0; m < kRows; ++m) {
      const char *upper = targets + 4 * m * box.chunk_pitch, *lower = upper + 2 * box.chunk_pitch;
      rows[m] = {load(upper), load(lower), load(upper + box.pixel_pitch),
                 load(lower + box.pixel_pitch)};
    }
    const char* even = sources + windows[pixel] + channel_in(t_.source);
    const char* odd = sources + windows[pixel + 1] + channel_in(t_.source);
#pragma unroll
    for (int n = 0; n < kColumns; ++n) {
      const uint2 unit{load(even + units_[n]), load(odd + units_[n])};
#pragma unroll
      for (int m = 0; m < kRows; ++m)
        sums_[m][n] = cuda::multiply_add<float>(rows[m], unit, sums_[m][n]);
    }
  }

  // The splits add up their sums of row `m` of matrices, and store them.
  __device__ __forceinline__ void leave(int m) const {
    constexpr int kWarpFloats = kStep * kExitPitch, kQuads = kColumns * kUnit / kQuad;
    float* mine =
        reinterpret_cast<float*>(cuda::dynamic_shared_memory()) + threadIdx.x / kWarp * kWarpFloats;
    __syncthreads();
#pragma unroll
    for (int n = 0; n < kColumns; ++n) {
      float* to = mine + lane_ / 4 * kExitPitch + n * kUnit + lane_ % 4 * 2;
      *reinterpret_cast<float2*>(to) = {sums_[m][n].x, sums_[m][n].y};
      *reinterpret_cast<float2*>(to + kWarpFloats / 2) = {sums_[m][n].z, sums_[m][n].w};
    }
    __syncthreads();
    const int split_pitch = c_.runs * t_.bands.per_slab * kWarpFloats;
#pragma unroll 1
    for (int i = split_ * kWarp + lane_; i < kStep * kQuads; i += c_.splits * kWarp) {
      const float* from =
          mine - split_ * split_pitch + i / kQuads * kExitPitch + i % kQuads * kQuad;
      cuda::Floats<kQuad> quad = cuda::load<kQuad>(from);
#pragma unroll 1
      for (int split = 1; split < c_.splits; ++split)
        quad += cuda::load<kQuad>(from + split * split_pitch);
      store(m * kStep + i / kQuads, i % kQuads * kQuad, quad);
    }
  }

  // Drops what pads a band or a slice, and the products of one merged group with another.
  __device__ __forceinline__ void store(int row, int column,
                                        const cuda::Floats<kQuad>& quad) const {
    const Bands& b = t_.bands;
    const Span targets = t_.target_channels(slab_);
    const int target = targets.first + band_ * b.target_step + row;
    int tap = first_unit_ + column / kUnit;
    int channel = slice_ * b.slice + c_.slice_units.take(tap) * kUnit + column % kUnit;
    if (row >= b.target_step || target >= targets.end || tap >= c_.taps) return;
    if (b.sources != t_.group_sources) channel -= row & -t_.group_sources;
    const int64_t at = row_ * c_.sums.size + (target * c_.taps + tap) * t_.group_sources + channel;
    if (t_.group_sources % kQuad) {
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        if (unsigned(channel + i) < t_.group_sources) cuda::store_element(c_.sums, at + i, quad[i]);
      }
    } else if (unsigned(channel) < t_.group_sources) {
      if (c_.sums.dtype == DType::kFloat32)
        cuda::store(static_cast<float*>(c_.sums.data) + at, quad);
      else
        cuda::store(static_cast<T*>(c_.sums.data) + at, quad);
    }
  }

  const Correlate& c_;
  const Tiling& t_;
  const int lane_;
  int row_, slab_, slice_;  // the block's; a row is one part of one instance
  int split_, band_, first_unit_;
  int units_[kUnitOffsets];
  float4 sums_[kRows][kColumns] = {};
};

template <class T, int kRows, int kColumns>
__global__ void __launch_bounds__(kMaxWarps* kWarp, (WarpTile{kRows, kColumns}.blocks()))
    correlate(const __grid_constant__ Correlate c) {
  Correlator<T, kRows, kColumns>(c).run();
}

}  // namespace

void run(Correlate c, const Tensors& tensors, Workspace workspace, const Context& context) {
  const Parameter gradient{tensors.kernel, c.dtype, c.instances, 1, c.kernel_size()};
  const int64_t rows = int64_t(c.instances) * c.parts;
  float* partial = c.parts > 1 ? workspace.take<float>(rows * gradient.size) : nullptr;
  c.source = tensors.input, c.target = tensors.output;
  c.sums = partial ? Parameter{partial, DType::kFloat32, rows, 1, gradient.size} : gradient;
  cuda::with_dtype(c.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    constexpr int kTiles = sizeof(T) == 4 ? kFloatTiles : std::size(kCorrelateTiles);
    with_index<0, kTiles>(c.warp_tile, [&](auto index) {
      constexpr WarpTile kTile = kCorrelateTiles[decltype(index)::value];
      cuda::launch(correlate<T, kTile.rows, kTile.columns>,
                   {c.blocks(), c.warps() * kWarp, c.shared_bytes}, context, c);
    });
  });
  if (partial) cuda::finish_sums({{partial, rows, gradient}}, context);
}

}  // namespace jaxconv::conv::narrow

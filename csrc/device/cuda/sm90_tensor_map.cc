#include "device/cuda/sm90_tensor_map.h"

#include "device/cuda/driver.h"

namespace jaxconv::cuda {

TensorMap map_tensor(const void* data, DType dtype, const std::array<MapAxis, kMapAxes>& axes) {
  cuuint64_t extents[kMapAxes], pitches[kMapAxes], pitch = size_of(dtype);
  cuuint32_t spans[kMapAxes], scales[kMapAxes];
  for (int i = 0; i < kMapAxes; ++i) {
    const MapAxis& axis = axes[kMapAxes - 1 - i];
    extents[i] = axis.extent, spans[i] = axis.size * axis.scale, scales[i] = axis.scale;
    pitches[i] = pitch *= axis.extent;
  }
  const int row_bytes = axes.back().size * size_of(dtype);
  const CUtensorMapSwizzle swizzle = row_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                     : row_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                                       : CU_TENSOR_MAP_SWIZZLE_NONE;
  static_assert(sizeof(TensorMap) == sizeof(CUtensorMap));
  TensorMap map;
  JAXCONV_DRIVER(
      cuTensorMapEncodeTiled, reinterpret_cast<CUtensorMap*>(&map),
      size_of(dtype) == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32,
      kMapAxes, const_cast<void*>(data), extents, pitches, spans, scales,
      CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

}  // namespace jaxconv::cuda

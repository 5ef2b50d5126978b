cmake_minimum_required(VERSION 3.26)
project(jaxconv LANGUAGES CXX)

string(COMPARE EQUAL "${CMAKE_SYSTEM_NAME}" Linux on_linux)
option(JAXCONV_CUDA "Build the CUDA kernels and the cuDNN engine" ${on_linux})
set(JAXCONV_CUDA_ARCHITECTURES "80;90" CACHE STRING
    "GPUs to compile machine code for. All others from sm_80 up run the embedded PTX")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# Ninja's two jobs beyond the cores only make these large compilations slower.
cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
set_property(GLOBAL PROPERTY JOB_POOLS compile=${cores})
set(CMAKE_JOB_POOL_COMPILE compile)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS Development.SABIModule)
include(cmake/PythonPackages.cmake)
find_in_python_packages(nanobind_ROOT nanobind/cmake nanobind)
find_in_python_packages(xla_include jaxlib/include jaxlib)
find_package(nanobind CONFIG REQUIRED)

option(JAXCONV_SANITIZE "Build the C++ code with AddressSanitizer and UBSan" OFF)
if(JAXCONV_SANITIZE)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=address,undefined;-fno-sanitize-recover=all>")
  add_link_options(-fsanitize=address,undefined)
endif()

nanobind_add_module(_native STABLE_ABI NOMINSIZE
  csrc/module.cc
  csrc/common/boundary.cc
  csrc/common/call.cc
  csrc/common/ffi.cc
  csrc/common/memory.cc
  csrc/common/site.cc
  csrc/conv/choice.cc
  csrc/conv/handlers.cc
  csrc/conv/plan_cache.cc
  csrc/conv/problem.cc
  csrc/conv/selection.cc
  csrc/norm/handlers.cc
  csrc/norm/problem.cc
  csrc/testing/hooks.cc
  csrc/common/cpu/isa.cc
  csrc/common/cpu/parallel.cc
  csrc/common/cpu/partial_sums.cc
  csrc/conv/cpu/backend.cc
  csrc/conv/cpu/depthwise.cc
  csrc/conv/cpu/planar.cc
  csrc/conv/direct/cpu.cc
  csrc/norm/cpu/engine.cc
)
target_include_directories(_native PRIVATE csrc)
target_include_directories(_native SYSTEM PRIVATE ${xla_include})
target_compile_definitions(_native PRIVATE JAXCONV_CUDA=$<BOOL:${JAXCONV_CUDA}>)
target_compile_options(_native PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wall>)

include(cmake/Simd.cmake)
add_simd_sources(_native
  csrc/conv/cpu/depthwise_simd.cc
  csrc/conv/cpu/epilogue_simd.cc
  csrc/conv/cpu/planar_simd.cc
  csrc/norm/cpu/tile_simd.cc
)

if(JAXCONV_CUDA)
  include(cmake/Cuda.cmake)
  target_sources(_native PRIVATE
    csrc/common/cuda/device.cc
    csrc/common/cuda/partial_sums.cu
    csrc/common/cuda/tensor_map.cc
    csrc/conv/banded/engine.cc
    csrc/conv/banded/kernel.cu
    csrc/conv/cuda/audit.cu
    csrc/conv/cuda/backend.cc
    csrc/conv/cuda/epilogue.cu
    csrc/conv/cuda/scratch.cu
    csrc/conv/cuda/timing.cu
    csrc/conv/cuda/transpose.cu
    csrc/conv/cudnn/engine.cc
    csrc/conv/cudnn/graph.cc
    csrc/conv/depthwise/engine.cc
    csrc/conv/depthwise/streamed/scalar_kernel.cu
    csrc/conv/depthwise/streamed/schedule.cc
    csrc/conv/depthwise/streamed/tensor_kernel.cu
    csrc/conv/depthwise/task.cc
    csrc/conv/depthwise/tiled/kernel.cu
    csrc/conv/depthwise/tiled/tiling.cc
    csrc/conv/direct/cuda.cu
    csrc/conv/narrow/candidates.cc
    csrc/conv/narrow/correlate.cu
    csrc/conv/narrow/engine.cc
    csrc/conv/narrow/gather.cu
    csrc/conv/narrow/pack.cu
    csrc/conv/narrow/tiling.cc
    csrc/conv/planar/engine.cu
    csrc/norm/cuda/backward.cu
    csrc/norm/cuda/engine.cc
    csrc/norm/cuda/forward.cu
    csrc/norm/cuda/tiling.cc
  )
  use_cuda(_native)
  generate_code_for(_native NEWER_THAN_SM80 "narrow/")
  # cudnn-frontend is large, and none of it is on a hot path.
  set_source_files_properties(csrc/conv/cudnn/graph.cc PROPERTIES COMPILE_OPTIONS -O1)
else()
  target_sources(_native PRIVATE csrc/no_cuda.cc)
endif()

install(TARGETS _native LIBRARY DESTINATION jaxconv)

option(JAXCONV_SWEEPS "Build the programs that time bare CUDA kernels" OFF)
if(JAXCONV_SWEEPS)
  set(kernels "common/c(all|uda)|norm/(cuda|problem)|depthwise/(streamed|task|tiled)|narrow")
  foreach(sweep sweep_depthwise sweep_group_norm sweep_narrow)
    add_executable(${sweep} benchmarks/${sweep}.cc
                   "$<FILTER:$<TARGET_OBJECTS:_native>,INCLUDE,${kernels}>")
    target_include_directories(${sweep} PRIVATE csrc)
    set_target_properties(${sweep} PROPERTIES LINKER_LANGUAGE CUDA)
    use_cuda(${sweep})
  endforeach()
endif()

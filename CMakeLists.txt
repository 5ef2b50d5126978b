cmake_minimum_required(VERSION 3.26)
project(jaxconv LANGUAGES CXX)

string(COMPARE EQUAL "${CMAKE_SYSTEM_NAME}" Linux on_linux)
option(JAXCONV_CUDA "Build the CUDA kernels and the cuDNN engine" ${on_linux})
set(JAXCONV_CUDA_ARCHITECTURES "" CACHE STRING
    "GPUs to compile machine code for, if not 80, 90 and this machine's. Others run the embedded PTX")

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
set(simd_optimisation -O2)
if(JAXCONV_SANITIZE)
  set(simd_optimisation -O0)  # Optimising instrumented code would take most of the check's time.
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-O0;-fsanitize=address,undefined;-fno-sanitize-recover=all>")
  add_link_options(-fsanitize=address,undefined)
endif()

# A file's place says how it is built, so a new one needs no line here.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} csrc/*.cc csrc/*.cu)
set(needs_cuda "\\.cu$|/cuda/|/conv/(dense|depthwise)/")
foreach(kind cuda simd portable)
  set(${kind}_sources ${sources})
endforeach()
list(FILTER cuda_sources INCLUDE REGEX "${needs_cuda}")
list(FILTER cuda_sources EXCLUDE REGEX "/cpu/")
list(FILTER simd_sources INCLUDE REGEX "_simd\\.cc$")
list(REMOVE_ITEM portable_sources ${cuda_sources} ${simd_sources})

nanobind_add_module(_native STABLE_ABI NOMINSIZE ${portable_sources})
target_include_directories(_native PRIVATE csrc)
target_include_directories(_native SYSTEM PRIVATE ${xla_include})
target_compile_definitions(_native PRIVATE JAXCONV_CUDA=$<BOOL:${JAXCONV_CUDA}>)
target_compile_options(_native PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Werror=switch>"
                       "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Werror=switch>")

include(cmake/EmbedSources.cmake)
embed_sources(_native)
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})

include(cmake/Simd.cmake)
add_simd_sources(_native ${simd_sources})

if(JAXCONV_CUDA)
  include(cmake/Cuda.cmake)
  target_sources(_native PRIVATE ${cuda_sources})
  use_cuda(_native)
  generate_code_for(_native)
  # cudnn-frontend is large, and none of it is on a hot path.
  set_source_files_properties(csrc/conv/dense/cudnn/graph.cc PROPERTIES
                              COMPILE_OPTIONS -O1)
endif()

install(TARGETS _native LIBRARY DESTINATION jaxconv)

option(JAXCONV_SWEEPS "Build the programs that time bare CUDA kernels" OFF)
if(JAXCONV_SWEEPS)
  set(kernels "device/cuda|runtime/(call|expression|disk_cache|jit|memory)|headers|norm/(cuda|problem|reference/cuda)|depthwise/(streamed|task)|wgmma|implicit_gemm|conv/(costs|cuda/neighbours)")
  foreach(sweep sweep_depthwise sweep_group_norm sweep_dense)
    add_executable(${sweep} benchmarks/${sweep}.cc
                   "$<FILTER:$<TARGET_OBJECTS:_native>,INCLUDE,${kernels}>")
    target_include_directories(${sweep} PRIVATE csrc)
    set_target_properties(${sweep} PROPERTIES LINKER_LANGUAGE CUDA)
    use_cuda(${sweep})
  endforeach()
endif()

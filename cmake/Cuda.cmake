# Enables CUDA with the compiler that is named, or else with the one that nvcc.py picks.

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  execute_process(COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/nvcc.py"
                  OUTPUT_VARIABLE nvcc OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  if(NOT nvcc)
    find_in_python_packages(nvcc nvidia/cu13/bin/nvcc "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]")
  endif()
  set(CMAKE_CUDA_COMPILER "${nvcc}")
  # The wheels keep their libraries in lib, where nvcc does not look.
  cmake_path(GET nvcc PARENT_PATH bin)
  if(EXISTS "${bin}/../lib/libcudart_static.a")
    string(APPEND CMAKE_CUDA_FLAGS " -L${bin}/../lib")
  endif()
endif()

set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)  # The module then imports without a driver.
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.5)
  message(FATAL_ERROR "${CMAKE_CUDA_COMPILER} is release ${CMAKE_CUDA_COMPILER_VERSION}, and the "
                      "kernels need 12.5 or newer. Unset CUDACXX, and the build fetches one.")
endif()

# Each architecture adds half a minute on two cores, so Blackwell's are left to machines that have one.
set(architectures ${JAXCONV_CUDA_ARCHITECTURES})
if(NOT architectures)
  set(architectures 80 90)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE capabilities ERROR_QUIET)
  foreach(major 10 12)
    if(capabilities MATCHES "${major}\\." AND CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
      message(WARNING "sm_${major}0 needs nvcc 12.8, so this GPU will compile the PTX for sm_80")
    elseif(capabilities MATCHES "${major}\\.")
      list(APPEND architectures ${major}0)
    endif()
  endforeach()
endif()
message(STATUS "Compiling machine code for ${architectures}")

string(JOIN "," listed ${architectures})
set_source_files_properties(csrc/device/cuda/device.cc PROPERTIES
                            COMPILE_DEFINITIONS "JAXCONV_ARCHITECTURES=${listed}")

find_in_python_packages(cudnn_include nvidia/cudnn/include nvidia-cudnn-cu13)
find_in_python_packages(frontend_header include/cudnn_frontend.h nvidia-cudnn-frontend==1.18.0)
cmake_path(GET frontend_header PARENT_PATH frontend_include)
# A system's toolkit may lack it.
find_in_python_packages(nvrtc_header nvidia/cu13/include/nvrtc.h nvidia-cuda-nvrtc)
cmake_path(GET nvrtc_header PARENT_PATH nvrtc_include)

# One pass of the front end serves every GPU.
function(generate_code_for target)
  set(options --generate-code=arch=compute_80,code=compute_80)
  foreach(architecture IN LISTS architectures)
    list(APPEND options --generate-code=arch=compute_80,code=sm_${architecture})
  endforeach()
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${options}>")
endfunction()

function(use_cuda target)
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES OFF CUDA_RUNTIME_LIBRARY Static
                                             CUDA_VISIBILITY_PRESET hidden)
  target_include_directories(${target} SYSTEM PRIVATE
    ${cudnn_include} ${frontend_include} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} ${nvrtc_include})
  target_compile_definitions(${target} PRIVATE
    NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING CUDNN_FRONTEND_SKIP_JSON_LIB)
  target_link_libraries(${target} PRIVATE ${CMAKE_DL_LIBS})
  # Keeps the static CUDA runtime private, since JAX loads a copy of its own.
  target_link_options(${target} PRIVATE LINKER:--exclude-libs,ALL)
endfunction()

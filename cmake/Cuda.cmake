# Enables CUDA with the system's nvcc if there is one, else with the one from NVIDIA's wheels.

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(nvcc nvcc PATHS /usr/local/cuda/bin NO_CACHE NO_CMAKE_SYSTEM_PATH)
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

find_in_python_packages(cudnn_include nvidia/cudnn/include nvidia-cudnn-cu13)
find_in_python_packages(frontend_header include/cudnn_frontend.h nvidia-cudnn-frontend==1.18.0)
cmake_path(GET frontend_header PARENT_PATH frontend_include)

function(use_cuda target)
  # The kernels use nothing newer than sm_80, so one pass of the front end serves every GPU.
  set(gencode --generate-code=arch=compute_80,code=compute_80)
  foreach(architecture IN LISTS JAXCONV_CUDA_ARCHITECTURES)
    list(APPEND gencode --generate-code=arch=compute_80,code=sm_${architecture})
  endforeach()
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES OFF CUDA_RUNTIME_LIBRARY Static
                                             CUDA_VISIBILITY_PRESET hidden)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${gencode}>")
  target_include_directories(${target} SYSTEM PRIVATE
    ${cudnn_include} ${frontend_include} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_compile_definitions(${target} PRIVATE
    NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING CUDNN_FRONTEND_SKIP_JSON_LIB)
  target_link_libraries(${target} PRIVATE ${CMAKE_DL_LIBS})
  # Keeps the static CUDA runtime private, since JAX loads a copy of its own.
  target_link_options(${target} PRIVATE LINKER:--exclude-libs,ALL)
endfunction()

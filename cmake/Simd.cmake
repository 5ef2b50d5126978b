# Compiles sources once for each instruction set; csrc/device/cpu/isa.h picks one at run time.

function(add_simd_sources target)
  set(isas baseline)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    list(APPEND isas avx2 avx512)
  endif()
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  foreach(isa IN LISTS isas)
    add_library(simd_${isa} OBJECT ${ARGN})
    target_include_directories(simd_${isa} PRIVATE csrc)
    target_compile_definitions(simd_${isa} PRIVATE JAXCONV_ISA=${isa})
    target_compile_options(simd_${isa} PRIVATE -Wall -Werror=switch ${simd_optimisation}
                           -ffp-contract=fast ${${isa}_flags})
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:simd_${isa}>)
  endforeach()
endfunction()

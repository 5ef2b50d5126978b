# Puts the text of csrc's headers into the module, for the kernels that it compiles at run time.

function(embed_headers target)
  set(root ${PROJECT_SOURCE_DIR}/csrc)
  file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE ${root} ${root}/*.h ${root}/*.cuh)
  foreach(name IN LISTS headers ITEMS cstdint type_traits)
    set(path ${root}/${name})
    if(NOT name IN_LIST headers)
      set(path ${root}/runtime/jit/standard_library.h)
    endif()
    file(READ ${path} text)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
    string(APPEND names "\"${name}\",")
    string(APPEND texts "R\"header(${text})header\",")
  endforeach()
  string(SHA256 digest "${names}${texts}")
  file(CONFIGURE OUTPUT headers.cc @ONLY CONTENT [[
#include <vector>
namespace jaxconv::jit {
extern const std::vector<const char*> kHeaderNames{@names@}, kHeaderTexts{@texts@};
extern const char* const kHeadersDigest = "@digest@";
}
]])
  target_sources(${target} PRIVATE ${PROJECT_BINARY_DIR}/headers.cc)
endfunction()

# Adds the definition of JudgeSources() to `target`: the CUDA judge's kernels and every file of ours
# that they include, as text for NVRTC.
function(lastbit_embed_cuda_judge target)
  set(device verify/ops/attention/cuda/device)
  set(waiting ${device}/program.cu ${device}/standard_library.cuh)
  set(done "")
  set(entries "")
  while(waiting)
    list(POP_FRONT waiting name)
    if(name IN_LIST done)
      continue()
    endif()
    list(APPEND done ${name})
    if(name MATCHES "/" AND NOT name STREQUAL "support/names.h")
      set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${name})
      file(READ ${PROJECT_SOURCE_DIR}/${name} text)
      string(REGEX MATCHALL "#include [<\"][^>\"]+" included "${text}")
      list(TRANSFORM included REPLACE "#include ." "")
      list(APPEND waiting ${included})
    else()
      set(text "#include \"${device}/standard_library.cuh\"\n")
    endif()
    string(APPEND entries "      {\"${name}\", R\"cuda(${text})cuda\"},\n")
  endwhile()
  set(source ${PROJECT_BINARY_DIR}/generated/judge_sources.cc)
  file(CONFIGURE OUTPUT ${source} @ONLY CONTENT [[
#include "verify/ops/attention/cuda/compiler.h"

std::span<const lastbit::cuda::SourceFile> lastbit::cuda::JudgeSources() {
  static constexpr SourceFile kFiles[] = {
@entries@  };
  return kFiles;
}
]])
  target_sources(${target} PRIVATE ${source})
endfunction()

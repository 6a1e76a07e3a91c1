# The compiler is called directly, because CMake's HIP language does not find Debian's packages.
find_program(LASTBIT_HIP_COMPILER NAMES amdclang++ clang++-21 clang++-20 clang++-19
             HINTS ENV ROCM_PATH PATHS /opt/rocm PATH_SUFFIXES bin llvm/bin)
find_library(LASTBIT_HIP_RUNTIME amdhip64 HINTS ENV ROCM_PATH PATHS /opt/rocm PATH_SUFFIXES lib)
if(NOT LASTBIT_HIP_COMPILER OR NOT LASTBIT_HIP_RUNTIME)
  lastbit_skip_toolkit(LASTBIT_HIP "ROCm was not found (set ROCM_PATH)")
  return()
endif()

cmake_path(GET CMAKE_CURRENT_SOURCE_DIR PARENT_PATH kernels)
set(hip ${LASTBIT_HIP_COMPILER} -std=c++20 -O3 -ffp-contract=off -Wall -fPIC -fvisibility=hidden
        -I${kernels} -I${kernels}/include)

# Debian 12's device libraries stop at gfx940, whose file only states a version of the same family.
set(debian /usr/lib/${CMAKE_LIBRARY_ARCHITECTURE}/amdgcn/bitcode)
if(NOT LASTBIT_HIP_COMPILER MATCHES "amdclang" AND EXISTS ${debian}/oclc_isa_version_940.bc
   AND NOT EXISTS ${debian}/oclc_isa_version_942.bc)
  set(bitcode ${CMAKE_CURRENT_BINARY_DIR}/bitcode)
  file(COPY ${debian}/ DESTINATION ${bitcode})
  file(COPY_FILE ${debian}/oclc_isa_version_940.bc ${bitcode}/oclc_isa_version_942.bc)
  list(APPEND hip --rocm-device-lib-path=${bitcode})
endif()

if(NOT LASTBIT_HIP_WORKS)
  execute_process(COMMAND ${hip} -x hip --offload-arch=gfx942 -c ${kernels}/hip/gfx942.h -o trial.o
                  WORKING_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}
                  RESULT_VARIABLE failed OUTPUT_QUIET ERROR_VARIABLE why)
  if(failed)
    lastbit_skip_toolkit(LASTBIT_HIP "${LASTBIT_HIP_COMPILER} cannot compile for gfx942:\n${why}")
    return()
  endif()
  set(LASTBIT_HIP_WORKS TRUE CACHE INTERNAL "")
endif()

file(GLOB headers CONFIGURE_DEPENDS *.h ../mla/*.h)
function(add_hip_library name source)
  add_custom_command(
    OUTPUT ${name}.o
    COMMAND ${hip} ${ARGN} -x hip -c ${kernels}/hip/${source} -o ${name}.o
    DEPENDS ${source} ${headers}
    VERBATIM)
  add_library(${name} MODULE ${CMAKE_CURRENT_BINARY_DIR}/${name}.o)
  set_target_properties(${name} PROPERTIES LINKER_LANGUAGE CXX)
  target_link_libraries(${name} PRIVATE ${LASTBIT_HIP_RUNTIME})
endfunction()

add_hip_library(lastbit_hip decode.hip --offload-arch=gfx942)
target_link_libraries(lastbit_hip PRIVATE lastbit_mla_host)

set(LASTBIT_HIP_PROBE_TARGETS "gfx90a,gfx942" CACHE STRING "The AMD GPUs that lastbit probe runs on")
add_hip_library(lastbit_hip_probe probe.hip --offload-arch=${LASTBIT_HIP_PROBE_TARGETS})

add_library(lastbit_simulated_hip MODULE simulated_block.cc simulated_hip.cc)
target_link_libraries(lastbit_simulated_hip PRIVATE lastbit_mla_host lastbit_numerics)
# Device code reads one type through another, and asks for loops to be unrolled.
target_compile_options(lastbit_simulated_hip PRIVATE -O1 -fno-strict-aliasing -Wno-unknown-pragmas
                                                     -Wno-psabi)

file(GLOB sources CONFIGURE_DEPENDS *_test.cc)
add_executable(kernels_test ${sources} ${PROJECT_SOURCE_DIR}/kernels/mla/plan.cc)
target_compile_options(kernels_test PRIVATE -O1)
target_include_directories(kernels_test PRIVATE ${PROJECT_SOURCE_DIR}/kernels)
target_link_libraries(kernels_test PRIVATE lastbit_verify lastbit_test_helpers)
add_dependencies(kernels_test lastbit_simulated_hip)
gtest_discover_tests(kernels_test DISCOVERY_MODE PRE_TEST)

if(TARGET lastbit_cuda)
  set(kernels ${PROJECT_SOURCE_DIR}/kernels)
  set(copy ${CMAKE_CURRENT_BINARY_DIR}/planted)
  file(GLOB device_sources CONFIGURE_DEPENDS ${kernels}/cuda/*.cu* ${kernels}/mla/*.h)
  add_custom_command(
    OUTPUT ${copy}/cuda/decode.cu
    COMMAND ${CMAKE_COMMAND} -DSOURCE=${kernels} -DCOPY=${copy}
            -P ${CMAKE_CURRENT_SOURCE_DIR}/planted_faults.cmake
    DEPENDS planted_faults.cmake ${device_sources}
    VERBATIM)
  lastbit_add_cuda_library(lastbit_cuda_planted ${copy} ${copy}/cuda/decode.cu)
endif()

include(GoogleTest)

# Tests may include any layer, and each other's helpers.
include_directories(${PROJECT_SOURCE_DIR})
add_library(lastbit_verify INTERFACE)
target_link_libraries(lastbit_verify INTERFACE lastbit_api lastbit_hardware)

file(GLOB helpers CONFIGURE_DEPENDS helpers/*.cc)
add_library(lastbit_test_helpers STATIC ${helpers})
target_compile_definitions(lastbit_test_helpers PRIVATE LASTBIT_SOURCE="${PROJECT_SOURCE_DIR}")
target_link_libraries(lastbit_test_helpers PUBLIC lastbit_emulator GTest::gtest_main)

# One program for each layer's folder of tests. Tests are glue, so they compile with little
# optimisation, which is much quicker.
foreach(layer numerics emulator verify)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${layer}/*_test.cc)
  if(sources)
    add_executable(${layer}_test ${sources})
    target_compile_options(${layer}_test PRIVATE -O1)
    target_link_libraries(${layer}_test PRIVATE lastbit_${layer} lastbit_test_helpers
                                                lastbit::multiprecision)
    gtest_discover_tests(${layer}_test DISCOVERY_MODE PRE_TEST)
  endif()
endforeach()
target_link_libraries(verify_test PRIVATE lastbit::eigen)

add_subdirectory(cuda_judge)
add_subdirectory(faults)
add_subdirectory(fuzz)
add_subdirectory(kernels)

add_executable(round_floats tools/round_floats.cc)
target_link_libraries(round_floats PRIVATE lastbit_numerics)
add_subdirectory(live)

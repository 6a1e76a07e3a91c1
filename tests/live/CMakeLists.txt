# Libraries that tests/python/live runs the command on.
enable_language(C)

add_library(mock_driver SHARED mock_driver.c)
set_target_properties(mock_driver PROPERTIES C_VISIBILITY_PRESET default)

add_library(test_kernel MODULE test_kernel.c)
target_link_libraries(test_kernel PRIVATE lastbit_kernel_interface m ${CMAKE_DL_LIBS})

# The tests and benchmarks/mutation compile these themselves. clang-tidy needs their flags.
file(GLOB mutated ${PROJECT_SOURCE_DIR}/benchmarks/mutation/*.c)
add_library(mutated_kernels OBJECT EXCLUDE_FROM_ALL ${mutated})
set_target_properties(mutated_kernels PROPERTIES UNITY_BUILD OFF)
target_link_libraries(mutated_kernels PRIVATE lastbit_kernel_interface)

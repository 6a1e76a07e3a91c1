enable_language(C)

# The only thing that kernels share with the rest of the project.
add_library(lastbit_kernel_interface INTERFACE)
target_include_directories(lastbit_kernel_interface INTERFACE include)

add_library(lastbit_example MODULE example/example_kernel.c)
target_link_libraries(lastbit_example PRIVATE lastbit_kernel_interface m)

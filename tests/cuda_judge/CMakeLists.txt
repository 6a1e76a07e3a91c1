add_library(lastbit_simulated_gpu STATIC simulated_gpu.cc simulated_kernels.cc)
target_link_libraries(lastbit_simulated_gpu PUBLIC lastbit_numerics)
# Device code reads one type through another.
target_compile_options(lastbit_simulated_gpu PRIVATE -O1 -fno-strict-aliasing)

add_executable(cuda_judge_test comparison.cc cuda_judge_test.cc)
target_compile_options(cuda_judge_test PRIVATE -O1)
target_link_libraries(cuda_judge_test PRIVATE lastbit_simulated_gpu lastbit_verify lastbit_test_helpers)
gtest_discover_tests(cuda_judge_test DISCOVERY_MODE PRE_TEST)

# For tests/python/api/test_judge.py.
add_library(simulated_driver MODULE simulated_driver.cc)
target_link_libraries(simulated_driver PRIVATE lastbit_simulated_gpu)

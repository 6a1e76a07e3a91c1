add_executable(cuda_judge_test comparison.cc cuda_judge_test.cc simulated_gpu.cc simulated_kernels.cc)
target_compile_options(cuda_judge_test PRIVATE -O1)
# Device code reads one type through another.
set_source_files_properties(simulated_kernels.cc PROPERTIES COMPILE_OPTIONS -fno-strict-aliasing)
target_link_libraries(cuda_judge_test PRIVATE lastbit_verify lastbit_test_helpers)
gtest_discover_tests(cuda_judge_test DISCOVERY_MODE PRE_TEST)

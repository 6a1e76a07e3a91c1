add_library(lastbit_fault_measures STATIC hunt.cc usual_checks.cc)
target_compile_options(lastbit_fault_measures PRIVATE -O1)
target_link_libraries(lastbit_fault_measures PUBLIC lastbit_verify)

add_executable(fault_table fault_table.cc)
target_compile_options(fault_table PRIVATE -O1)
target_link_libraries(fault_table PRIVATE lastbit_fault_measures)

file(GLOB sources CONFIGURE_DEPENDS *_test.cc)
add_executable(faults_test ${sources})
target_compile_options(faults_test PRIVATE -O1)
target_compile_definitions(faults_test
                           PRIVATE LASTBIT_FAULT_TABLE="${PROJECT_SOURCE_DIR}/docs/fault-table.md")
target_link_libraries(faults_test PRIVATE lastbit_fault_measures lastbit_test_helpers)
# The longest test is among these, so they start first.
gtest_discover_tests(faults_test DISCOVERY_MODE PRE_TEST PROPERTIES COST 100)

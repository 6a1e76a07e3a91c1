# Installs the command, the C header and what find_package(lastbit) reads. A wheel puts them in the
# same places under its environment, where pip makes bin/lastbit.
include(CMakePackageConfigHelpers)

if(SKBUILD)
  install(TARGETS lastbit RUNTIME DESTINATION lastbit/_bin COMPONENT command)
  set(root ${SKBUILD_DATA_DIR}/)
else()
  install(TARGETS lastbit RUNTIME DESTINATION bin COMPONENT command)
  set(root "")
endif()

write_basic_package_version_file(${PROJECT_BINARY_DIR}/package/lastbitConfigVersion.cmake
                                 COMPATIBILITY AnyNewerVersion ARCH_INDEPENDENT)
install(FILES cmake/package/lastbitConfig.cmake cmake/package/lastbitAddTest.cmake
              ${PROJECT_BINARY_DIR}/package/lastbitConfigVersion.cmake
        DESTINATION ${root}share/cmake/lastbit COMPONENT command)
install(FILES kernels/include/lastbit/kernel.h DESTINATION ${root}include/lastbit COMPONENT command)

# What all torch versions share: the core, the headers and the CMake package. They go under a prefix, or inside the
# wheel's dryfit/. src/CMakeLists.txt installs the rest.

include(CMakePackageConfigHelpers)
if(NOT SKBUILD)
  set_target_properties(dryfit_shared_core PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
endif()

install(TARGETS dryfit_shared_core EXPORT core LIBRARY DESTINATION lib)
install(EXPORT core NAMESPACE dryfit:: DESTINATION lib/cmake/dryfit)
install(DIRECTORY include/dryfit "${PROJECT_BINARY_DIR}/generated/dryfit" DESTINATION include)

list(GET DRYFIT_TORCH_PACKAGE 0 first_torch_package)
configure_package_config_file(cmake/dryfitConfig.cmake.in dryfitConfig.cmake INSTALL_DESTINATION lib/cmake/dryfit)
write_basic_package_version_file(dryfitConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES "${PROJECT_BINARY_DIR}/dryfitConfig.cmake" "${PROJECT_BINARY_DIR}/dryfitConfigVersion.cmake"
  cmake/Torch.cmake DESTINATION lib/cmake/dryfit)

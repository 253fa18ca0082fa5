# All that is built once for each torch: libdryfit.so and the Python module. The torch is in ${torch_package}.

include(../cmake/Torch.cmake)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${torch_package}/version.py")
set(torch torch${DRYFIT_TORCH_VERSION})
# From 18 on, Clang spells some of LibTorch's template names differently from the GCC that built it.
if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 18
   AND DRYFIT_TORCH_VERSION VERSION_LESS 2.13)
  add_compile_options(-fclang-abi-compat=17)
endif()
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${library_folder}/${torch}")

dryfit_part(objects_${torch} compat device workload measure operators)
target_sources(objects_${torch} PRIVATE engine.cpp)
set_source_files_properties(engine.cpp PROPERTIES UNITY_GROUP workload)
target_link_libraries(objects_${torch} PUBLIC dryfit::torch_cpu)
target_precompile_headers(objects_${torch} PRIVATE precompiled.h)

set(library dryfit_${torch})
add_library(${library} SHARED)
set_target_properties(${library} PROPERTIES OUTPUT_NAME dryfit EXPORT_NAME dryfit)
target_link_libraries(${library} PUBLIC dryfit::torch_cpu dryfit_shared_core PRIVATE objects_${torch})
target_include_directories(${library} PUBLIC
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" "$<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/generated>")
target_compile_features(${library} PUBLIC cxx_std_20)
if(NOT TARGET dryfit::dryfit)
  add_library(dryfit::dryfit ALIAS ${library})
endif()

if(SKBUILD)
  # From site-packages/dryfit/lib/torch2.N. The last is for conda, which keeps LibTorch in the environment's lib/.
  set(destination lib/${torch})
  set(search_path "$ORIGIN;$ORIGIN/..;$ORIGIN/../../../torch/lib;$ORIGIN/../../../../..")
else()
  get_target_property(torch_library dryfit::torch_cpu IMPORTED_LOCATION)
  cmake_path(GET torch_library PARENT_PATH torch_folder)
  set(destination lib)
  set(search_path "$ORIGIN;${torch_folder}")
endif()
set_target_properties(${library} PROPERTIES INSTALL_RPATH "${search_path}")
install(TARGETS ${library} EXPORT ${torch} LIBRARY DESTINATION ${destination} INCLUDES DESTINATION include)
install(EXPORT ${torch} NAMESPACE dryfit:: DESTINATION lib/cmake/dryfit/${torch} FILE targets.cmake)

if(DRYFIT_BUILD_PYTHON)
  # pybind11's headers are the ones that torch ships, so that both sides agree on its internals.
  set(module module_${torch})
  file(GLOB sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/python/bindings/*.cpp")
  Python_add_library(${module} MODULE WITH_SOABI ${sources})
  target_link_libraries(${module} PRIVATE ${library} dryfit::torch_python nlohmann_json::nlohmann_json)
  target_include_directories(${module} PRIVATE "${PROJECT_SOURCE_DIR}/src")
  target_precompile_headers(${module} PRIVATE "${PROJECT_SOURCE_DIR}/python/bindings/python.h")
  list(LENGTH sources count)
  math(EXPR half "(${count} + 1) / 2") # Two units, for two cores.
  set_target_properties(${module} PROPERTIES
    OUTPUT_NAME _C DEFINE_SYMBOL _C_EXPORTS UNITY_BUILD_BATCH_SIZE ${half} CXX_VISIBILITY_PRESET hidden
    INSTALL_RPATH "${search_path}")
  if(SKBUILD)
    install(TARGETS ${module} LIBRARY DESTINATION ${destination})
  endif()
endif()

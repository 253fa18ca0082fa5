cmake_minimum_required(VERSION 3.25)
project(dryfit VERSION 0.1.0 LANGUAGES CXX)

option(DRYFIT_BUILD_PYTHON "Build the Python module" ON)
option(DRYFIT_BUILD_TESTS "Offer the C++ tests and examples, as the target dryfit_tests" OFF)

# With GCC a file on LibTorch costs five seconds before its first line, so a folder is compiled as one.
option(CMAKE_UNITY_BUILD "Compile the files of each folder together" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_LINK_DEPENDS_NO_SHARED ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
# The time goes into LibTorch, so higher levels only lengthen the build.
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG")

if(DRYFIT_BUILD_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
else()
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
endif()
include(cmake/Torch.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Embed.cmake)

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers 
  $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized> $<$<CXX_COMPILER_ID:Clang>:-Wno-deprecated-declarations>)
dryfit_embed(gpus_json "${PROJECT_SOURCE_DIR}/data/gpus.json")
dryfit_embed(time_model_json "${PROJECT_SOURCE_DIR}/data/time_model.json")
foreach(part IN ITEMS page.css page.js charts.js tables.js)
  string(REPLACE "." "_" name ${part})
  dryfit_embed(${name} "${PROJECT_SOURCE_DIR}/src/report/page/${part}")
endforeach()
dryfit_embed_text(site_packages "${Python_SITELIB}")
configure_file(cmake/version.h.in generated/dryfit/version.h)

# An object library of all the sources under some folders of src/.
function(dryfit_part name)
  list(TRANSFORM ARGN REPLACE ".+" "src/\\0/*.cpp" OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${patterns})
  add_library(${name} OBJECT ${sources})
  set_target_properties(${name} PROPERTIES UNITY_BUILD_MODE GROUP)
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
  target_include_directories(${name} PUBLIC include src "${PROJECT_BINARY_DIR}/generated")
  target_link_libraries(${name} PUBLIC fmt::fmt nlohmann_json::nlohmann_json ZLIB::ZLIB ${CMAKE_DL_LIBS})
endfunction()

dryfit_part(dryfit_core base core report launch)

dryfit_part(dryfit_cli cli)
target_link_libraries(dryfit_cli PRIVATE CLI11::CLI11)

dryfit_part(dryfit_torch compat device workload plan measure operators)
target_link_libraries(dryfit_torch PUBLIC dryfit::torch_cpu)
target_precompile_headers(dryfit_torch PRIVATE src/precompiled.h)

add_library(dryfit SHARED)
add_library(dryfit::dryfit ALIAS dryfit)
target_link_libraries(dryfit PUBLIC dryfit::torch_cpu PRIVATE dryfit_core dryfit_cli dryfit_torch)
target_include_directories(dryfit PUBLIC
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" "$<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/generated>")
target_compile_features(dryfit PUBLIC cxx_std_20)

include(cmake/Install.cmake)
if(DRYFIT_BUILD_PYTHON)
  add_subdirectory(python)
endif()
if(DRYFIT_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests EXCLUDE_FROM_ALL)
endif()

cmake_minimum_required(VERSION 3.25)
project(dryfit VERSION 0.2.0 LANGUAGES CXX)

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
# Most of the time goes into LibTorch, so higher levels mostly lengthen the build. Nothing replaces our functions when
# they are loaded, so they may call each other directly.
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG -fno-semantic-interposition -fno-plt")
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU) # Clang inlines at this level already.
  string(APPEND CMAKE_CXX_FLAGS_RELEASE " -finline-small-functions")
endif()

if(DRYFIT_BUILD_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
else()
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
endif()
# DRYFIT_TORCH_PACKAGE is the folder of the torch package to build for. A wheel may have several.
if(NOT DRYFIT_TORCH_PACKAGE)
  execute_process(COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/scripts/torches.py" folders
    OUTPUT_VARIABLE DRYFIT_TORCH_PACKAGE OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()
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
dryfit_embed_text(version "${PROJECT_VERSION}")
configure_file(cmake/version.h.in generated/dryfit/version.h)

# An object library of all the sources under some folders of src/.
function(dryfit_part name)
  list(TRANSFORM ARGN REPLACE ".+" "${PROJECT_SOURCE_DIR}/src/\\0/*.cpp" OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${patterns})
  list(FILTER sources EXCLUDE REGEX "/src/sandbox/(preload|gate)/") # They are binaries of their own.
  add_library(${name} OBJECT ${sources})
  set_target_properties(${name} PROPERTIES UNITY_BUILD_MODE GROUP)
  foreach(source IN LISTS sources)
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY "${PROJECT_SOURCE_DIR}/src" OUTPUT_VARIABLE path)
    string(REGEX MATCH "^(device/rules|device/following|core/replay|core/allocator|[^/]+)" group "${path}") # The largest folders are split.
    string(MAKE_C_IDENTIFIER "${group}" group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
  target_include_directories(${name} PUBLIC
    "${PROJECT_SOURCE_DIR}/include" "${PROJECT_SOURCE_DIR}/src" "${PROJECT_BINARY_DIR}/generated")
  target_link_libraries(${name} PUBLIC ${fmt_target} nlohmann_json::nlohmann_json ZLIB::ZLIB ${CMAKE_DL_LIBS})
endfunction()

# The build folder holds the libraries as a wheel does. The launcher puts site/ on Python's path.
set(library_folder "${PROJECT_BINARY_DIR}/site/dryfit/lib")

# libdryfit_core.so is all that needs no torch. It is built once, for every version.
dryfit_part(dryfit_core base core report sandbox command steps search)
dryfit_part(dryfit_cli cli)
target_link_libraries(dryfit_cli PRIVATE CLI11::CLI11)
# A long run's time goes into the allocator model.
set_source_files_properties("${PROJECT_BINARY_DIR}/CMakeFiles/dryfit_core.dir/Unity/unity_core_allocator_cxx.cxx"
  PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O2>)
add_library(dryfit_shared_core SHARED)
target_link_libraries(dryfit_shared_core PRIVATE dryfit_core dryfit_cli)
target_link_options(dryfit_shared_core PRIVATE $<$<NOT:$<CONFIG:Sanitize>>:LINKER:--no-undefined>)
set_target_properties(dryfit_shared_core PROPERTIES
  OUTPUT_NAME dryfit_core EXPORT_NAME core LIBRARY_OUTPUT_DIRECTORY "${library_folder}")
include(cmake/Install.cmake)

# `run` preloads this into the user's programs, so it depends on nothing but the C library.
file(GLOB sources CONFIGURE_DEPENDS src/sandbox/preload/*.cpp)
if(sources)
  add_library(dryfit_preload MODULE ${sources})
  target_include_directories(dryfit_preload PRIVATE src)
  target_compile_options(dryfit_preload PRIVATE -O2 -fno-exceptions -fno-rtti -fno-sanitize=all -U_FORTIFY_SOURCE)
  target_link_options(dryfit_preload PRIVATE -fno-sanitize=all -static-libstdc++ -static-libgcc
    LINKER:--exclude-libs,ALL LINKER:--gc-sections)
  target_link_libraries(dryfit_preload PRIVATE ${CMAKE_DL_LIBS})
  set_target_properties(dryfit_preload PROPERTIES
    UNITY_BUILD OFF CXX_VISIBILITY_PRESET hidden LIBRARY_OUTPUT_DIRECTORY "${library_folder}")
  add_dependencies(dryfit_shared_core dryfit_preload)
  install(TARGETS dryfit_preload LIBRARY DESTINATION lib)
endif()

# The parent of a command's processes. It is a program of its own, so that OpenSSL stays out of Python's process.
file(GLOB sources CONFIGURE_DEPENDS src/sandbox/gate/*.cpp)
add_executable(dryfit_gate ${sources} src/sandbox/processes.cpp)
target_include_directories(dryfit_gate PRIVATE include src)
target_link_libraries(dryfit_gate PRIVATE ${fmt_target} nlohmann_json::nlohmann_json OpenSSL::SSL http_parser Threads::Threads)
set_target_properties(dryfit_gate PROPERTIES
  UNITY_BUILD_BATCH_SIZE 0 RUNTIME_OUTPUT_DIRECTORY "${library_folder}" INSTALL_RPATH_USE_LINK_PATH ON)
add_dependencies(dryfit_shared_core dryfit_gate)
install(TARGETS dryfit_gate RUNTIME DESTINATION lib)

add_subdirectory(src/driver)

foreach(torch_package IN LISTS DRYFIT_TORCH_PACKAGE)
  list(FIND DRYFIT_TORCH_PACKAGE "${torch_package}" position)
  add_subdirectory(src torch${position})
endforeach()

if(DRYFIT_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests EXCLUDE_FROM_ALL)
endif()

# Each library is the installed copy if there is one, else a pinned download.

include(FetchContent)
set(FMT_INSTALL OFF)
set(INSTALL_GTEST OFF)

function(dryfit_dependency name minimum repository tag)
  FetchContent_Declare(${name}
    GIT_REPOSITORY https://github.com/${repository}.git GIT_TAG ${tag} GIT_SHALLOW ON SYSTEM
    FIND_PACKAGE_ARGS ${minimum} CONFIG)
  FetchContent_MakeAvailable(${name})
endfunction()

find_package(ZLIB REQUIRED)
find_package(OpenSSL 1.1.1 REQUIRED)
find_package(Threads REQUIRED)
dryfit_dependency(fmt 9 fmtlib/fmt 11.0.2)
dryfit_dependency(nlohmann_json 3.11 nlohmann/json v3.11.3)
dryfit_dependency(CLI11 2.1 CLIUtils/CLI11 v2.4.2)
if(DRYFIT_BUILD_TESTS)
  dryfit_dependency(GTest 1.11 google/googletest v1.15.2)
endif()

# It has no CMake package. The static library keeps a wheel from needing it.
find_library(http_parser_library NAMES libhttp_parser.a http_parser)
find_path(http_parser_folder http_parser.h)
if(http_parser_library AND http_parser_folder)
  add_library(http_parser INTERFACE)
  target_link_libraries(http_parser INTERFACE "${http_parser_library}")
  target_include_directories(http_parser SYSTEM INTERFACE "${http_parser_folder}")
else()
  enable_language(C)
  FetchContent_Declare(http_parser GIT_REPOSITORY https://github.com/nodejs/http-parser.git GIT_TAG v2.9.4 GIT_SHALLOW ON)
  FetchContent_MakeAvailable(http_parser)
  add_library(http_parser STATIC "${http_parser_SOURCE_DIR}/http_parser.c")
  target_include_directories(http_parser SYSTEM PUBLIC "${http_parser_SOURCE_DIR}")
endif()

# A wheel must run where no fmt is installed. Elsewhere the compiled library makes the build quicker.
set(fmt_target fmt::fmt)
if(SKBUILD)
  set(fmt_target fmt::fmt-header-only)
endif()

# torch ships another fmt's headers. A folder that holds only ours goes before them, so that every file compiles
# against the fmt that is linked.
get_target_property(fmt_folders fmt::fmt INTERFACE_INCLUDE_DIRECTORIES)
FetchContent_GetProperties(fmt)
find_path(fmt_folder fmt/format.h PATHS ${fmt_folders} "${fmt_SOURCE_DIR}/include"
  NO_DEFAULT_PATH NO_CACHE REQUIRED)
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/fmt_only")
file(CREATE_LINK "${fmt_folder}/fmt" "${PROJECT_BINARY_DIR}/fmt_only/fmt" SYMBOLIC)
include_directories(BEFORE SYSTEM "${PROJECT_BINARY_DIR}/fmt_only")

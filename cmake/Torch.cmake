# Imported targets for the torch in the folder ${torch_package}. find_package(Torch) is no use here: on a CUDA wheel it
# demands a CUDA toolkit, which dryfit does not need.

if(NOT EXISTS "${torch_package}/version.py")
  message(FATAL_ERROR "torch was not found. Install it, or set DRYFIT_TORCH_PACKAGE to its package's folder.")
endif()
file(STRINGS "${torch_package}/version.py" version_line REGEX "^__version__ =")
string(REGEX MATCH "[0-9]+[.][0-9]+" DRYFIT_TORCH_VERSION "${version_line}")

# Conda keeps LibTorch in the environment's own include/ and lib/.
get_filename_component(python_prefix "${torch_package}/../../../.." ABSOLUTE)
find_path(DRYFIT_TORCH_INCLUDE c10/core/Device.h
  PATHS "${torch_package}/include" "${python_prefix}/include" NO_DEFAULT_PATH NO_CACHE REQUIRED)

foreach(name c10 torch_cpu torch_python)
  find_library(${name}_path ${name} PATHS "${torch_package}/lib" "${python_prefix}/lib" NO_DEFAULT_PATH NO_CACHE REQUIRED)
  file(REAL_PATH "${${name}_path}" ${name}_path) # In conda it is a link, and what it needs lies beside the real file.
  add_library(dryfit::${name} SHARED IMPORTED)
  set_target_properties(dryfit::${name} PROPERTIES IMPORTED_LOCATION "${${name}_path}")
endforeach()
target_include_directories(dryfit::c10 INTERFACE
  "${DRYFIT_TORCH_INCLUDE}" "${DRYFIT_TORCH_INCLUDE}/torch/csrc/api/include")
target_link_libraries(dryfit::torch_cpu INTERFACE dryfit::c10)
target_link_libraries(dryfit::torch_python INTERFACE dryfit::torch_cpu)
# Conda's LibTorch needs conda's newer libstdc++, which a program finds when it runs, but the system's linker does not.
if(EXISTS "${python_prefix}/conda-meta")
  target_link_options(dryfit::c10 INTERFACE LINKER:--allow-shlib-undefined)
endif()

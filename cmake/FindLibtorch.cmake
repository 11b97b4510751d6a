# Finds libtorch without its own CMake package, which is slow, probes for CUDA and MKL, and
# changes global flags. Defines Libtorch::cpu, and Libtorch::python where that library exists.
# It looks under CMAKE_PREFIX_PATH, and then in the torch package of the Python that was found.
if(Python_EXECUTABLE)
  execute_process(COMMAND ${Python_EXECUTABLE} -c
                  "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
                  OUTPUT_VARIABLE torch_package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
find_path(Libtorch_INCLUDE_DIR ATen/core/dispatch/Dispatcher.h HINTS ${torch_package}/include)
find_library(Libtorch_C10_LIBRARY c10 HINTS ${torch_package}/lib)
find_library(Libtorch_CPU_LIBRARY torch_cpu HINTS ${torch_package}/lib)
find_library(Libtorch_PYTHON_LIBRARY torch_python HINTS ${torch_package}/lib)

set(version_header ${Libtorch_INCLUDE_DIR}/torch/headeronly/version.h)
if(EXISTS ${version_header})
  file(STRINGS ${version_header} parts REGEX "define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
  list(TRANSFORM parts REPLACE ".* " "")
  list(JOIN parts . Libtorch_VERSION)
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(
  Libtorch REQUIRED_VARS Libtorch_CPU_LIBRARY Libtorch_C10_LIBRARY Libtorch_INCLUDE_DIR
  VERSION_VAR Libtorch_VERSION HANDLE_VERSION_RANGE
  REASON_FAILURE_MESSAGE "Install PyTorch 2.11 or later for this Python, or add its folder to CMAKE_PREFIX_PATH.")

if(Libtorch_FOUND AND NOT TARGET Libtorch::cpu)
  add_library(Libtorch::cpu INTERFACE IMPORTED)
  target_include_directories(Libtorch::cpu INTERFACE ${Libtorch_INCLUDE_DIR}
                                                     ${Libtorch_INCLUDE_DIR}/torch/csrc/api/include)
  target_link_libraries(Libtorch::cpu INTERFACE ${Libtorch_CPU_LIBRARY} ${Libtorch_C10_LIBRARY})
  # Its inline functions must be compiled as they were in the library.
  target_compile_definitions(Libtorch::cpu INTERFACE NDEBUG AT_PER_OPERATOR_HEADERS)
endif()

if(Libtorch_FOUND AND Libtorch_PYTHON_LIBRARY AND NOT TARGET Libtorch::python)
  add_library(Libtorch::python INTERFACE IMPORTED)
  target_link_libraries(Libtorch::python INTERFACE ${Libtorch_PYTHON_LIBRARY} Libtorch::cpu)
endif()

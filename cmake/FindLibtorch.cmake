# Finds libtorch without its own CMake package, which is slow, probes for CUDA and MKL, and
# changes global flags. Defines Libtorch::cpu, and Libtorch::python where that library exists.
find_path(Libtorch_INCLUDE_DIR ATen/core/dispatch/Dispatcher.h)
find_library(Libtorch_C10_LIBRARY c10)
find_library(Libtorch_CPU_LIBRARY torch_cpu)
find_library(Libtorch_PYTHON_LIBRARY torch_python HINTS ${Python_SITEARCH}/torch/lib)

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(
  Libtorch REQUIRED_VARS Libtorch_CPU_LIBRARY Libtorch_C10_LIBRARY Libtorch_INCLUDE_DIR)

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

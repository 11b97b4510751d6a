# Each dependency comes from the system if it is there, and is otherwise fetched.
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Python COMPONENTS Interpreter QUIET)
# PyTorch is needed only to build its parts ahead of time. A wheel serves any, so it looks for none.
if(GRAPHOPT_BUILD_TESTS OR GRAPHOPT_BUILD_PYTHON)
  find_package(Libtorch 2.11 REQUIRED)
elseif(NOT SKBUILD)
  find_package(Libtorch 2.11 QUIET)
endif()

include(FetchContent)
# Further arguments go to FetchContent_Declare.
macro(fetch name repository tag)
  message(STATUS "${name} is not installed, so it is fetched; docs/install.md lists the system packages")
  FetchContent_Declare(${name} GIT_REPOSITORY https://github.com/${repository}.git GIT_TAG ${tag}
                               GIT_SHALLOW ON SYSTEM ${ARGN})
  FetchContent_MakeAvailable(${name})
endmacro()

function(find_or_fetch name least_version repository tag)
  find_package(${name} ${least_version} QUIET GLOBAL)
  if(NOT ${name}_FOUND)
    set(BUILD_SHARED_LIBS OFF)
    set(FMT_INSTALL OFF)
    fetch(${name} ${repository} ${tag})
  endif()
endfunction()
find_or_fetch(CLI11 2.1 CLIUtils/CLI11 v2.7.2)
find_or_fetch(fmt 9 fmtlib/fmt 12.1.0)
find_or_fetch(nlohmann_json 3.11 nlohmann/json v3.12.0)

# These two are one header each. SOURCE_SUBDIR keeps their own builds out of this one.
find_path(GRAPHOPT_XXHASH_DIR xxhash.h)
if(NOT GRAPHOPT_XXHASH_DIR)
  fetch(xxhash Cyan4973/xxHash v0.8.3 SOURCE_SUBDIR none)
  set(GRAPHOPT_XXHASH_DIR ${xxhash_SOURCE_DIR})
endif()

function(is_dlpack_1 result header)
  file(STRINGS ${header} version REGEX "define DLPACK_MAJOR_VERSION 1")
  if(NOT version)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()
# PyTorch carries the header, and so does apache-tvm-ffi, which pip installs for a wheel's build.
find_file(GRAPHOPT_DLPACK_HEADER NAMES ATen/dlpack.h dlpack/dlpack.h HINTS ${Libtorch_INCLUDE_DIR}
          PATH_SUFFIXES tvm_ffi/include VALIDATOR is_dlpack_1)
if(NOT GRAPHOPT_DLPACK_HEADER)
  fetch(dlpack dmlc/dlpack v1.3 SOURCE_SUBDIR none)
  set(GRAPHOPT_DLPACK_HEADER ${dlpack_SOURCE_DIR}/include/dlpack/dlpack.h)
endif()

# Bundles get their copy of the C headers from here too.
set(GRAPHOPT_C_HEADERS ${PROJECT_BINARY_DIR}/lib/graphopt/include)
configure_file(${GRAPHOPT_DLPACK_HEADER} ${GRAPHOPT_C_HEADERS}/dlpack/dlpack.h COPYONLY)
foreach(header abi.h kernel.h run.h run_tensor.h)
  configure_file(include/graphopt/${header} ${GRAPHOPT_C_HEADERS}/graphopt/${header} COPYONLY)
endforeach()
add_library(graphopt_abi INTERFACE)
add_library(graphopt::abi ALIAS graphopt_abi)
set_target_properties(graphopt_abi PROPERTIES EXPORT_NAME abi)
target_include_directories(graphopt_abi INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_include_directories(graphopt_abi SYSTEM INTERFACE $<BUILD_INTERFACE:${GRAPHOPT_C_HEADERS}>)

# NVIDIA's frontend for cuDNN is only headers, which the CUDA target compiles when it first needs them.
# They are installed with graphopt if they are here now, as pip sees to for a wheel's build.
set(GRAPHOPT_CUDNN_FRONTEND_VERSION 1.18.0)
find_path(GRAPHOPT_CUDNN_FRONTEND_DIR cudnn_frontend.h HINTS ${Python_SITELIB} PATH_SUFFIXES include)
if(GRAPHOPT_CUDNN_FRONTEND_DIR)
  file(GLOB frontend ${GRAPHOPT_CUDNN_FRONTEND_DIR}/cudnn_frontend* ${GRAPHOPT_CUDNN_FRONTEND_DIR}/cudnn_backend_base.h)
  file(COPY ${frontend} DESTINATION ${PROJECT_BINARY_DIR}/lib/graphopt/cudnn_frontend/include)
endif()

# It speeds up half precision and narrow convolutions. It must share the runtime's OpenMP threads,
# and 3.4 is the first with primitive_attr::set_deterministic.
find_package(dnnl 3.4 QUIET CONFIG)
if(dnnl_FOUND AND DNNL_CPU_RUNTIME STREQUAL "OMP")
  get_target_property(onednn DNNL::dnnl LOCATION)
  cmake_path(GET onednn PARENT_PATH GRAPHOPT_ONEDNN_DIR)
else()
  message(STATUS "oneDNN 3.4 or later with OpenMP was not found; graphopt's own kernels do all the work")
  set(GRAPHOPT_ONEDNN_DIR "")
endif()

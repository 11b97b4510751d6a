add_library(cuda_emulation SHARED attention.cpp bridge.cpp contexts.cpp convolution.cpp cublaslt.cpp
                                  stream.cpp threads.cpp)
target_include_directories(cuda_emulation PUBLIC include)
target_link_libraries(cuda_emulation PUBLIC graphopt_torch)
target_compile_options(cuda_emulation PUBLIC -Wno-unknown-pragmas)
# The stand-ins for NVIDIA's libraries must stay inside their tensors too.
set_property(SOURCE attention.cpp convolution.cpp cublaslt.cpp PROPERTY COMPILE_OPTIONS -fsanitize=address)

# Never built here: the target only shows these to clang-tidy.
file(GLOB runtime ../../../src/runtime/cuda/*.cpp)
list(FILTER runtime EXCLUDE REGEX cudnn_graphs.cpp$)
add_library(cuda_sources OBJECT EXCLUDE_FROM_ALL ${runtime} headers.cpp)
target_link_libraries(cuda_sources PRIVATE cuda_emulation)

# The one file that the emulation replaces is shown with NVIDIA's own headers, if they are here.
find_path(CUDNN_INCLUDE_DIR cudnn.h PATHS /usr/local/cuda/include)
if(CUDNN_INCLUDE_DIR AND GRAPHOPT_CUDNN_FRONTEND_DIR)
  add_library(cudnn_sources OBJECT EXCLUDE_FROM_ALL ../../../src/runtime/cuda/cudnn_graphs.cpp)
  target_include_directories(cudnn_sources PRIVATE ../../../src)
  target_include_directories(cudnn_sources SYSTEM PRIVATE ${CUDNN_INCLUDE_DIR} ${GRAPHOPT_CUDNN_FRONTEND_DIR})
endif()

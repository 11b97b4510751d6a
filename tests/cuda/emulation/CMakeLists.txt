add_library(cuda_emulation SHARED cublaslt.cpp cudnn.cpp stream.cpp threads.cpp)
target_include_directories(cuda_emulation PUBLIC include)
target_link_libraries(cuda_emulation PUBLIC graphopt_torch)
target_compile_options(cuda_emulation PUBLIC -Wno-unknown-pragmas)
# The stand-ins for NVIDIA's libraries must stay inside their tensors too.
set_property(SOURCE cublaslt.cpp cudnn.cpp PROPERTY COMPILE_OPTIONS -fsanitize=address)

# Never built here: the target only shows these to clang-tidy.
file(GLOB runtime ../../../src/runtime/cuda/*.cpp)
add_library(cuda_sources OBJECT EXCLUDE_FROM_ALL ${runtime} headers.cpp)
target_link_libraries(cuda_sources PRIVATE cuda_emulation)

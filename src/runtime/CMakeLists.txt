# Linked statically into each compiled library, which therefore outlives this release.
file(GLOB sources CONFIGURE_DEPENDS *.cpp attention/*.cpp convolution/*.cpp lookup/*.cpp
     matmul/*.cpp support/*.cpp)
file(GLOB onednn_sources CONFIGURE_DEPENDS onednn/*.cpp)
if(GRAPHOPT_ONEDNN_DIR)
  list(FILTER onednn_sources EXCLUDE REGEX absent.cpp$)
else()
  list(FILTER onednn_sources INCLUDE REGEX absent.cpp$)
  list(FILTER sources EXCLUDE REGEX /onednn.cpp$)
endif()
add_library(graphopt_runtime STATIC ${sources} ${onednn_sources})
target_include_directories(graphopt_runtime PUBLIC ${PROJECT_SOURCE_DIR}/src
                                                   ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(graphopt_runtime PUBLIC graphopt_abi OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS}
                                              $<$<BOOL:${GRAPHOPT_ONEDNN_DIR}>:DNNL::dnnl>
                                       PRIVATE nlohmann_json::nlohmann_json)
set_target_properties(graphopt_runtime PROPERTIES CXX_VISIBILITY_PRESET hidden)

# The kernels are compiled once per instruction set, and optimized in every kind of build.
file(GLOB kernel_sources CONFIGURE_DEPENDS kernels/*.cpp)
function(add_kernels isa)
  string(TOLOWER graphopt_kernels_${isa} target)
  add_library(${target} OBJECT ${kernel_sources})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(${target} PRIVATE GRAPHOPT_ISA=${isa})
  target_compile_options(${target} PRIVATE -O2 -ffp-contract=fast ${ARGN})
  set_target_properties(${target} PROPERTIES CXX_VISIBILITY_PRESET hidden)
  target_sources(graphopt_runtime PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(Baseline -march=x86-64 -mtune=generic)
  add_kernels(Avx2 -march=x86-64 -mtune=generic -mavx2 -mfma -mf16c)
  add_kernels(Avx512 -march=x86-64-v4 -mtune=generic)
  set(kernel_sources kernels/words.cpp)
  add_kernels(Avx512Vnni -march=x86-64-v4 -mtune=generic -mavx512vnni)
  add_kernels(Avx512Bf16 -march=x86-64-v4 -mtune=generic -mavx512vnni -mavx512bf16)
else()
  add_kernels(Baseline)
endif()

# nvcc compiles the GPU's part when a library needs it, so that is installed as source.
file(GLOB cuda_sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} cuda/*)
foreach(file IN LISTS cuda_sources ITEMS description_encoding.h descriptions.h device.h failure.h
        holder.h kernel_call.h native_call.h program.h routine.h ../support/size_arithmetic.h ../bridge/bridge.h)
  configure_file(${file} ${PROJECT_BINARY_DIR}/lib/graphopt/src/runtime/${file} COPYONLY)
endforeach()

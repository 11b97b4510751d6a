# Each folder may include only those before it.
set(layers support libtorch ir format loops ops targets passes autodiff rules frontend codegen verify report deploy driver)
list(TRANSFORM layers APPEND "/*.cpp" OUTPUT_VARIABLE patterns)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${patterns})
list(FILTER sources EXCLUDE REGEX "/(frontend/torch|libtorch/forwarder)/[^/]*$")

add_library(graphopt SHARED ${sources})
add_library(graphopt::graphopt ALIAS graphopt)
target_include_directories(graphopt PRIVATE . ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(graphopt PUBLIC graphopt_abi
                      PRIVATE fmt::fmt nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
# glibc has base64 in libresolv. It has iconv too, but conda's <iconv.h> wants conda's libiconv.
find_library(GRAPHOPT_ICONV iconv)
target_link_libraries(graphopt PRIVATE resolv $<$<BOOL:${GRAPHOPT_ICONV}>:${GRAPHOPT_ICONV}>)
target_compile_features(graphopt PUBLIC cxx_std_20)
target_compile_options(graphopt PRIVATE -fno-semantic-interposition)
if(GRAPHOPT_FUZZ)
  target_compile_options(graphopt PRIVATE -fsanitize=fuzzer-no-link)
endif()
# g++ sees uninitialized members in every move of a std::variant.
target_compile_options(graphopt PUBLIC $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
set_property(SOURCE support/stable_hash.cpp PROPERTY INCLUDE_DIRECTORIES ${GRAPHOPT_XXHASH_DIR})

function(define_in source)
  set_property(SOURCE ${source} APPEND PROPERTY COMPILE_DEFINITIONS ${ARGN})
endfunction()
define_in(support/version.cpp GRAPHOPT_VERSION="${PROJECT_VERSION}")
# Compiled libraries are built by this compiler, and find oneDNN where this build does.
define_in(support/process.cpp GRAPHOPT_DEFAULT_CXX="${CMAKE_CXX_COMPILER}")
define_in(codegen/cpu/backend.cpp GRAPHOPT_ONEDNN_DIR="${GRAPHOPT_ONEDNN_DIR}")
define_in(deploy/surroundings.cpp GRAPHOPT_ONEDNN_DIR="${GRAPHOPT_ONEDNN_DIR}"
          GRAPHOPT_ONEDNN_VERSION="${dnnl_VERSION}")
define_in(codegen/cuda/toolchain.cpp GRAPHOPT_CUDNN_FRONTEND_VERSION="${GRAPHOPT_CUDNN_FRONTEND_VERSION}")
set(torch_folder "")
if(Libtorch_FOUND)
  cmake_path(GET Libtorch_INCLUDE_DIR PARENT_PATH torch_folder)
endif()
define_in(libtorch/installation.cpp GRAPHOPT_CONFIGURED_TORCH="${torch_folder}"
          GRAPHOPT_CONFIGURED_TORCH_VERSION="${Libtorch_VERSION}")
# Where `graphopt setup` keeps parts, from lib/. pip removes only its own files, so in a wheel they
# stay out of the package, whose leftover folder would still be importable.
if(SKBUILD)
  define_in(libtorch/parts.cpp GRAPHOPT_BUILT_PARTS="../../../graphopt.parts")
else()
  define_in(libtorch/parts.cpp GRAPHOPT_BUILT_PARTS="graphopt/built")
endif()

include(Embed)
set(cpu codegen/cpu/prelude)
set(cuda codegen/cuda/prelude)
embed(graphopt embedded_headers.h
      "kCommonHeaders runtime/kernel_call.h runtime/quick_draw.h support/size_arithmetic.h \
       codegen/prelude/integers.h support/float8.h"
      "kCpuHeaders ${cpu}/vectors.h ${cpu}/memory.h ${cpu}/arithmetic.h \
       ${cpu}/elementary.h codegen/prelude/threefry.h ${cpu}/random.h"
      "kCudaHeaders runtime/cuda/launch.h ${cuda}/arithmetic.h ${cuda}/memory.h \
       ${cuda}/collectives.h codegen/prelude/threefry.h ${cuda}/random.h"
      "kCudaHalfHeaders runtime/cuda/halves.h"
      "kTableHeaders runtime/program.h")
# The GPU's attention, which is installed as source, includes this one too.
configure_file(runtime/quick_draw.h ${PROJECT_BINARY_DIR}/lib/graphopt/src/runtime/quick_draw.h
               COPYONLY)
embed(graphopt embedded_rules.h "kStandardPatterns rules/language/std.rules")
embed(graphopt embedded_page.h
      "kPageHtml report/page/page.html" "kPageStyle report/page/page.css"
      "kPageScript report/page/elements.js report/page/diagram.js report/page/lists.js report/page/page.js")

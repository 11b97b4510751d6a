# The three parts that include libtorch's headers: the bridge, the readers and the Python extension.
# They are installed as source, and src/libtorch builds them for whichever PyTorch it finds. If CMake
# has found one, it also builds them for that one now, as src/libtorch/recipes.cpp would.

# What compiled libraries link in the bridge's place. It needs no PyTorch to be built.
add_library(graphopt_torch SHARED src/libtorch/forwarder/forwarder.cpp)
target_include_directories(graphopt_torch PUBLIC src)
target_link_libraries(graphopt_torch PUBLIC graphopt_abi PRIVATE ${CMAKE_DL_LIBS})
set(exports ${PROJECT_SOURCE_DIR}/src/bridge/exports.map)
target_link_options(graphopt_torch PRIVATE LINKER:--version-script=${exports})

# The readers pass JSON values to libgraphopt, so they must have the very headers that it had.
get_target_property(json_folders nlohmann_json::nlohmann_json INTERFACE_INCLUDE_DIRECTORIES)
list(TRANSFORM json_folders REPLACE "^\\$<BUILD_INTERFACE:(.*)>$" "\\1")
find_file(json_header nlohmann/json.hpp PATHS ${json_folders} NO_DEFAULT_PATH NO_CACHE REQUIRED)
cmake_path(GET json_header PARENT_PATH GRAPHOPT_JSON_HEADERS)

# The build tree links to the sources that an installation has copies of.
set(parts ${PROJECT_BINARY_DIR}/lib/graphopt/parts)
file(MAKE_DIRECTORY ${parts}/python ${parts}/third_party)
foreach(folder src include python/native)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${folder} ${parts}/${folder} SYMBOLIC)
endforeach()
file(CREATE_LINK ${GRAPHOPT_JSON_HEADERS} ${parts}/third_party/nlohmann SYMBOLIC)

set(GRAPHOPT_PREBUILT_PARTS "")
if(NOT Libtorch_FOUND)
  return()
endif()

# add_part(TARGET FOLDER LIBRARY...) compiles the folder as one unit.
function(add_part target folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_library(${target} MODULE ${sources})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 EXPORT_COMPILE_COMMANDS OFF
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/graphopt/prebuilt)
  # Never built: it shows each file by itself to clang-tidy and to editors.
  add_library(${target}_files OBJECT EXCLUDE_FROM_ALL ${sources})
  foreach(each ${target} ${target}_files)
    target_include_directories(${each} PRIVATE src)
    target_link_libraries(${each} PRIVATE graphopt_abi Libtorch::cpu ${CMAKE_DL_LIBS} ${ARGN})
  endforeach()
  set(GRAPHOPT_PREBUILT_PARTS ${GRAPHOPT_PREBUILT_PARTS} ${target} PARENT_SCOPE)
endfunction()

add_part(graphopt_bridge src/bridge nlohmann_json::nlohmann_json)
target_link_options(graphopt_bridge PRIVATE LINKER:--version-script=${exports})
# Bundles ship the bridge, whose assertions would otherwise name the folders that it was built in.
foreach(folder ${PROJECT_SOURCE_DIR} ${Libtorch_INCLUDE_DIR})
  target_compile_options(graphopt_bridge PRIVATE -fmacro-prefix-map=${folder}/=)
endforeach()
add_dependencies(graphopt_torch graphopt_bridge)

# libtorch's headers may bring another version of fmt than the library that is installed.
add_part(graphopt_readers src/frontend/torch graphopt fmt::fmt-header-only nlohmann_json::nlohmann_json)
target_link_options(graphopt_readers PRIVATE LINKER:--no-undefined)
target_compile_options(graphopt_readers PRIVATE -O0)
add_dependencies(graphopt_cli graphopt_readers)

if(GRAPHOPT_BUILD_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  # The extension must use PyTorch's own pybind11, which PyPI's package has among its headers.
  if(NOT EXISTS ${Libtorch_INCLUDE_DIR}/pybind11)
    find_package(pybind11 REQUIRED)
  endif()
  add_part(_graphopt python/native Libtorch::python Python::Module $<TARGET_NAME_IF_EXISTS:pybind11::headers>)
  list(GET Python_INCLUDE_DIRS 0 python_headers)
  cmake_path(GET python_headers FILENAME python_name)
  set_target_properties(_graphopt PROPERTIES PREFIX "" SUFFIX .${python_name}.so CXX_VISIBILITY_PRESET hidden)
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
# The extension must use PyTorch's own pybind11, which PyPI's package has among its headers.
if(NOT EXISTS ${Libtorch_INCLUDE_DIR}/pybind11)
  find_package(pybind11 REQUIRED)
endif()

set(site ${PROJECT_BINARY_DIR}/python)

file(GLOB extension_sources CONFIGURE_DEPENDS native/*.cpp)
Python_add_library(_graphopt MODULE WITH_SOABI ${extension_sources})
target_include_directories(_graphopt PRIVATE ${PROJECT_SOURCE_DIR}/src
                                             ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(_graphopt PRIVATE Libtorch::python graphopt_abi $<TARGET_NAME_IF_EXISTS:pybind11::headers>
                                        ${CMAKE_DL_LIBS})
set_target_properties(_graphopt PROPERTIES CXX_VISIBILITY_PRESET hidden
                                           LIBRARY_OUTPUT_DIRECTORY ${site})

# With this folder on PYTHONPATH, torch.compile finds the backend as it would an installed one.
set(dist_info ${site}/graphopt-${PROJECT_VERSION}.dist-info)
file(WRITE ${dist_info}/METADATA
     "Metadata-Version: 2.1\nName: graphopt\nVersion: ${PROJECT_VERSION}\n")
file(WRITE ${dist_info}/entry_points.txt
     "[torch_dynamo_backends]\ngraphopt = graphopt._backend.entry:compile_graph\n")

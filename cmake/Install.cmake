# Everything is found relative to libgraphopt, so the installed tree may be moved.
if(SKBUILD)
  # In a wheel, PyTorch is a neighbour of the package.
  set(home graphopt/native/)
  set(library_path $ORIGIN $ORIGIN/../../../torch/lib)
  set_target_properties(_graphopt PROPERTIES INSTALL_RPATH $ORIGIN/torch/lib)
  install(TARGETS _graphopt DESTINATION .)
  install(FILES python/_graphopt_cli.py python/_graphopt.pyi DESTINATION .)
else()
  set(home "")
  cmake_path(GET Libtorch_CPU_LIBRARY PARENT_PATH torch_libraries)
  set(library_path $ORIGIN ${torch_libraries})
endif()
# Bundles ship the bridge, whose assertions would otherwise name the folders that it was built in.
foreach(folder ${PROJECT_SOURCE_DIR} ${Libtorch_INCLUDE_DIR})
  target_compile_options(graphopt_torch PRIVATE -fmacro-prefix-map=${folder}/=)
endforeach()
set(libraries graphopt graphopt_torch graphopt_readers)
set_target_properties(${libraries} PROPERTIES INSTALL_RPATH "${library_path}")
set_target_properties(graphopt_cli PROPERTIES INSTALL_RPATH $ORIGIN/../lib)
set_target_properties(graphopt graphopt_cli PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

target_include_directories(graphopt_abi INTERFACE $<INSTALL_INTERFACE:${home}include>
                                                  $<INSTALL_INTERFACE:${home}lib/graphopt/include>)
install(TARGETS graphopt graphopt_abi graphopt_cli EXPORT graphopt
        RUNTIME DESTINATION ${home}bin LIBRARY DESTINATION ${home}lib)
install(TARGETS graphopt_torch graphopt_readers graphopt_runtime DESTINATION ${home}lib)
install(DIRECTORY include/graphopt DESTINATION ${home}include)
install(DIRECTORY ${PROJECT_BINARY_DIR}/lib/graphopt DESTINATION ${home}lib)

include(CMakePackageConfigHelpers)
set(package ${home}lib/cmake/graphopt)
set(built_package ${PROJECT_BINARY_DIR}/lib/cmake/graphopt)
write_basic_package_version_file(${built_package}/graphoptConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT graphopt NAMESPACE graphopt:: FILE graphoptTargets.cmake DESTINATION ${package})
install(FILES cmake/graphoptConfig.cmake cmake/GraphoptAddLibrary.cmake
              ${built_package}/graphoptConfigVersion.cmake DESTINATION ${package})

# The build tree is a package too.
export(EXPORT graphopt NAMESPACE graphopt:: FILE ${built_package}/graphoptTargets.cmake)
foreach(file graphoptConfig.cmake GraphoptAddLibrary.cmake)
  configure_file(cmake/${file} ${built_package}/${file} COPYONLY)
endforeach()

# Everything is found relative to libgraphopt, so the installed tree may be moved.
if(SKBUILD)
  set(home graphopt/native/)
  install(FILES python/_graphopt_cli.py python/_graphopt.pyi DESTINATION .)
else()
  set(home "")
endif()
set_target_properties(graphopt PROPERTIES INSTALL_RPATH $ORIGIN)
set_target_properties(graphopt_cli PROPERTIES INSTALL_RPATH $ORIGIN/../lib)
set_target_properties(graphopt graphopt_cli graphopt_torch PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

target_include_directories(graphopt_abi INTERFACE $<INSTALL_INTERFACE:${home}include>
                                                  $<INSTALL_INTERFACE:${home}lib/graphopt/include>)
install(TARGETS graphopt graphopt_abi graphopt_cli EXPORT graphopt
        RUNTIME DESTINATION ${home}bin LIBRARY DESTINATION ${home}lib)
install(TARGETS graphopt_torch graphopt_runtime DESTINATION ${home}lib)
install(DIRECTORY include/graphopt DESTINATION ${home}include)
install(DIRECTORY ${PROJECT_BINARY_DIR}/lib/graphopt/include ${PROJECT_BINARY_DIR}/lib/graphopt/src
        DESTINATION ${home}lib/graphopt)
install(DIRECTORY ${PROJECT_BINARY_DIR}/lib/graphopt/cudnn_frontend DESTINATION ${home}lib/graphopt OPTIONAL)

# See TorchParts.cmake.
set(parts ${home}lib/graphopt/parts)
install(DIRECTORY include src DESTINATION ${parts} FILES_MATCHING PATTERN *.h)
install(DIRECTORY src/bridge DESTINATION ${parts}/src)
install(DIRECTORY src/frontend/torch DESTINATION ${parts}/src/frontend)
install(DIRECTORY python/native DESTINATION ${parts}/python)
install(DIRECTORY ${GRAPHOPT_JSON_HEADERS} DESTINATION ${parts}/third_party)
if(GRAPHOPT_PREBUILT_PARTS)
  cmake_path(GET Libtorch_CPU_LIBRARY PARENT_PATH torch_libraries)
  set_target_properties(${GRAPHOPT_PREBUILT_PARTS} PROPERTIES INSTALL_RPATH "$ORIGIN/../..;${torch_libraries}")
  install(TARGETS ${GRAPHOPT_PREBUILT_PARTS} DESTINATION ${home}lib/graphopt/prebuilt)
endif()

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

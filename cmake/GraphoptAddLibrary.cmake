# graphopt_add_library(NAME INPUT file [RULES file...] [PLUGINS target-or-file...] [OPTIONS flag...])
#
# Builds NAME.so in the current binary folder as part of `all`, and again whenever one of its files
# or graphopt changes. NAME is an imported library that programs link for graphopt_entry.
function(graphopt_add_library name)
  cmake_parse_arguments(PARSE_ARGV 1 given "" INPUT "RULES;PLUGINS;OPTIONS")
  if(NOT given_INPUT OR given_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "usage: graphopt_add_library(NAME INPUT file [RULES ...] [PLUGINS ...] [OPTIONS ...])")
  endif()
  set(library ${CMAKE_CURRENT_BINARY_DIR}/${name}.so)
  cmake_path(ABSOLUTE_PATH given_INPUT)
  set(sources ${given_INPUT})
  set(flags "")
  foreach(file IN LISTS given_RULES)
    cmake_path(ABSOLUTE_PATH file)
    list(APPEND sources ${file})
    list(APPEND flags --rules ${file})
  endforeach()
  foreach(plugin IN LISTS given_PLUGINS)
    if(TARGET ${plugin})
      list(APPEND flags --plugin $<TARGET_FILE:${plugin}>)
    else()
      cmake_path(ABSOLUTE_PATH plugin)
      list(APPEND flags --plugin ${plugin})
    endif()
    list(APPEND sources ${plugin})
  endforeach()
  # CMake reads the depfile itself, whatever the generator, and by much the same rules as ninja.
  list(APPEND flags --depfile-for ninja)
  add_custom_command(
    OUTPUT ${library} DEPENDS ${sources} DEPFILE ${library}.d
    COMMAND graphopt::cli ${given_INPUT} -o ${library} --depfile ${library}.d ${flags} ${given_OPTIONS}
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR} COMMENT "Compiling ${name} with graphopt" VERBATIM)
  add_custom_target(${name}_compiled ALL DEPENDS ${library})
  add_library(${name} SHARED IMPORTED GLOBAL)
  set_target_properties(${name} PROPERTIES IMPORTED_LOCATION ${library})
  target_link_libraries(${name} INTERFACE graphopt::abi)
  add_dependencies(${name} ${name}_compiled)
endfunction()

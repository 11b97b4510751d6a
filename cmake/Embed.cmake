# embed(TARGET HEADER "NAME FILE..."...) generates HEADER, in which each NAME is the text of its
# files, without the lines that include each other.
if(NOT CMAKE_SCRIPT_MODE_FILE)
  function(embed target header)
    set(files "")
    foreach(entry IN LISTS ARGN)
      separate_arguments(words UNIX_COMMAND ${entry})
      list(POP_FRONT words)
      list(APPEND files ${words})
    endforeach()
    set(output ${CMAKE_CURRENT_BINARY_DIR}/${header})
    add_custom_command(
      OUTPUT ${output} DEPENDS ${files} ${CMAKE_CURRENT_FUNCTION_LIST_FILE}
      COMMAND ${CMAKE_COMMAND} -DOUTPUT=${output} "-DENTRIES=${ARGN}" -P ${CMAKE_CURRENT_FUNCTION_LIST_FILE}
      WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR} VERBATIM)
    target_sources(${target} PRIVATE ${output})
  endfunction()
  return()
endif()

file(WRITE ${OUTPUT} "#pragma once\n")
foreach(entry IN LISTS ENTRIES)
  separate_arguments(files UNIX_COMMAND ${entry})
  list(POP_FRONT files name)
  set(text "")
  foreach(file IN LISTS files)
    file(READ ${file} contents)
    string(REGEX REPLACE "#(pragma once|include \")[^\n]*\n" "" contents "${contents}")
    string(APPEND text "\nR\"graphopt(${contents})graphopt\"")
  endforeach()
  file(APPEND ${OUTPUT} "inline constexpr const char* ${name} =${text};\n")
endforeach()

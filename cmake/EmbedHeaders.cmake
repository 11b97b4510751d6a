# Writes OUTPUT, which defines the headers that generated source starts with as strings.
# Run with -P from src/.
function(embed name)
  set(text "")
  foreach(header IN LISTS ARGN)
    file(READ ${header} contents)
    string(REGEX REPLACE "#(pragma once|include)[^\n]*\n" "" contents "${contents}")
    string(APPEND text "\nR\"graphopt(\n${contents})graphopt\"")
  endforeach()
  file(APPEND ${OUTPUT} "inline constexpr const char* ${name} =${text};\n")
endfunction()

set(prelude codegen/cpu/prelude)
file(WRITE ${OUTPUT} "#pragma once\n")
embed(kCommonHeaders runtime/kernel_call.h ${prelude}/integers.h)
embed(kKernelHeaders ${prelude}/vectors.h ${prelude}/memory.h ${prelude}/arithmetic.h
      ${prelude}/elementary.h ${prelude}/random.h)
embed(kTableHeaders runtime/program.h)

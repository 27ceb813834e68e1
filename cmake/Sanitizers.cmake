# For the presets with sanitizers, under which one instruction set's kernels take minutes to compile. Those that will
# not run are compiled plainly. NYBBLE_SANITIZED is `scalar`, or `native` for all that this processor runs.
function(macros_with result)
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -march=native ${ARGN} -dM -E -x c++ /dev/null OUTPUT_VARIABLE macros)
  set(${result} "${macros}" PARENT_SCOPE)
endfunction()

macros_with(native)
foreach(target IN LISTS NYBBLE_TARGETS)
  macros_with(needed ${NYBBLE_FLAGS_${target}})
  if(target STREQUAL "scalar" OR (NYBBLE_SANITIZED STREQUAL "native" AND needed STREQUAL native))
    message(STATUS "nybble's kernels under sanitizers: ${target}")
  else()
    target_compile_options(nybble_${target} PRIVATE -O0 -g0 -fno-sanitize=all)
  endif()
endforeach()

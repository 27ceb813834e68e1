# Shortens the build of `make demo`, which passes this file as CMAKE_PROJECT_nybble_INCLUDE. The kernels that it keeps
# are compiled as in any other build.

# Each format costs seconds, so the kernels find a list of only those that a model in Q4_K_M has.
function(nybble_keep_formats)
  set(path ${PROJECT_SOURCE_DIR}/src/formats/list.hpp)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
  file(READ ${path} all)
  string(REGEX REPLACE "FormatList<Float32,[^>]+>" "FormatList<Float32, Float16, BFloat16, Q50, Q80, Q4K, Q5K, Q6K>" few
    "${all}")
  if(few STREQUAL all)
    message(FATAL_ERROR "${path} no longer lists the formats as tools/demo.cmake expects")
  endif()
  file(CONFIGURE OUTPUT few/formats/list.hpp CONTENT "@few@" @ONLY)
  foreach(target IN LISTS NYBBLE_COMPILED_TARGETS NYBBLE_MATRIX_UNIT)
    target_include_directories(nybble_${target} BEFORE PRIVATE ${PROJECT_BINARY_DIR}/few)
  endforeach()
endfunction()

function(nybble_hurry)
  nybble_keep_formats()

  # The library's many small files spend a third of their time on the same standard headers.
  target_precompile_headers(nybble PRIVATE <algorithm> <array> <cmath> <functional> <locale> <memory> <mutex> <optional>
    <span> <sstream> <vector>)
  target_precompile_headers(_core PRIVATE python/bindings/bindings.hpp)
  target_compile_options(nybble PRIVATE -O2)
endfunction()

cmake_language(DEFER CALL nybble_hurry)

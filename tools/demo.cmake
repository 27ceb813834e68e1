# Shortens the build of `make demo`, which passes this file as CMAKE_PROJECT_nybble_INCLUDE. The kernels are compiled as
# in any other build.
function(nybble_hurry)
  # The library's many small files spend a third of their time on the same standard headers.
  target_precompile_headers(nybble PRIVATE <algorithm> <array> <cmath> <functional> <locale> <memory> <mutex> <optional>
    <span> <sstream> <vector>)
  target_precompile_headers(_core PRIVATE python/bindings/bindings.hpp)
  target_compile_options(nybble PRIVATE -O2)

  # One file of kernels takes longer than all of those together. Ninja would start it after them, so they leave a job
  # free for it.
  if(JOBS GREATER 1)
    math(EXPR others "${JOBS} - 1")
    set_property(GLOBAL APPEND PROPERTY JOB_POOLS small_files=${others})
    set_target_properties(nybble _core PROPERTIES JOB_POOL_COMPILE small_files)
  endif()
endfunction()

cmake_language(DEFER CALL nybble_hurry)

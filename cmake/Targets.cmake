# Compiles the kernels once per instruction set, into one library. src/runtime/isa.hpp chooses among them at run time.

function(nybble_add_target name)
  add_library(nybble_${name} OBJECT src/formats/codec_target.cpp src/backends/cpu/kernels_target.cpp)
  nybble_internal(nybble_${name})
  target_compile_definitions(nybble_${name} PRIVATE NYB_TARGET=${name} NYB_TARGET_HEADER="simd/${name}.hpp")
  # Optimized in every build type: the kernels rely on inlining (see src/simd/simd.hpp).
  target_compile_options(nybble_${name} PRIVATE -O2 ${ARGN})
  target_sources(nybble PRIVATE $<TARGET_OBJECTS:nybble_${name}>)
  set(NYBBLE_TARGETS ${NYBBLE_TARGETS} ${name} PARENT_SCOPE)
endfunction()

nybble_add_target(scalar)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  nybble_add_target(avx2 -mavx2 -mfma -mf16c)
  nybble_add_target(avx512 -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
endif()

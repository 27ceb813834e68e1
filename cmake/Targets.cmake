# Compiles the kernels once per instruction set, into one library. src/runtime/isa.hpp chooses among them at run time.

# An object library of the given sources, over the primitives of one instruction set and in its namespace.
function(nybble_objects_for name library)
  add_library(${library} OBJECT ${ARGN})
  nybble_internal(${library})
  target_compile_definitions(${library} PRIVATE NYB_TARGET=${name} NYB_TARGET_HEADER="simd/${name}.hpp")
  # Optimized in every build type: the kernels rely on inlining (see src/simd/simd.hpp).
  target_compile_options(${library} PRIVATE -O2 ${NYBBLE_FLAGS_${name}})
endfunction()

# The arguments after the name are its compiler flags.
macro(nybble_add_target name)
  list(APPEND NYBBLE_TARGETS ${name})
  set(NYBBLE_FLAGS_${name} ${ARGN})
  nybble_objects_for(${name} nybble_${name} src/backends/cpu/kernels/blocks_target.cpp src/backends/cpu/kernels/affine_target.cpp
    src/backends/cpu/kernels/unary_target.cpp src/backends/cpu/kernels/ceilings_target.cpp src/formats/codec_target.cpp
    src/quantize/quantizer_target.cpp)
  list(APPEND NYBBLE_KERNEL_OBJECTS $<TARGET_OBJECTS:nybble_${name}>)
endmacro()

nybble_add_target(scalar)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  nybble_add_target(avx2 -mavx2 -mfma -mf16c)
  nybble_add_target(avxvnni -mavx2 -mfma -mf16c -mavxvnni)
  nybble_add_target(avx512bw -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  nybble_add_target(avx512 ${NYBBLE_FLAGS_avx512bw} -mavx512vnni)
  # clang-tidy need not read the same kernels again. It meets these sets' primitives in the tests.
  set_target_properties(nybble_scalar nybble_avx2 nybble_avxvnni nybble_avx512bw PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
elseif(APPLE)
  nybble_add_target(neon)  # every Mac with an Arm processor has the dot products
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)$")
  # GCC 12's scheduling before register allocation doubles the spills in the kernels of formats with offsets.
  nybble_add_target(neon -march=armv8.2-a+dotprod $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
endif()

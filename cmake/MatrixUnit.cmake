# Adds the kernels of the architecture's matrix unit (see src/runtime/matrix_unit.hpp), unless the build leaves out
# the instruction set that they build on.
if("avx512" IN_LIST NYBBLE_TARGETS)
  target_sources(nybble PRIVATE src/runtime/amx.cpp)
endif()
if("avx512" IN_LIST NYBBLE_COMPILED_TARGETS)
  set(NYBBLE_MATRIX_UNIT amx)
  set(NYBBLE_FLAGS_amx ${NYBBLE_FLAGS_avx512} -mamx-tile -mamx-int8)
elseif("neon" IN_LIST NYBBLE_COMPILED_TARGETS)
  set(NYBBLE_MATRIX_UNIT i8mm)
  string(REPLACE "+dotprod" "+dotprod+i8mm" NYBBLE_FLAGS_i8mm "${NYBBLE_FLAGS_neon}")
  if(APPLE)
    set(NYBBLE_FLAGS_i8mm "SHELL:-Xclang -target-feature -Xclang +i8mm")  # the one spelling that Zig takes too
  endif()
else()
  set(NYBBLE_MATRIX_UNIT "")
endif()
if(NYBBLE_KERNELS STREQUAL "native" AND NOT NYBBLE_BUILD_TESTS)  # the tests emulate one that the processor lacks
  nybble_keep_native(NYBBLE_MATRIX_UNIT)
endif()
if(NOT NYBBLE_MATRIX_UNIT)
  return()
endif()

nybble_objects_for(${NYBBLE_MATRIX_UNIT} nybble_${NYBBLE_MATRIX_UNIT} src/backends/cpu/kernels/matrix_unit_target.cpp)
target_sources(nybble PRIVATE $<TARGET_OBJECTS:nybble_${NYBBLE_MATRIX_UNIT}>)
set_property(SOURCE src/runtime/isa.cpp src/backends/cpu/schedule/matrix_unit.cpp APPEND PROPERTY
  COMPILE_DEFINITIONS NYB_MATRIX_UNIT=${NYBBLE_MATRIX_UNIT})

# A test that lacks an optional tool is skipped with the reason. In CI nothing is optional.
function(add_missing_test name reason)
  add_test(NAME ${name} COMMAND sh -c "echo \"SKIPPED every check: $0\"; test -z \"$CI\" && exit 77" "${reason}")
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
endfunction()

# Adds a test that runs the GoogleTest cases that match a filter, and fails if none does. The command comes last.
function(add_filtered_test name filter)
  add_test(NAME ${name} COMMAND ${ARGN} --gtest_filter=${filter})
  set_tests_properties(${name} PROPERTIES FAIL_REGULAR_EXPRESSION "Running 0 tests")
endfunction()

# `make test` builds only these programs. Which of them exist depends on the tools that are installed.
set(quick nybble_tests nybble_digest nybble_tests_emulated_avxvnni nybble_digest_emulated_avxvnni
  nybble_tests_emulated_amx nybble_digest_emulated_amx nybble_runner_checks
  nybble_emulated_checks nybble_opencl_checks nybble_ascend_model_checks _core nybble_tested_core)
list(TRANSFORM quick REPLACE ".+" "$<TARGET_NAME_IF_EXISTS:\\0>")
add_custom_target(nybble_quick DEPENDS ${quick})

foreach(target IN LISTS NYBBLE_TARGETS NYBBLE_MATRIX_UNIT)
  add_test(NAME symbols_${target} COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DTARGET=${target}
    "-DOBJECTS=$<TARGET_OBJECTS:nybble_${target}>" -P ${CMAKE_CURRENT_SOURCE_DIR}/check_symbols.cmake)
endforeach()

if(NYBBLE_GOOGLETEST_SOURCES)
  set(INSTALL_GTEST OFF CACHE BOOL "")
  add_subdirectory(${NYBBLE_GOOGLETEST_SOURCES} googletest EXCLUDE_FROM_ALL)
  foreach(library gtest gtest_main gmock)
    target_compile_options(${library} PRIVATE -O0)  # quicker to build
  endforeach()
else()
  find_package(GTest)
endif()
if(NOT TARGET GTest::gmock)
  add_missing_test(library "GoogleTest is not installed")
  return()
endif()

add_library(nybble_tests_objects OBJECT allocations.cpp api_test.cpp balance_test.cpp files_test.cpp gguf_test.cpp
  grouped_test.cpp kernels_test.cpp layers_test.cpp matrix_unit_test.cpp plan_test.cpp primitives_test.cpp reference.cpp
  reference_blocks.cpp shortage_test.cpp stack_test.cpp stop_test.cpp system_calls.cpp tensor_test.cpp)
nybble_internal(nybble_tests_objects)
target_link_libraries(nybble_tests_objects PUBLIC nybble GTest::gmock GTest::gtest_main)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # The library's linux_limits.cpp is compiled into the tests again, because a shared library does not export it.
  target_sources(nybble_tests_objects PRIVATE linux_limits_test.cpp ${system_dir}/linux_limits.cpp)
  target_link_options(nybble_tests_objects PUBLIC LINKER:--wrap=mmap,--wrap=munmap,--wrap=pthread_create)
elseif(WIN32)
  target_compile_definitions(nybble_tests_objects PRIVATE NOMINMAX WIN32_LEAN_AND_MEAN)
endif()
foreach(target IN LISTS NYBBLE_TARGETS)
  nybble_objects_for(${target} nybble_primitives_${target} primitives_target.cpp)
  target_sources(nybble_tests_objects INTERFACE $<TARGET_OBJECTS:nybble_primitives_${target}>)
endforeach()
# The tests spend their time in the library and the reference. Optimizing the rest would only slow the build.
target_compile_options(nybble_tests_objects PRIVATE -O0)
set_source_files_properties(reference.cpp reference_blocks.cpp PROPERTIES COMPILE_OPTIONS -O3)
if(CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  set_source_files_properties(stack_test.cpp PROPERTIES COMPILE_DEFINITIONS NYB_SANITIZED)
endif()

add_library(nybble_digest_objects OBJECT digest.cpp)
nybble_internal(nybble_digest_objects)
target_link_libraries(nybble_digest_objects PUBLIC nybble)

# Links nybble_tests<suffix> and nybble_digest<suffix>, with any further objects.
function(add_programs suffix)
  foreach(program nybble_tests nybble_digest)
    add_executable(${program}${suffix})
    target_link_libraries(${program}${suffix} PRIVATE ${program}_objects ${ARGN})
  endforeach()
endfunction()
add_programs("")

if(NOT CMAKE_CROSSCOMPILING)
  set(NYBBLE_NATIVE_DIGEST $<TARGET_FILE:nybble_digest>)
endif()

# Adds kernels_<name>, and digest_<name>, which must print what scalar prints on the machine that builds.
#   ISA       the instruction set that must be in use
#   PROGRAMS  the suffix that add_programs was given
#   QEMU      an emulator and its processor, on which the library must choose ISA by itself
#   SMALL     runs only the short cases, since the others take a minute or more
function(add_kernel_tests name)
  cmake_parse_arguments(PARSE_ARGV 1 arg SMALL "ISA;PROGRAMS" QEMU)
  set(cases $<IF:$<BOOL:${arg_SMALL}>,*Kernels.Small*,*Kernels*>)
  if(arg_ISA STREQUAL NYBBLE_MATRIX_UNIT)
    set(cases *MatrixUnit*$<$<NOT:$<BOOL:${arg_SMALL}>>::*Kernels*>)
  endif()
  set(runner ${arg_QEMU})
  if(NOT runner)
    set(runner ${CMAKE_CROSSCOMPILING_EMULATOR})
  endif()
  add_filtered_test(kernels_${name} ${cases} ${runner} $<TARGET_FILE:nybble_tests${arg_PROGRAMS}>)
  set(digest ${runner} $<TARGET_FILE:nybble_digest${arg_PROGRAMS}>)
  add_test(NAME digest_${name} COMMAND ${CMAKE_COMMAND} -DISA=${arg_ISA} "-DDIGEST=${digest}"
    -DREFERENCE=${NYBBLE_NATIVE_DIGEST} -P ${CMAKE_CURRENT_SOURCE_DIR}/compare_digests.cmake)
  if(arg_QEMU)
    set_tests_properties(kernels_${name} digest_${name} PROPERTIES ENVIRONMENT_MODIFICATION NYBBLE_ISA=unset:)
  else()
    set_tests_properties(kernels_${name} digest_${name} PROPERTIES
      ENVIRONMENT NYBBLE_ISA=${arg_ISA} SKIP_REGULAR_EXPRESSION "this processor cannot run")
  endif()
endfunction()

if(CMAKE_CROSSCOMPILING AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # qemu 7.2 aborts when the child of a fork starts a thread. The test of stacks would take minutes there.
  add_filtered_test(library -*Kernels*:*MatrixUnit*:*Fork*:Stack.* nybble_tests)
  if("neon" IN_LIST NYBBLE_TARGETS)
    add_kernel_tests(on_cortex-a53 ISA scalar SMALL QEMU ${CMAKE_CROSSCOMPILING_EMULATOR} -cpu cortex-a53)
    add_kernel_tests(on_neoverse-n1 ISA neon SMALL QEMU ${CMAKE_CROSSCOMPILING_EMULATOR} -cpu neoverse-n1)
    add_kernel_tests(on_arm_with_i8mm ISA i8mm SMALL QEMU ${CMAKE_CROSSCOMPILING_EMULATOR} -cpu max,sve=off,pauth=off)
  endif()
  return()
endif()

add_filtered_test(library -*Kernels*:*MatrixUnit.*:MatrixUnit* nybble_tests)
foreach(target IN LISTS NYBBLE_COMPILED_TARGETS NYBBLE_MATRIX_UNIT)
  if(target STREQUAL "scalar")
    add_kernel_tests(scalar ISA scalar SMALL)
    add_filtered_test(kernels_scalar_large *Kernels*-*Kernels.Small* nybble_tests)
    set_tests_properties(kernels_scalar_large PROPERTIES ENVIRONMENT NYBBLE_ISA=scalar)
  else()
    add_kernel_tests(${target} ISA ${target})
  endif()
endforeach()

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # On Linux the tests of installing run the examples.
  add_executable(nybble_layer ${PROJECT_SOURCE_DIR}/examples/layer.c)
  target_link_libraries(nybble_layer PRIVATE nybble)
  add_test(NAME c_example COMMAND nybble_layer)
  set_tests_properties(c_example PROPERTIES PASS_REGULAR_EXPRESSION "^0.000.+32.000.+64.000.+96.000")
  if(APPLE AND CMAKE_CROSSCOMPILING)
    foreach(instruction sdot smmla)
      add_test(NAME linked_${instruction}
        COMMAND sh -c "llvm-objdump -d --mattr=+dotprod,+i8mm $0 | grep -q ${instruction}"
        $<TARGET_FILE:nybble_layer>)
    endforeach()
  endif()
  return()
endif()

# The cases that use threads, less those that fork, since ThreadSanitizer cannot follow the child.
if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=thread")
  foreach(cases *AndShares/q4_k *AndShares/int4* *Grouped* *Planned* Ceilings.* Errors.* Stopping.*)
    string(REGEX REPLACE "[^A-Za-z0-9_]" "" name ${cases})
    add_filtered_test(threads_${name} ${cases}-*Fork* nybble_tests)
    set_tests_properties(threads_${name} PROPERTIES ENVIRONMENT "NYBBLE_ISA=scalar;TSAN_OPTIONS=halt_on_error=1")
  endforeach()
endif()

if("avx2" IN_LIST NYBBLE_TARGETS)
  find_program(QEMU qemu-x86_64)
  if(QEMU)
    add_kernel_tests(on_qemu64 ISA scalar SMALL QEMU ${QEMU} -cpu qemu64)  # SSE3 alone
    add_kernel_tests(on_Haswell ISA avx2 SMALL QEMU ${QEMU} -cpu Haswell)
  else()
    add_missing_test(older_processors "qemu-user is not installed")
  endif()

  if(NOT BUILD_SHARED_LIBS)
    add_library(nybble_emulated_avxvnni OBJECT emulated_avxvnni.cpp)
    nybble_internal(nybble_emulated_avxvnni)
    add_programs(_emulated_avxvnni nybble_emulated_avxvnni)
    add_kernel_tests(emulated_avxvnni ISA avxvnni SMALL PROGRAMS _emulated_avxvnni)
  else()
    add_missing_test(emulated_avxvnni "it needs the static library")
  endif()
endif()

if(NYBBLE_MATRIX_UNIT STREQUAL "amx")
  if(NOT BUILD_SHARED_LIBS)
    add_library(nybble_emulated_amx OBJECT emulated_amx.cpp)
    nybble_internal(nybble_emulated_amx)
    target_link_options(nybble_emulated_amx INTERFACE LINKER:--wrap=syscall)
    add_programs(_emulated_amx nybble_emulated_amx)
    add_kernel_tests(emulated_amx ISA amx SMALL PROGRAMS _emulated_amx)
    add_filtered_test(trial_of_faulty_amx *MatrixUnit.EdgesOfTiles* nybble_tests_emulated_amx)
    set_tests_properties(trial_of_faulty_amx PROPERTIES
      ENVIRONMENT "NYBBLE_ISA=amx;NYBBLE_TEST_FAULTY_AMX=1" SKIP_REGULAR_EXPRESSION "this processor cannot run")
  else()
    add_missing_test(emulated_amx "it needs the static library")
  endif()
endif()

# A test that lacks an optional tool is skipped with the reason. In CI nothing is optional.
function(add_missing_test name reason)
  add_test(NAME "${name} (${reason})" COMMAND sh -c "test -z \"$CI\" && exit 77")
  set_tests_properties("${name} (${reason})" PROPERTIES SKIP_RETURN_CODE 77)
endfunction()

foreach(target IN LISTS NYBBLE_TARGETS)
  add_test(NAME symbols_${target} COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DTARGET=${target}
    "-DOBJECTS=$<TARGET_OBJECTS:nybble_${target}>" -P ${CMAKE_CURRENT_SOURCE_DIR}/check_symbols.cmake)
endforeach()

find_package(GTest)
if(NOT GTest_FOUND)
  add_missing_test(library "GoogleTest is not installed")
  return()
endif()

# cpu_limits.cpp is built in again because a shared library does not export it.
add_executable(nybble_tests allocations.cpp api_test.cpp cpu_limits_test.cpp gguf_test.cpp kernels_test.cpp
  plan_test.cpp reference.cpp ${PROJECT_SOURCE_DIR}/src/runtime/cpu_limits.cpp)
nybble_internal(nybble_tests)
target_link_libraries(nybble_tests PRIVATE nybble GTest::gmock GTest::gtest_main)

add_test(NAME library COMMAND nybble_tests --gtest_filter=-*Kernels*)
foreach(target IN LISTS NYBBLE_TARGETS)
  add_test(NAME kernels_${target} COMMAND nybble_tests --gtest_filter=*Kernels*)
  set_tests_properties(kernels_${target} PROPERTIES
    ENVIRONMENT NYBBLE_ISA=${target} SKIP_REGULAR_EXPRESSION "this processor cannot run")
endforeach()

if("avx2" IN_LIST NYBBLE_TARGETS)
  find_program(QEMU qemu-x86_64)
  if(QEMU)
    foreach(cpu qemu64 Haswell)  # SSE3 alone; AVX2 without AVX-512
      add_test(NAME kernels_on_${cpu} COMMAND ${QEMU} -cpu ${cpu} $<TARGET_FILE:nybble_tests> --gtest_filter=*Kernels.Small*)
    endforeach()
  else()
    add_missing_test(older_processors "qemu-user is not installed")
  endif()
endif()

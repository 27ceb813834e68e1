# libFuzzer's targets. `make fuzz` runs them at length, and the tests here for a moment, so that they keep working.
set_property(DIRECTORY PROPERTY LABELS fuzz)

# What guides the fuzzer. The kernels go without: they would be several times slower, and branch on little.
target_compile_options(nybble PRIVATE -fsanitize=fuzzer-no-link)

add_executable(nybble_fuzz_seeds seeds.cpp)
nybble_warnings(nybble_fuzz_seeds)
target_link_libraries(nybble_fuzz_seeds PRIVATE nybble)
add_test(NAME fuzz_seeds COMMAND nybble_fuzz_seeds seeds)
set_tests_properties(fuzz_seeds PROPERTIES FIXTURES_SETUP seeds)

foreach(name gguf mnn shapes)
  add_executable(nybble_fuzz_${name} ${name}.cpp heap_mappings.cpp)
  nybble_warnings(nybble_fuzz_${name})
  target_link_libraries(nybble_fuzz_${name} PRIVATE nybble)
  target_link_options(nybble_fuzz_${name} PRIVATE -fsanitize=fuzzer LINKER:--wrap=mmap,--wrap=munmap,--wrap=madvise)
  add_test(NAME fuzz_${name} COMMAND sh -c "$<TARGET_FILE:nybble_fuzz_${name}> -seed=1 -runs=3000 $(mktemp -d -p .) seeds/${name}")
  set_tests_properties(fuzz_${name} PROPERTIES FIXTURES_REQUIRED seeds)
endforeach()

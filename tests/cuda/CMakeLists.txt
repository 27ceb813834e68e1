# The checks of the CUDA back end, built twice: by nvcc for a GPU, and by the C++ compiler for the emulation.
# Every test here has the label cuda.
set_property(DIRECTORY PROPERTY LABELS cuda)

if(NYBBLE_HAS_CUDA)
  add_subdirectory(nvcc)
else()
  add_missing_test(nvcc "no suitable nvcc was found")
endif()

if(NOT NYBBLE_EMULATE_CUDA)
  return()
endif()
include(CheckCXXSourceCompiles)
set(sanitize -fsanitize=address,alignment -fno-sanitize-recover=all)
set(CMAKE_REQUIRED_LINK_OPTIONS ${sanitize})
check_cxx_source_compiles("int main() {}" NYBBLE_HAS_SANITIZERS)
if(BUILD_SHARED_LIBS OR NOT NYBBLE_HAS_SANITIZERS OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  add_missing_test(emulation "it needs x86-64, AddressSanitizer and the static library")
  return()
endif()

# Linked ahead of the static library, these objects take the place of its CUDA back end.
function(add_emulated_objects name)
  add_library(${name} OBJECT ${ARGN})
  set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CXX)
  nybble_internal(${name})
  target_include_directories(${name} BEFORE PRIVATE emulation)
  target_compile_definitions(${name} PRIVATE ${NYBBLE_CUDA_DEFINITIONS})
  target_compile_options(${name} PRIVATE -O1 -g1 -fno-strict-aliasing -Wno-unknown-pragmas ${sanitize})
  # With everything inlined, the kernels would take several times as long to compile.
  target_compile_options(${name} PRIVATE -Dalways_inline=unused -fno-inline-functions-called-once)
  target_link_libraries(${name} PUBLIC nybble)
  target_link_options(${name} PUBLIC ${sanitize})
endfunction()

set(untiled_sources ${NYBBLE_CUDA_SOURCES})
list(REMOVE_ITEM untiled_sources ${NYBBLE_TILE_SOURCES})
add_emulated_objects(nybble_emulation emulation/instructions.cpp emulation/runtime.cpp emulation/threads.cpp
  ${untiled_sources})
add_emulated_objects(nybble_emulated_tiles ${NYBBLE_TILE_SOURCES})
add_emulated_objects(nybble_emulated_check_objects engine_checks.cpp header_checks.cu product_checks.cpp
  search_checks.cpp)
set_source_files_properties(emulation/instructions.cpp emulation/threads.cpp PROPERTIES
  COMPILE_OPTIONS "-O3;-Ualways_inline")
set_source_files_properties(engine_checks.cpp search_checks.cpp PROPERTIES COMPILE_OPTIONS -O0)

add_executable(nybble_emulated_checks)
target_link_libraries(nybble_emulated_checks PRIVATE nybble_device_checks nybble_emulated_check_objects
  nybble_emulated_tiles nybble_emulation)
# The emulation is always there, so a family that skips all of its checks counts as failed.
foreach(family ${NYBBLE_CHECK_FAMILIES} engine header refusals searches tensor_cores tilings trials)
  add_test(NAME emulated_${family} COMMAND nybble_emulated_checks ${family}/)
endforeach()

# A build with the tests is never installed, so its extension can be the emulation's.
if(TARGET _core AND Python_EXECUTABLE AND NOT SKBUILD)
  target_link_libraries(_core PRIVATE nybble_emulated_tiles nybble_emulation)
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libasan.so OUTPUT_VARIABLE asan
    OUTPUT_STRIP_TRAILING_WHITESPACE)
  set_property(GLOBAL PROPERTY NYBBLE_PYTHON_ENVIRONMENT PYTHONPATH=${PROJECT_BINARY_DIR}/package
    "LD_PRELOAD=${asan} libstdc++.so.6" ASAN_OPTIONS=detect_leaks=0 NYBBLE_TESTED_CUDA=emulated
    OCL_ICD_VENDORS=${CMAKE_CURRENT_SOURCE_DIR}/emulation)  # which has no drivers
  function(add_python_test name tests)
    add_test(NAME ${name} COMMAND ${Python_EXECUTABLE} -m pytest -q -p no:cacheprovider --capture=sys -k "not opencl"
      ${PROJECT_SOURCE_DIR}/tests/python/${tests})
    get_property(environment GLOBAL PROPERTY NYBBLE_PYTHON_ENVIRONMENT)
    set_tests_properties(${name} PROPERTIES ENVIRONMENT "${environment}")
  endfunction()
  add_python_test(emulated_python_cuda devices/test_cuda.py)
  add_python_test(emulated_python_devices devices/test_devices.py)
  add_python_test(emulated_python_dlpack devices/test_dlpack.py)
  add_python_test(emulated_python_inputs devices/test_device_inputs.py)
  add_python_test(emulated_python_table ops/test_table.py::test_cell_on_a_device)
endif()

# The checks must fail, and print `symptom`, once `right` in the product's source has become `wrong`. Wrong sums must be
# caught by the library itself, at the kernel's first use.
function(add_mutant name file right wrong symptom)
  set(source ${PROJECT_SOURCE_DIR}/src/backends/cuda/product/${file})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
  file(READ ${source} original)
  string(REPLACE "${right}" "${wrong}" mutated "${original}")
  if(mutated STREQUAL original)
    message(FATAL_ERROR "${source} no longer has '${right}'")
  endif()
  file(CONFIGURE OUTPUT ${name}/backends/cuda/product/${file} CONTENT "@mutated@" @ONLY)
  add_emulated_objects(nybble_${name}_objects mutant.cpp)
  target_include_directories(nybble_${name}_objects BEFORE PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${name})
  if(NOT name STREQUAL "a_dropped_barrier")  # clang-tidy need read only one
    set_target_properties(nybble_${name}_objects PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  endif()
  add_executable(nybble_${name})
  target_link_libraries(nybble_${name} PRIVATE nybble_device_checks nybble_emulated_check_objects
    nybble_${name}_objects nybble_emulation)
  add_test(NAME catches_${name} COMMAND nybble_${name} edges/of_the_tiles)
  set_tests_properties(catches_${name} PROPERTIES PASS_REGULAR_EXPRESSION "${symptom}")
endfunction()

set(refused "cuda:0 gives wrong answers in the kernel mma_")
add_mutant(a_dropped_barrier tile_product.cuh "__syncthreads();  // this turn" "if (turn == 0) __syncthreads();  //"
  "${refused}")
add_mutant(an_early_read tile_product.cuh "wait_for_copies<kAhead - 1>" "wait_for_copies<kAhead>" "${refused}")
add_mutant(a_swapped_fragment scaled_before.cuh "[i % 2 * 2 + half]" "[half * 2 + i % 2]" "${refused}")
add_mutant(a_read_past_the_end stage.cuh "(in_tile), last)" "(in_tile), last + 1)"
  "a copy from outside the device|AddressSanitizer: heap-buffer-overflow")
add_mutant(a_write_past_the_end tile_product.cuh "row(band, index)," "row(band, index) + 1,"
  "AddressSanitizer: heap-buffer-overflow")

cmake_minimum_required(VERSION 3.21)

file(STRINGS include/nybble/nybble.h version_line REGEX "#define NYB_VERSION")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(nybble VERSION ${version} LANGUAGES C CXX DESCRIPTION "Quantized tensors and fast kernels for them")

option(NYBBLE_BUILD_TESTS "Build the C++ tests (needs GoogleTest)" OFF)
option(NYBBLE_BUILD_FUZZERS "With the tests, build the fuzzers (needs Clang)" OFF)
option(NYBBLE_BUILD_PYTHON "Build the Python extension (needs nanobind)" OFF)
option(NYBBLE_EMULATE_CUDA "With the tests, run the CUDA kernels on an emulation" ON)
option(NYBBLE_INSTALL "Install the library and its headers" ${PROJECT_IS_TOP_LEVEL})
option(NYBBLE_WERROR "Treat warnings as errors" OFF)
set(NYBBLE_LLAMA_CPP "" CACHE PATH "The source folder of a llama.cpp to build the plug-in for")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Threads REQUIRED)

function(nybble_warnings target)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wpedantic -Wshadow $<$<BOOL:${NYBBLE_WERROR}>:-Werror>)
endfunction()

# For the library's own sources. The same bits everywhere need every rounding to be the one that the source spells
# out, whatever flags an enclosing project sets.
function(nybble_internal target)
  nybble_warnings(${target})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
  target_compile_options(${target} PRIVATE -fno-fast-math -ffp-contract=off -fno-math-errno)
endfunction()

# Ninja starts jobs in the order of their targets, and the kernels take longest.
include(cmake/Targets.cmake)

add_library(nybble
  ${NYBBLE_KERNEL_OBJECTS}
  src/api/boundary.cpp
  src/api/devices.cpp
  src/api/gguf.cpp
  src/api/library.cpp
  src/api/operations.cpp
  src/api/tensors.cpp
  src/backends/cpu/ops/affine_exchange.cpp
  src/backends/cpu/ops/affine_family.cpp
  src/backends/cpu/ops/affine_matrix.cpp
  src/backends/cpu/ops/block_family.cpp
  src/backends/cpu/ops/ceilings.cpp
  src/backends/cpu/ops/copy.cpp
  src/backends/cpu/ops/dequantize.cpp
  src/backends/cpu/ops/feedback.cpp
  src/backends/cpu/device.cpp
  src/backends/cpu/schedule/division.cpp
  src/backends/cpu/schedule/joint.cpp
  src/backends/cpu/schedule/matmul.cpp
  src/backends/cpu/schedule/matrix_unit.cpp
  src/backends/cpu/schedule/mlp.cpp
  src/backends/cpu/schedule/multiplier.cpp
  src/backends/cpu/schedule/band_activations.cpp
  src/backends/cpu/schedule/routing.cpp
  src/backends/cpu/ops/quantize.cpp
  src/backends/cpu/ops/unary.cpp
  src/backends/device_list.cpp
  src/backends/fault.cpp
  src/backends/rows.cpp
  src/core/array.cpp
  src/core/error.cpp
  src/core/format.cpp
  src/core/shape.cpp
  src/core/tensor_desc.cpp
  src/formats/array_io.cpp
  src/formats/registry.cpp
  src/gguf/container.cpp
  src/gguf/reader.cpp
  src/gguf/shard.cpp
  src/gguf/writer.cpp
  src/ops/affine.cpp
  src/ops/describe.cpp
  src/ops/plan.cpp
  src/ops/planning.cpp
  src/ops/quantize.cpp
  src/ops/search.cpp
  src/ops/staging.cpp
  src/ops/tensors.cpp
  src/ops/transfer.cpp
  src/ops/trial_product.cpp
  src/ops/trials.cpp
  src/ops/unary.cpp
  src/runtime/atomic_file.cpp
  src/runtime/isa.cpp
  src/runtime/mapped_file.cpp
  src/runtime/memory.cpp
  src/runtime/thread_pool.cpp
)
add_library(nybble::nybble ALIAS nybble)
nybble_internal(nybble)
target_include_directories(nybble PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(nybble PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

include(cmake/System.cmake)
include(cmake/Linking.cmake)
include(cmake/ChosenKernels.cmake)
include(cmake/MatrixUnit.cmake)
include(cmake/Ascend.cmake)
include(cmake/Cuda.cmake)
include(cmake/OpenCL.cmake)

if(NYBBLE_BUILD_PYTHON)
  add_subdirectory(python/bindings)
endif()
if(NYBBLE_LLAMA_CPP)
  add_subdirectory(integrations/llama.cpp)
endif()
if(NYBBLE_INSTALL AND NOT SKBUILD)
  include(cmake/Install.cmake)
endif()
if(NYBBLE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND NOT CMAKE_CROSSCOMPILING)
    add_subdirectory(tests/devices)
    add_subdirectory(tests/cuda)
    add_subdirectory(tests/opencl)
    add_subdirectory(tests/ascend)
  endif()
  if(NYBBLE_BUILD_PYTHON)
    add_subdirectory(tests/python)
  endif()
  if(NYBBLE_BUILD_FUZZERS)
    add_subdirectory(tests/fuzz)
  endif()
endif()

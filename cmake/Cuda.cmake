# The CUDA back end, where nvcc is found. Its runtime is linked in, so the library loads on a machine with no driver.
set(NYBBLE_CUDA AUTO CACHE STRING "Build the CUDA back end: AUTO (if a suitable nvcc is found), ON or OFF")

set(cuda_dir ${PROJECT_SOURCE_DIR}/src/backends/cuda)
set(NYBBLE_TILE_SOURCES ${cuda_dir}/product/tile_kernels_bf16.cu ${cuda_dir}/product/tile_kernels_f16.cu
  ${cuda_dir}/product/tile_kernels_f32.cu)
set(NYBBLE_PRODUCT_SOURCES ${NYBBLE_TILE_SOURCES} ${cuda_dir}/product/matmul.cu ${cuda_dir}/product/plain_product.cu)
set(NYBBLE_CUDA_SOURCES ${NYBBLE_PRODUCT_SOURCES} ${cuda_dir}/device.cu ${cuda_dir}/ops/copy.cu
  ${cuda_dir}/ops/dequantize.cu ${cuda_dir}/ops/mlp.cu ${cuda_dir}/ops/quantize.cu ${cuda_dir}/ops/search.cu
  ${cuda_dir}/ops/search_kernels.cu ${cuda_dir}/ops/unary.cu ${cuda_dir}/product/routing.cu)
# The formats are compiled once more, with a thread as the lane.
set(NYBBLE_CUDA_DEFINITIONS NYB_TARGET=cuda NYB_TARGET_HEADER="simd/cuda.hpp")

set(NYBBLE_HAS_CUDA OFF)
if(NYBBLE_CUDA STREQUAL "AUTO")
  # CMake 3.25.2 is the first that knows nvcc's C++20. On Windows nvcc needs MSVC, which cannot build the rest.
  if(NOT CMAKE_CROSSCOMPILING AND NOT WIN32 AND CMAKE_VERSION VERSION_GREATER_EQUAL 3.25.2)
    include(CheckLanguage)
    check_language(CUDA)
    find_package(CUDAToolkit 12.0 QUIET)
    if(CMAKE_CUDA_COMPILER AND CUDAToolkit_FOUND)
      set(NYBBLE_HAS_CUDA ON)
    endif()
  endif()
elseif(NYBBLE_CUDA)
  set(NYBBLE_HAS_CUDA ON)
endif()
message(STATUS "nybble's CUDA back end: ${NYBBLE_HAS_CUDA}")
if(NOT NYBBLE_HAS_CUDA)
  target_sources(nybble PRIVATE ${cuda_dir}/absent.cpp)
  return()
endif()

enable_language(CUDA)
find_package(CUDAToolkit 12.0 REQUIRED)

# Machine code for each architecture, and PTX for later ones. All come from the one PTX, which halves the build time.
set(NYBBLE_CUDA_ARCHITECTURES 80 90 CACHE STRING "The compute capabilities that get machine code")
function(nybble_nvcc target)
  list(JOIN NYBBLE_CUDA_ARCHITECTURES ",sm_" codes)
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES OFF CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-arch=compute_80;-code=compute_80,sm_${codes}>"
    $<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${NYBBLE_WERROR}>>:--Werror=all-warnings>)
endfunction()

add_library(nybble_cuda OBJECT ${NYBBLE_CUDA_SOURCES})
nybble_nvcc(nybble_cuda)
target_include_directories(nybble_cuda PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(nybble_cuda PRIVATE ${NYBBLE_CUDA_DEFINITIONS})
# The CPU's bytes need every rounding to be the one that the source spells out.
target_compile_options(nybble_cuda PRIVATE --expt-relaxed-constexpr --fmad=false --ftz=false
  --prec-div=true --prec-sqrt=true)
# Without this, the many tile kernels would make the library tens of MB larger.
target_compile_options(nybble_cuda PRIVATE -Xfatbin=-compress-all)
if(NYBBLE_WERROR OR (NYBBLE_BUILD_TESTS AND NYBBLE_EMULATE_CUDA))
  set_source_files_properties(${NYBBLE_PRODUCT_SOURCES} PROPERTIES
    COMPILE_OPTIONS -Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error)
endif()
target_sources(nybble PRIVATE $<TARGET_OBJECTS:nybble_cuda>)
target_link_libraries(nybble PRIVATE CUDA::cudart_static)

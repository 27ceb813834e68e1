# A project of its own, built against an installed nybble:
#   cmake -S examples -B build/examples -DCMAKE_PREFIX_PATH=<where nybble is installed>
cmake_minimum_required(VERSION 3.21)
project(nybble_examples LANGUAGES C CXX)

find_package(nybble 0.1 REQUIRED)

add_executable(layer layer.c)
set_target_properties(layer PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_link_libraries(layer PRIVATE nybble::nybble)

add_executable(quantize_file quantize_file.cpp)
target_compile_features(quantize_file PRIVATE cxx_std_20)
target_link_libraries(quantize_file PRIVATE nybble::nybble)

target_sources(nybble PRIVATE src/backends/opencl/absent.cpp)

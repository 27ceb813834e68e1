target_sources(nybble PRIVATE src/backends/ascend/absent.cpp)

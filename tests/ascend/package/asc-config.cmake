# Stands in for CANN's package. That one empties the first two and forces the last; the others are of the same kind.
set(CMAKE_CXX_FLAGS_DEBUG "")
set(CMAKE_CXX_FLAGS_RELEASE "")
set(CMAKE_CXX_FLAGS -DFROM_THE_PACKAGE)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION ON)
set(CMAKE_INSTALL_PREFIX /from/the/package CACHE PATH "" FORCE)

# What the language's modules need of it must still reach them.
list(APPEND CMAKE_MODULE_PATH ${CMAKE_CURRENT_LIST_DIR}/modules)
set(ASCEND_MOCK_COMPILER /bin/false)

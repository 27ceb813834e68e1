# Puts into a wheel the licences of what the extension links, each copied from the package that this build used.
set(licenses ${SKBUILD_METADATA_DIR}/licenses)
install(FILES THIRD_PARTY.txt DESTINATION ${licenses})

# Installs the licence files of a Python package that match a regular expression.
function(nybble_licenses_of package pattern)
  file(GLOB folder "${NB_DIR}/../${package}-*.dist-info/licenses")
  if(NOT folder)
    message(WARNING "The wheel will lack the licence of ${package}, which pip did not install beside ${NB_DIR}")
    return()
  endif()
  install(DIRECTORY "${folder}/" DESTINATION ${licenses}/${package} FILES_MATCHING REGEX ${pattern})
endfunction()

nybble_licenses_of(nanobind "/LICENSE$")
if(WIN32)
  nybble_licenses_of(ziglang "/(licenses/ziglang|mingw|libcxx|libcxxabi|libunwind)/(COPYING|LICENSE[^/]*)$")
endif()

# nanobind's copy of robin-map has its licence only as the comment that opens each header.
set(header ${NB_DIR}/ext/robin_map/include/tsl/robin_map.h)
if(EXISTS ${header})
  file(READ ${header} text)
  string(REGEX REPLACE "#ifndef.*" "" text "${text}")
  file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/robin-map/LICENSE "${text}")
  install(DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/robin-map DESTINATION ${licenses})
endif()

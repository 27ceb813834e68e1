# Fails if one instruction set's objects define code outside its namespace, or code that runs at start-up.
# Either could be executed on a processor that lacks the instructions.
execute_process(COMMAND ${NM} --defined-only ${OBJECTS} OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " [TW] [^\n]+|_GLOBAL__sub_I[^\n]+" symbols "${listing}")
if(NOT symbols MATCHES "exported")
  message(FATAL_ERROR "found no kernels in ${OBJECTS}")
endif()
list(FILTER symbols EXCLUDE REGEX "3nyb[0-9]+${TARGET}|__clang_call_terminate")
if(symbols)
  message(FATAL_ERROR "outside nyb::${TARGET}: ${symbols}")
endif()

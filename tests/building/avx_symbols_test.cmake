# The linker keeps one copy of each inline function. Were that an AVX copy, the baseline code would
# crash on an older processor, and no test on a newer one would notice.
cmake_minimum_required(VERSION 3.26)
execute_process(COMMAND "${NM}" --demangle --defined-only ${OBJECTS}
  OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " [TW] [^\n]+" exported "${symbols}")
if(NOT exported)
  message(FATAL_ERROR "found no symbols in ${OBJECTS}")
endif()
list(FILTER exported EXCLUDE REGEX "Loops<|kAvx")
if(exported)
  message(FATAL_ERROR "AVX builds export functions that other builds may share: ${exported}")
endif()

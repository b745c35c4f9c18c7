# The toolchain for building this bundle on another kind of machine. CXX names another compiler.
include("${CMAKE_CURRENT_LIST_DIR}/bundle.cmake")
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR ${HARNESS_MACHINE})
if(NOT CMAKE_CXX_COMPILER AND NOT DEFINED ENV{CXX})
  set(CMAKE_CXX_COMPILER ${HARNESS_MACHINE}-linux-gnu-g++)
endif()

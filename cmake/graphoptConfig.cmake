include(${CMAKE_CURRENT_LIST_DIR}/graphoptTargets.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/GraphoptAddLibrary.cmake)

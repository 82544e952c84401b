# The library inside the Python package. A wheel cannot hold the links of a versioned name.

include(${CMAKE_CURRENT_LIST_DIR}/shared.cmake)
install(TARGETS optim8_shared LIBRARY DESTINATION optim8)

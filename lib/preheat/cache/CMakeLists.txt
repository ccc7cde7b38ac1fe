# Neither library installs a CMake package on every distribution.
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
find_library(XXHASH_LIBRARY xxhash REQUIRED)
find_path(ZSTD_INCLUDE_DIR zstd.h REQUIRED)
find_library(ZSTD_LIBRARY zstd REQUIRED)

preheat_add_folders(preheat ${CMAKE_CURRENT_SOURCE_DIR} store)
target_include_directories(preheat SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR} ${ZSTD_INCLUDE_DIR})
target_link_libraries(preheat PRIVATE ${XXHASH_LIBRARY} ${ZSTD_LIBRARY})

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers)

# Preheat spends its time waiting for compilers, disks and networks, so more optimisation only slows its own build.
if(NOT CMAKE_BUILD_TYPE)
  add_compile_options(-O1)
endif()

set(PREHEAT_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")
if(PREHEAT_SANITIZE)
  add_compile_options(-fsanitize=${PREHEAT_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${PREHEAT_SANITIZE})
endif()

# The build tree has the shape of an installed one: programs find their other parts relative to the library.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

# An installed tree finds its own libraries wherever it is moved, and the others where the build found them.
set(CMAKE_INSTALL_RPATH $ORIGIN/../lib)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()

# Adds the .cpp files that lie directly in each of the given folders to a target. Most of a file's cost is the library
# templates that its neighbours use too, so a folder is compiled as one file: its private names must all differ.
function(preheat_add_folders target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  foreach(folder IN LISTS ARGN)
    cmake_path(ABSOLUTE_PATH folder NORMALIZE)
    file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
    file(RELATIVE_PATH group ${PROJECT_SOURCE_DIR} ${folder})
    string(MAKE_C_IDENTIFIER ${group} group)
    target_sources(${target} PRIVATE ${sources})
    set_source_files_properties(${sources} TARGET_DIRECTORY ${target} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

find_package(GTest REQUIRED)
include(GoogleTest)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
add_compile_options(-O0)
include_directories(${CMAKE_CURRENT_SOURCE_DIR})
add_compile_definitions(PREHEAT_SOURCE_DIR="${PROJECT_SOURCE_DIR}")

# Runs a GoogleTest program under mpirun, once for each of the given rank counts.
function(preheat_add_mpi_test target)
  foreach(ranks IN LISTS ARGN)
    add_test(NAME ${target}.${ranks}_ranks
      COMMAND ${MPIEXEC_EXECUTABLE} --oversubscribe -n ${ranks} $<TARGET_FILE:${target}> --gtest_brief=1)
    set_tests_properties(${target}.${ranks}_ranks PROPERTIES
      TIMEOUT 600 ENVIRONMENT "OMPI_ALLOW_RUN_AS_ROOT=1;OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1")
  endforeach()
endfunction()

add_executable(unit_tests)
preheat_add_folders(unit_tests unit)
target_link_libraries(unit_tests PRIVATE preheat GTest::gmock GTest::gtest_main)
target_precompile_headers(unit_tests PRIVATE <gmock/gmock.h> <fmt/format.h> <nlohmann/json.hpp> <filesystem> <fstream>)
gtest_discover_tests(unit_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)

# The main() of every test program that runs under mpirun.
add_library(mpi_test_main OBJECT support/mpi_main.cpp)
target_link_libraries(mpi_test_main PUBLIC preheat GTest::gmock)

add_executable(mpi_tests)
preheat_add_folders(mpi_tests mpi)
target_link_libraries(mpi_tests PRIVATE mpi_test_main)
preheat_add_mpi_test(mpi_tests 1 3 4)

if(PREHEAT_CUDA)
  add_subdirectory(cuda)
endif()
if(PREHEAT_TORCH)
  add_subdirectory(torch)
  add_subdirectory(backends)
endif()

# The default build has run these at every rank count. Here one count each is enough to try the system's MPI.
if(PREHEAT_CUDA)
  set_tests_properties(mpi_tests.1_ranks mpi_tests.3_ranks PROPERTIES LABELS slow)
endif()

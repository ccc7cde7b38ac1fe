# The tests that link LibTorch: those in this folder run under mpirun, and those in single/ in one plain process.
add_executable(torch_tests)
preheat_add_folders(torch_tests .)
target_link_libraries(torch_tests PRIVATE preheat_torch mpi_test_main)
target_precompile_headers(torch_tests PRIVATE <ATen/ATen.h> <gmock/gmock.h> <fmt/format.h>)
preheat_add_mpi_test(torch_tests 1 2 4 8)

add_executable(graph_tests)
preheat_add_folders(graph_tests single)
target_link_libraries(graph_tests PRIVATE preheat_torch GTest::gmock GTest::gtest_main)
target_precompile_headers(graph_tests REUSE_FROM torch_tests)
add_test(NAME graph_tests COMMAND graph_tests --gtest_brief=1)

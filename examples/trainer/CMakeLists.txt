# A trainer of your own, built against an installed Preheat:
#   cmake -S examples/trainer -B build -DCMAKE_PREFIX_PATH=<prefix> && cmake --build build
#   mpirun -n 2 build/trainer examples/trainer/trainer.yaml
cmake_minimum_required(VERSION 3.25)
project(trainer LANGUAGES CXX)

find_package(preheat REQUIRED)

add_executable(trainer trainer.cpp)
target_compile_features(trainer PRIVATE cxx_std_20)
target_link_libraries(trainer PRIVATE preheat::torch)

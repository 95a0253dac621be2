cmake_minimum_required(VERSION 3.20)
project(specc_cpu_tests LANGUAGES CXX)

add_subdirectory(../../plugins_cpu plugins_cpu)

add_executable(digests digests.cpp)
target_link_libraries(digests PRIVATE specc_kernels)

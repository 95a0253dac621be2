cmake_minimum_required(VERSION 3.20)
project(specc_cpu LANGUAGES CXX)

option(SPECC_EMULATE_AVX512 "Build the AVX-512 path on SIMDe, to test it on an AVX2 processor" OFF)

add_library(specc_cpu MODULE
  exports.cpp launch.cpp processor.cpp thread_pool.cpp isa/portable.cpp ort/node.cpp ort/register.cpp)
set_target_properties(specc_cpu PROPERTIES CXX_VISIBILITY_PRESET hidden SUFFIX ".so")
target_compile_features(specc_cpu PRIVATE cxx_std_17)
target_include_directories(specc_cpu PRIVATE .)
# Results must not depend on which multiplies and adds the compiler chooses to fuse.
target_compile_options(specc_cpu PRIVATE -ffp-contract=off -fno-math-errno -Wall -Wextra)
find_package(Threads REQUIRED)
target_link_libraries(specc_cpu PRIVATE Threads::Threads)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  if(SPECC_EMULATE_AVX512)
    set(avx512 ${avx2} -Wno-psabi)
    target_compile_definitions(specc_cpu PRIVATE SPECC_EMULATE_AVX512)
  endif()
  target_sources(specc_cpu PRIVATE isa/avx2.cpp isa/avx512_vnni.cpp)
  set_source_files_properties(isa/avx2.cpp PROPERTIES COMPILE_OPTIONS "${avx2}")
  set_source_files_properties(isa/avx512_vnni.cpp PROPERTIES COMPILE_OPTIONS "${avx512}")
endif()

install(TARGETS specc_cpu DESTINATION specc/plugins_cpu)

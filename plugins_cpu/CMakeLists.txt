cmake_minimum_required(VERSION 3.20)
project(specc_cpu LANGUAGES CXX)

option(SPECC_EMULATE_VNNI "Build the newer x86 paths on SIMDe, to test them on an AVX2 processor" OFF)

add_library(specc_kernels OBJECT launch.cpp processor.cpp thread_pool.cpp isa/portable.cpp)
target_compile_features(specc_kernels PUBLIC cxx_std_17)
target_include_directories(specc_kernels PUBLIC .)
# Results must not depend on which multiplies and adds the compiler chooses to fuse.
target_compile_options(specc_kernels PUBLIC -ffp-contract=off -fno-math-errno -Wall -Wextra)
find_package(Threads REQUIRED)
target_link_libraries(specc_kernels PUBLIC Threads::Threads)

function(add_instruction_set name)
  target_sources(specc_kernels PRIVATE isa/${name}.cpp)
  set_source_files_properties(isa/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c -mprfchw)
  add_instruction_set(avx2 ${avx2})
  if(SPECC_EMULATE_VNNI)
    target_compile_definitions(specc_kernels PRIVATE SPECC_EMULATE_VNNI)
    add_instruction_set(avx_vnni ${avx2} -Wno-psabi)
    add_instruction_set(avx512 ${avx2} -Wno-psabi)
    add_instruction_set(avx512_vnni ${avx2} -Wno-psabi)
  else()
    add_instruction_set(avx_vnni ${avx2} -mavxvnni)
    set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
    add_instruction_set(avx512 ${avx512})
    add_instruction_set(avx512_vnni ${avx512} -mavx512vnni)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  add_instruction_set(neon_dot -march=armv8.2-a+dotprod)
  add_instruction_set(neon_i8mm -march=armv8.2-a+dotprod+i8mm)
endif()

add_library(specc_cpu MODULE exports.cpp ort/node.cpp ort/register.cpp)
target_link_libraries(specc_cpu PRIVATE specc_kernels)
set_target_properties(specc_cpu PROPERTIES SUFFIX ".so")
set_target_properties(specc_cpu specc_kernels PROPERTIES
  CXX_VISIBILITY_PRESET hidden POSITION_INDEPENDENT_CODE ON)

install(TARGETS specc_cpu DESTINATION specc/plugins_cpu)

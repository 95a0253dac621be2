cmake_minimum_required(VERSION 3.20)
project(specc_cpu LANGUAGES CXX)

# The kernels use vector extensions, which MSVC lacks. GCC on Windows misaligns AVX on the stack.
if(MSVC OR (WIN32 AND NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang"))
  message(FATAL_ERROR "On Windows, build specc with clang++: set CXX=clang++ and CMAKE_GENERATOR=Ninja")
endif()

option(SPECC_EMULATE_VNNI "Build the newer x86 paths on SIMDe, to test them on an AVX2 processor" OFF)

add_library(specc_kernels OBJECT experts.cpp launch.cpp processor.cpp system.cpp thread_pool.cpp isa/portable.cpp)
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

set(processor ${CMAKE_SYSTEM_PROCESSOR})
if(APPLE AND CMAKE_OSX_ARCHITECTURES)
  set(processor ${CMAKE_OSX_ARCHITECTURES})
endif()
if(processor MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c -mprfchw)
  add_instruction_set(avx2 ${avx2})
  if(SPECC_EMULATE_VNNI)
    target_compile_definitions(specc_kernels PRIVATE SPECC_EMULATE_VNNI)
    add_instruction_set(avx_vnni ${avx2} -Wno-psabi)
    add_instruction_set(avx512 ${avx2} -Wno-psabi)
    add_instruction_set(avx512_vnni ${avx2} -Wno-psabi)
    add_instruction_set(amx ${avx2} -Wno-psabi)
  else()
    add_instruction_set(avx_vnni ${avx2} -mavxvnni)
    set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
    add_instruction_set(avx512 ${avx512})
    add_instruction_set(avx512_vnni ${avx512} -mavx512vnni)
    add_instruction_set(amx ${avx512} -mavx512vnni -mamx-tile -mamx-int8)
  endif()
elseif(processor MATCHES "aarch64|arm64|ARM64")
  set(SPECC_ARMV82 -march=armv8.2-a CACHE STRING "How the compiler is told to use Armv8.2")
  add_instruction_set(neon_dot ${SPECC_ARMV82}+dotprod)
  add_instruction_set(neon_i8mm ${SPECC_ARMV82}+dotprod+i8mm)
endif()

add_library(specc_cpu SHARED exports.cpp ort/node.cpp ort/register.cpp)
target_link_libraries(specc_cpu PRIVATE specc_kernels)
# It is named like a Python extension, so that the import system finds it.
set_target_properties(specc_cpu PROPERTIES PREFIX "lib" SUFFIX ".so")
if(WIN32)
  set_target_properties(specc_cpu PROPERTIES SUFFIX ".pyd")
endif()
set_target_properties(specc_cpu specc_kernels PROPERTIES
  CXX_VISIBILITY_PRESET hidden POSITION_INDEPENDENT_CODE ON)

install(FILES $<TARGET_FILE:specc_cpu> DESTINATION specc/plugins_cpu)

set(SPECC_CUDA "" CACHE STRING "The GPU back ends whose libraries the wheel holds: torch, tensorrt or both")
if(SPECC_CUDA)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  string(REPLACE "," ";" backends "${SPECC_CUDA}")
  add_custom_target(specc_cuda ALL COMMAND Python::Interpreter
    ${PROJECT_SOURCE_DIR}/../plugins_cuda/compiling.py ${PROJECT_BINARY_DIR}/cuda ${backends})
  install(DIRECTORY ${PROJECT_BINARY_DIR}/cuda/ DESTINATION specc/plugins_cuda PATTERN *.log EXCLUDE)
endif()

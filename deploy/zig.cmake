# A CMake toolchain: the Clang in PyPI's ziglang, which has every system's headers and libraries.
# ZIG_TARGET is a name such as x86_64-linux-gnu.2.28, aarch64-macos or x86_64-windows-gnu.
string(REGEX MATCH "^([^-]+)-([a-z]+)" target "$ENV{ZIG_TARGET}")
set(system_linux Linux)
set(system_macos Darwin)
set(system_windows Windows)
set(CMAKE_SYSTEM_PROCESSOR ${CMAKE_MATCH_1})
set(CMAKE_SYSTEM_NAME ${system_${CMAKE_MATCH_2}})
set(CMAKE_CXX_COMPILER python-zig c++ -target $ENV{ZIG_TARGET})
set(CMAKE_SHARED_LINKER_FLAGS_INIT -s)
set(SPECC_ARMV82 -mcpu=generic+v8_2a CACHE STRING "")

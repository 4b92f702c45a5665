# A toolchain file for 64-bit Arm, with Debian's cross compiler. CTest runs programs under qemu-user.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64 -L /usr/aarch64-linux-gnu)

# Only Highway's headers are used, so the host's package serves.
file(GLOB host_highway /usr/lib/*/cmake/hwy)
list(APPEND CMAKE_PREFIX_PATH ${host_highway})

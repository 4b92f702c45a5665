#pragma once

// Device code includes no system header, and shares its parameter structs with the host.
namespace narrowgauge::device {

using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

}  // namespace narrowgauge::device

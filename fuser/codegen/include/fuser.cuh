// Everything that a generated kernel uses. No standard header is included: they would triple the compile time.
#pragma once

namespace fuser {
using uint8 = unsigned char;
using int8 = signed char;
using int16 = short;
using int64 = long long;
struct float8_e4m3 { uint8 bits; };
struct float8_e5m2 { uint8 bits; };
struct half { unsigned short bits; };
struct bfloat16 { unsigned short bits; };
template <class T> struct alignas(2 * sizeof(T)) complex { T re, im; };
}  // namespace fuser

// The two define the same names: one with the hardware, one with checks.
#ifdef __CUDACC__
#include "device.cuh"
#else
#include "emulated.h"
#endif

#include "float8.cuh"
#include "scalar.cuh"
#include "complex.cuh"
#include "inverse_erf.cuh"
#include "calls.cuh"
#include "memory.cuh"
#include "reduce.cuh"
#include "atomics.cuh"
#include "random.cuh"

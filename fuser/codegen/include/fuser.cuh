// Everything that a generated kernel uses. No standard header is included: they would triple the compile time.
#pragma once

namespace fuser {
using uint8 = unsigned char;
using int8 = signed char;
using int16 = short;
using int64 = long long;
struct half { unsigned short bits; };
struct bfloat16 { unsigned short bits; };
}  // namespace fuser

// The two define the same names: one with the hardware, one with checks.
#ifdef __CUDACC__
#include "device.cuh"
#else
#include "emulated.h"
#endif

#include "scalar.cuh"
#include "inverse_erf.cuh"
#include "memory.cuh"
#include "reduce.cuh"
#include "random.cuh"

// The types that KV pages hold.
#pragma once
#include "simd.h"

namespace {

struct SignedFp8 {  // E4M3, with its sign and NaN
    int8_t bits;
};

constexpr float FP8_MAX = 448;

// Read as fp16, the bits give a number that is 256 times too small.
INLINE Floats load(const SignedFp8* from) {
    Halves halves = __builtin_convertvector(load_ints((const int8_t*)from) << 7, Halves) & 0xbfff;
    Floats x = load((const fp16*)&halves) * 256;
    return x * x > FP8_MAX * FP8_MAX ? splat(NAN) : x;
}

// Rounds to the nearest, ties to even. It saturates, and NaN stays NaN.
INLINE void store(SignedFp8* to, Floats x) {
    Floats size = least((Floats)((Ints)x & 0x7fffffff), splat(FP8_MAX));
    Ints bits = (Ints)size, normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
    Ints subnormal = (Ints)(size + 16384.f) & 15;  // that sum's last place is FP8's smallest number
    Ints code = x == x ? (size < 1 / 64.f ? subnormal : normal) : Ints{} + 127;
    store_as(to, __builtin_convertvector(code | ((Ints)x >> 24 & 128), Bytes));
}

// Calls body with `data` as a pointer to what the pages hold.
template <class Body>
INLINE void with_kv_type(void* data, long itemsize, const Body& body) {
    itemsize == 1 ? body((SignedFp8*)data) : with_cache_type(data, itemsize == 2, body);
}

}  // namespace

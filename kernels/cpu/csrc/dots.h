// Integer products of unsigned codes and int8 activations. Each lane holds an output's codes for four inputs.
#pragma once
#include "panels.h"

namespace {

// A panel's codes for four inputs.
struct Step {
    Words left, right;
};

INLINE Ints byte_of(Words codes, int i) { return (Ints)(codes >> 8 * i & 255); }

// Totals have 32 bits, so any codes will do.
struct WideDot {
#ifdef AVX2_WITHOUT_VNNI
    // Products of bytes would overflow, so both sides are widened to 16 bits.
    using Level = int16_t;
    static constexpr int MAX_ROWS = 4;
#else
    using Level = int8_t;
    static constexpr int MAX_ROWS = REGISTERS == 32 ? 8 : 6;
#endif

    // What a total starts from if it is to end up `sums` larger, which are by place in the word.
    static INLINE int32_t start(Four sums) { return (sums[0] + sums[1]) + (sums[2] + sums[3]); }
    static INLINE Ints finish(Ints total) { return total; }

    template <int ROWS, class Inputs>
    static INLINE void add(Ints (&totals)[ROWS][2], const Inputs* in, long k, Step codes) {
#ifdef AVX2_WITHOUT_VNNI
        UNROLL for (int odd = 0; odd < 2; odd++) {
            auto half = [odd](Words both) { return odd ? (UnsignedPairs)both >> 8 : (UnsignedPairs)both & 255; };
            UnsignedPairs left = half(codes.left), right = half(codes.right);
            UNROLL for (int r = 0; r < ROWS; r++) {
                Ints x, product;
                asm volatile(
                    "vpbroadcastd %4, %2; vpmaddwd %5, %2, %3; vpmaddwd %6, %2, %2;"
                    "vpaddd %3, %0, %0; vpaddd %2, %1, %1"
                    : "+x"(totals[r][0]), "+x"(totals[r][1]), "=&x"(x), "=&x"(product)
                    : "m"(*(const int16_t(*)[2])(in[r].x + k + 2 * odd)), "x"(left), "x"(right));
            }
        }
#else
        UNROLL for (int r = 0; r < ROWS; r++) {
            Words x = Words{} + load_as<uint32_t>(in[r].x + k);
            add_four(totals[r][0], codes.left, x);
            add_four(totals[r][1], codes.right, x);
        }
#endif
    }

    static INLINE void add_four(Ints& total, Words codes, Words x) {
        // As assembly, because with the intrinsic GCC copies every accumulator on every round.
#if defined(__AVX512VNNI__)
        asm volatile("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(codes), "v"(x));
#elif defined(__AVXVNNI__)
        asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(total) : "x"(codes), "x"(x));
#else
        UNROLL for (int i = 0; i < 4; i++) total += byte_of(codes, i) * ((Ints)(x << (24 - 8 * i)) >> 24);
#endif
    }
};

// Each lane keeps two totals of 16 bits, which halves the work. They may wrap on the way, but must fit at the end.
struct NarrowDot {
    using Level = int8_t;
    static constexpr int MAX_ROWS = 6;

    static INLINE int32_t start(Four sums) {
        return uint16_t(int(sums[0] + sums[1])) | uint32_t(int(sums[2] + sums[3])) << 16;
    }

    static INLINE Ints finish(Ints total) {
#ifdef AVX2_WITHOUT_VNNI
        return (Ints)_mm256_madd_epi16((__m256i)total, _mm256_set1_epi16(1));
#else
        return (total << 16 >> 16) + (total >> 16);
#endif
    }

    template <int ROWS, class Inputs>
    static INLINE void add(Ints (&totals)[ROWS][2], const Inputs* in, long k, Step codes) {
        UNROLL for (int r = 0; r < ROWS; r++) {
            Ints x = Ints{} + load_as<int32_t>(in[r].x + k);
            add_four(totals[r][0], codes.left, x);
            add_four(totals[r][1], codes.right, x);
        }
    }

    static INLINE void add_four(Ints& total, Words codes, Ints x) {
#ifdef AVX2_WITHOUT_VNNI
        auto products = (UnsignedPairs)_mm256_maddubs_epi16((__m256i)codes, (__m256i)x);
#else
        Pairs even = (Pairs)codes & 255, odd = (Pairs)codes >> 8;
        auto products = (UnsignedPairs)(even * ((Pairs)x << 8 >> 8) + odd * ((Pairs)x >> 8));
#endif
        total = (Ints)((UnsignedPairs)total + products);
        pin(total);
    }
};

// The largest magnitude, or NaN if a value is not finite.
template <int COUNT>
INLINE float magnitude(const float* values) {
    Ints top = {};  // magnitudes order as their bits do, with infinity and NaN last
    UNROLL for (int k = 0; k < COUNT; k += LANES) top = most(top, load_as<Ints>(values + k) & 0x7fffffff);
    typedef int32_t FourInts __attribute__((vector_size(16)));
    auto larger = [](Four a, Four b) { return (Four)most((FourInts)a, (FourInts)b); };
    Four four = fold_to_four((Floats)top, larger);
    four = larger(four, __builtin_shufflevector(four, four, 2, 3, 0, 1));
    float largest = larger(four, __builtin_shufflevector(four, four, 1, 0, 3, 2))[0];
    return largest + largest * 0;
}

// Gives the nearest integers to x / scale.
INLINE Ints quantize(Floats x, float scale) {
    Floats shifted = x * (scale > 0 ? 1 / scale : 0) + 12582912.f;
    return (Ints)shifted - 0x4b400000;
}

INLINE Bytes to_bytes(Ints x) { return __builtin_convertvector(x, Bytes); }

// Stores 32 levels in the order in which a product reads them.
INLINE void store_levels(int8_t* to, const Ints* levels) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    auto pairs = [&](int i) { return _mm256_packs_epi32((__m256i)levels[i], (__m256i)levels[i + 1]); };
    store_as(to, __builtin_shuffle((Ints)_mm256_packs_epi16(pairs(0), pairs(2)), Ints{0, 4, 1, 5, 2, 6, 3, 7}));
#else
    UNROLL for (int i = 0; i < 32 / LANES; i++) store_as(to + i * LANES, to_bytes(levels[i]));
#endif
}

#ifdef AVX2_WITHOUT_VNNI
// Of each four, the even ones go first.
INLINE void store_levels(int16_t* to, const Ints* levels) {
    UNROLL for (int i = 0; i < 4; i += 2) {
        auto pairs = (Pairs)_mm256_packs_epi32((__m256i)levels[i], (__m256i)levels[i + 1]);
        store_as(to + i * LANES, __builtin_shuffle(pairs, Pairs{0, 2, 1, 3, 8, 10, 9, 11, 4, 6, 5, 7, 12, 14, 13, 15}));
    }
}
#endif

// GROUP activations with one scale, from -LEVELS to LEVELS. A total runs over SPAN of them, against codes that are BIAS
// too large.
template <class Dot, int GROUP, int SPAN, int BIAS, int LEVELS = 127>
struct QuantizedInputs {
    typename Dot::Level x[GROUP];
    float scale;
    union {
        int32_t starts[GROUP / SPAN];  // with a bias: what takes it off again
        float totals[GROUP / SPAN];    // without: the activations' sums, for formats that have minimums
    };

    INLINE void measure(const float* from) { scale = magnitude<GROUP>(from) / LEVELS; }

    INLINE void prepare(const float* from) {
        float step = scale;
        Ints levels[GROUP / LANES];
        UNROLL for (int i = 0; i < GROUP / LANES; i++) levels[i] = quantize(load(from + i * LANES), step);
        UNROLL for (int k = 0; k < GROUP; k += 32) store_levels(x + k, levels + k / LANES);
        auto add_up = [&](int first, int count) {
            Ints total = {};
            UNROLL for (int k = first; k < first + count; k += LANES) total += levels[k / LANES];
            return step > 0 ? to_floats(total) : Floats{};
        };
        if constexpr (BIAS) {
            UNROLL for (int k = 0; k < GROUP; k += SPAN) starts[k / SPAN] =
                Dot::start(-BIAS * fold_to_four(add_up(k, SPAN), [](Four a, Four b) { return a + b; }));
        } else {
            UNROLL for (int k = 0; k < GROUP; k += SPAN) totals[k / SPAN] = step * sum(add_up(k, SPAN));
        }
    }
};

}  // namespace

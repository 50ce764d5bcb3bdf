// How each weight type is laid out and multiplied.
//
// A matrix is cut into panels two vectors wide, and each panel into groups of 64 inputs, stored in
// the order in which a product reads them. A format gives the bytes of one panel's group
// (Weights), of one activation row's group (Inputs), and their product for ROWS rows at once.
#pragma once
#include "simd.h"

#if defined(__AVX2__) && !defined(__AVX512F__)
#define ONLY_AVX2
#endif

namespace {

constexpr int GROUP = 64, PANEL = 2 * LANES;
constexpr int PREFETCH_BYTES = 8192;

INLINE void prefetch_weights(const void* now) { prefetch((const char*)now + PREFETCH_BYTES, 4 * PANEL); }

struct Float32 {
    static constexpr int MAX_ROWS = REGISTERS * 3 / 8;
    struct Weights {
        float w[GROUP][PANEL];
    };
    struct Inputs {
        float x[GROUP];
    };

    static void put(Weights& to, int column, const float* values) {
        for (int k = 0; k < GROUP; k++) to.w[k][column] = values[k];
    }
    static float get(const Weights& from, int column, int k) { return from.w[k][column]; }
    static void prepare(Inputs& to, const float* x) { memcpy(to.x, x, sizeof to.x); }

    template <int ROWS>
    static INLINE void accumulate(Floats (&sums)[ROWS][2], const Inputs* in, const Weights& weights) {
        for (int k = 0; k < GROUP; k++) {
            prefetch_weights(weights.w[k]);
            Floats left = load(weights.w[k]), right = load(weights.w[k] + LANES);
            UNROLL for (int r = 0; r < ROWS; r++) {
                sums[r][0] += in[r].x[k] * left;
                sums[r][1] += in[r].x[k] * right;
            }
        }
    }
};

// sums += x * (left, right).
INLINE void add_scaled(Floats (&sums)[2], const float& x, Floats left, Floats right) {
#ifdef ONLY_AVX2
    // As assembly, because a tile needs every register, and GCC's own order leaves one sum in memory.
    Floats wide;
    asm volatile("vbroadcastss %3, %2; vfmadd231ps %4, %2, %0; vfmadd231ps %5, %2, %1"
                 : "+x"(sums[0]), "+x"(sums[1]), "=&x"(wide)
                 : "m"(x), "x"(left), "x"(right));
#else
    sums[0] += x * left;
    sums[1] += x * right;
#endif
}

// Two consecutive inputs share a word. A mask or a shift widens either, and AVX-512 BF16 takes both.
struct BFloat16 {
    static constexpr int MAX_ROWS = REGISTERS * 3 / 8;
    struct Weights {
        bf16 w[GROUP / 2][PANEL][2];
    };
    struct Inputs {
#ifdef __AVX512BF16__
        bf16 x[GROUP];
#else
        float x[GROUP];
#endif
    };

    static void put(Weights& to, int column, const float* values) {
        for (int k = 0; k < GROUP; k++) to.w[k / 2][column][k % 2].bits = load_as<uint32_t>(values + k) >> 16;
    }
    static float get(const Weights& from, int column, int k) { return widen(from.w[k / 2][column][k % 2]); }
    static void prepare(Inputs& to, const float* x) {
        for (int k = 0; k < GROUP; k += LANES) store(to.x + k, load(x + k));
    }

    template <int ROWS>
    static INLINE void accumulate(Floats (&sums)[ROWS][2], const Inputs* in, const Weights& weights) {
        _Pragma("GCC unroll 1") for (long k = 0; k < GROUP; k += 2) {
            auto pairs = weights.w[k / 2];
            prefetch_weights(pairs);
#ifdef __AVX512BF16__
            auto left = load_as<__m512bh>(pairs), right = load_as<__m512bh>(pairs + LANES);
            UNROLL for (int r = 0; r < ROWS; r++) {
                auto x = (__m512bh)_mm512_set1_epi32(load_as<int32_t>(in[r].x + k));
                sums[r][0] = _mm512_dpbf16_ps(sums[r][0], x, left);
                sums[r][1] = _mm512_dpbf16_ps(sums[r][1], x, right);
            }
#else
            UNROLL for (int odd = 0; odd < 2; odd++) {
                // Loading the pairs again is cheaper than the two registers that would hold them.
                asm volatile("" : "+r"(pairs));
                auto half = [odd](Words both) { return (Floats)(odd ? both & 0xffff0000 : both << 16); };
                Floats left = half(load_as<Words>(pairs)), right = half(load_as<Words>(pairs + LANES));
                UNROLL for (int r = 0; r < ROWS; r++) add_scaled(sums[r], in[r].x[k + odd], left, right);
            }
#endif
        }
    }
};

// Weights and activations each have a scale for every group. Four consecutive inputs share a word.
struct Int8 {
#ifdef __AVX512VNNI__
    static constexpr int MAX_ROWS = 12;
    static constexpr int BIAS = 128;  // VNNI wants one side unsigned; Inputs::offset takes it off again
#else
    static constexpr int MAX_ROWS = 4;
    static constexpr int BIAS = 0;
#endif
    struct Weights {
        uint8_t w[GROUP / 4][PANEL][4];
        bf16 scales[PANEL];
    };
    struct Inputs {
#ifdef ONLY_AVX2
        int16_t x[2][GROUP / 2];  // the even inputs, and the odd ones
#else
        int8_t x[GROUP];
#endif
        float scale;
        int32_t offset;
    };

    static float magnitude(const float* values) {
        Floats top = {}, poison = {};
        for (int k = 0; k < GROUP; k += LANES) {
            Floats x = load(values + k);
            top = most(top, most(x, -x));
            poison += x * 0;  // carries NaN and infinity into the scale
        }
        return peak(top) + sum(poison);
    }

    static Ints quantize(Floats x, float scale) {
        Floats shifted = x * (scale > 0 ? 1 / scale : 0) + 12582912.f;
        return (Ints)shifted - 0x4b400000;
    }

    static void put(Weights& to, int column, const float* values) {
        // The scale is rounded up to bf16 first, so its rounding costs no accuracy.
        to.scales[column].bits = (__builtin_bit_cast(uint32_t, magnitude(values) / 127) + 0xffff) >> 16;
        for (int k = 0; k < GROUP; k += LANES) {
            Bytes bytes = __builtin_convertvector(quantize(load(values + k), widen(to.scales[column])) + BIAS, Bytes);
            for (int i = 0; i < LANES; i += 4) memcpy(to.w[(k + i) / 4][column], (char*)&bytes + i, 4);
        }
    }
    static float get(const Weights& from, int column, int k) {
        return int8_t(from.w[k / 4][column][k % 4] - BIAS) * widen(from.scales[column]);
    }
    static void prepare(Inputs& to, const float* x) {
        float scale = magnitude(x) / 127;
        Ints total = {};
        int8_t bytes[GROUP];
        for (int k = 0; k < GROUP; k += LANES) {
            Ints levels = quantize(load(x + k), scale);
            total += levels;
            store_as(bytes + k, __builtin_convertvector(levels, Bytes));
        }
#ifdef ONLY_AVX2
        for (int k = 0; k < GROUP / 2; k++) to.x[0][k] = bytes[2 * k], to.x[1][k] = bytes[2 * k + 1];
        to.scale = scale / 256;
#else
        memcpy(to.x, bytes, GROUP);
        to.scale = scale;
#endif
        to.offset = scale > 0 ? -BIAS * int(sum(__builtin_convertvector(total, Floats))) : 0;
    }

#ifdef ONLY_AVX2
    // A shift or a mask makes each weight a 16-bit number, 256 times too large. Products of bytes
    // would overflow unless a sign were moved for every row, which takes the multipliers' ports.
    template <int ROWS>
    static INLINE void add_four(Ints (&totals)[ROWS][2], const Inputs* in, long k, const uint8_t (*w)[4]) {
        typedef uint16_t Pairs __attribute__((vector_size(4 * LANES)));
        UNROLL for (int odd = 0; odd < 2; odd++) {
            auto half = [odd](Pairs both) { return odd ? both & 0xff00 : both << 8; };
            Pairs left = half(load_as<Pairs>(w)), right = half(load_as<Pairs>(w + LANES));
            UNROLL for (int r = 0; r < ROWS; r++) {
                Ints x, product;
                asm volatile("vpbroadcastd %4, %2; vpmaddwd %5, %2, %3; vpmaddwd %6, %2, %2;"
                             "vpaddd %3, %0, %0; vpaddd %2, %1, %1"
                             : "+x"(totals[r][0]), "+x"(totals[r][1]), "=&x"(x), "=&x"(product)
                             : "m"(*(const int16_t(*)[2])(in[r].x[odd] + k / 2)), "x"(left), "x"(right));
            }
        }
    }
#else
    static INLINE Ints dot4(Ints total, Ints w, int32_t four) {
#ifdef __AVX512VNNI__
        // As assembly, because with the intrinsic GCC copies every accumulator on every round.
        asm("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(w), "v"(_mm512_set1_epi32(four)));
#else
        UNROLL for (int i = 0; i < 4; i++) total += ((Ints)((Words)w << (24 - 8 * i)) >> 24) * int8_t(four >> 8 * i);
#endif
        return total;
    }

    template <int ROWS>
    static INLINE void add_four(Ints (&totals)[ROWS][2], const Inputs* in, long k, const uint8_t (*w)[4]) {
        Ints left = load_as<Ints>(w), right = load_as<Ints>(w + LANES);
        UNROLL for (int r = 0; r < ROWS; r++) {
            totals[r][0] = dot4(totals[r][0], left, load_as<int32_t>(in[r].x + k));
            totals[r][1] = dot4(totals[r][1], right, load_as<int32_t>(in[r].x + k));
        }
    }
#endif

    template <int ROWS>
    static INLINE void accumulate(Floats (&sums)[ROWS][2], const Inputs* in, const Weights& weights) {
        Ints totals[ROWS][2];
        UNROLL for (int r = 0; r < ROWS; r++) totals[r][0] = totals[r][1] = Ints{} + (BIAS ? in[r].offset : 0);
        _Pragma("GCC unroll 1") for (long k = 0; k < GROUP; k += 4) {
            prefetch_weights(weights.w[k / 4]);
            add_four(totals, in, k, weights.w[k / 4]);
        }
        __builtin_prefetch((const char*)weights.scales + PREFETCH_BYTES);
        Floats scales[2] = {load(weights.scales), load(weights.scales + LANES)};
        UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < 2; v++) sums[r][v] +=
            __builtin_convertvector(totals[r][v], Floats) * (scales[v] * in[r].scale);
    }
};

template <class Body>
INLINE void with_format(long bits, const Body& body) {
    bits == 32 ? body(Float32{}) : bits == 16 ? body(BFloat16{}) : body(Int8{});
}

}  // namespace

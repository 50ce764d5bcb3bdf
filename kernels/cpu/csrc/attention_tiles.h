// Attention's two products, a tile at a time. No sum's order depends on the size of its tile.
#pragma once
#include <type_traits>
#include <utility>

#include "simd.h"

namespace {

constexpr long SPLIT = 256;               // keys
constexpr long SCORES = SPLIT + LANES;    // the pitch of a query's scores
constexpr int TILE = REGISTERS * 3 / 16;  // a tile keeps four sums in registers for each of these
constexpr int BUNDLE = LANES / 4;         // queries in a vector, with four lanes each

// The type in which pages of T are multiplied. Queries and weights are rounded to it, and sums are float32.
#ifdef __AVX512BF16__
template <class T>
using Operand = std::conditional_t<__is_same(T, bf16), bf16, float>;
#else
template <class T>
using Operand = float;
#endif

template <class E>
constexpr int PER_LANE = 4 / sizeof(E);

template <class E>
constexpr long STAGED = 16 * PER_LANE<E>;  // keys or values that are multiplied at once, and fit the first-level cache

template <class E>
INLINE Floats multiply_add(Floats sum, Floats a, Floats b) {
#ifdef __AVX512BF16__
    if constexpr (__is_same(E, bf16)) return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#endif
    return sum + a * b;
}

// Gives each lane a column of the first PER_LANE rows.
INLINE Floats load_columns(const float* const* rows, long column) { return load(rows[0] + column); }

#ifdef __AVX512BF16__
INLINE Floats load_columns(const bf16* const* rows, long column) {
    constexpr Ints ORDER = Ints{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + (LANES << 16);
    __m512i both = _mm512_castsi256_si512(load_as<__m256i>(rows[0] + column));
    both = _mm512_inserti64x4(both, load_as<__m256i>(rows[1] + column), 1);
    return (Floats)_mm512_permutexvar_epi16((__m512i)ORDER, both);
}
#endif

// Keeps a loaded vector in a register. The compiler would rather load it again for every use.
INLINE Floats in_register(Floats x) {
#ifdef __AVX2__
    asm("" : "+v"(x));
#endif
    return x;
}

// Gives four lanes' worth of memory to each query of a bundle.
INLINE Floats load_for_each(const void* from) {
#if defined(__AVX512F__)
    return _mm512_broadcast_f32x4(load_as<__m128>(from));
#elif defined(__AVX2__)
    return _mm256_broadcast_ps((const __m128*)from);
#else
    return load_as<Floats>(from);
#endif
}

// Interleaves the first or the second halves of each query's lanes in `a` and `b`, RUN lanes at a time.
template <int RUN, int HALF>
INLINE Floats interleave(Floats a, Floats b) {
    constexpr auto source = [](int lane) {
        bool is_from_b = lane / RUN % 2;
        return is_from_b * LANES + lane / 4 * 4 + 2 * HALF + (RUN == 1 ? lane % 4 / 2 : lane % 2);
    };
    return [&]<int... LANE>(std::integer_sequence<int, LANE...>) {
        return __builtin_shufflevector(a, b, source(LANE)...);
    }(std::make_integer_sequence<int, LANES>{});
}

// Takes a bundle's sums for four keys, and writes each query's four scores.
INLINE void store_scores(float* to, const Floats* x) {
    Floats ab = interleave<1, 0>(x[0], x[1]) + interleave<1, 1>(x[0], x[1]);
    Floats cd = interleave<1, 0>(x[2], x[3]) + interleave<1, 1>(x[2], x[3]);
    Floats all = interleave<2, 0>(ab, cd) + interleave<2, 1>(ab, cd);
    [&]<int... R>(std::integer_sequence<int, R...>) {
        (store_as(to + R * SCORES, __builtin_shufflevector(all, all, 4 * R, 4 * R + 1, 4 * R + 2, 4 * R + 3)), ...);
    }(std::make_integer_sequence<int, BUNDLE>{});
}

// Asks for rows of the pages at the pace of a product, so that memory works while it does. It goes through several
// runs of rows at once, because a core reads two pages faster side by side than one after the other.
template <class T>
struct RowsAhead {
    static constexpr int RUN = 16, RUNS = STAGED<Operand<T>> / RUN;
    const T* const* row;
    long width, at = 0;

    template <int ELEMENTS>
    INLINE void advance() {
        UNROLL for (int run = 0; run < RUNS; run++) prefetch(row[run * RUN] + at, ELEMENTS / RUNS * sizeof(T));
        if ((at += ELEMENTS / RUNS) >= width) row++, at = 0;
    }
};

// scores[r][j] = q[r] . keys[j]. `q` has a vector for each bundle and step. `count` is rounded up to whole tiles.
template <int BUNDLES, class E, class T>
__attribute__((noinline)) void score_tile(float* scores, const Floats* q, long q_stride, const E* const* keys,
                                          long count, RowsAhead<T> ahead) {
    constexpr int KEYS = 2 * BUNDLES <= TILE ? 8 : 4, STEP = 4 * PER_LANE<E>;
    for (long j = 0; j < count; j += KEYS) {
        Floats sums[BUNDLES][KEYS] = {};
        const Floats* own = q;
        long d = 0;
        do {
            ahead.template advance<KEYS * STEP>();
            Floats queries[BUNDLES];
            UNROLL for (int b = 0; b < BUNDLES; b++) queries[b] = in_register(own[b]);
            UNROLL for (int c = 0; c < KEYS; c++) {
                Floats key = load_for_each(keys[j + c] + d);
                UNROLL for (int b = 0; b < BUNDLES; b++) sums[b][c] = multiply_add<E>(sums[b][c], queries[b], key);
            }
            own += q_stride;
        } while ((d += STEP) < ahead.width);
        UNROLL for (int b = 0; b < BUNDLES; b++) UNROLL for (int c = 0; c < KEYS; c += 4)
            store_scores(scores + b * BUNDLE * SCORES + j + c, sums[b] + c);
    }
}

// sums[r][c] += weights[r] * value(c), for one lane of each query's weights.
template <class E, int ROWS, int VECTORS>
INLINE void add_weighted(Floats (&sums)[ROWS][VECTORS], const float* weights, const auto& value) {
    Floats shares[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) shares[r] = (Floats)(Ints{} + load_as<int32_t>(weights + r * SCORES));
    UNROLL for (int c = 0; c < VECTORS; c++) {
        Floats own = in_register(value(c));
        UNROLL for (int r = 0; r < ROWS; r++) sums[r][c] = multiply_add<E>(sums[r][c], shares[r], own);
    }
}

// out[r] += weights[r][j] * values[j], over j in order. Both hold E, and j counts lanes.
template <int ROWS, int VECTORS, class E, class T>
__attribute__((noinline)) void mix_tile(float* out, const float* weights, const E* const* values, long count,
                                        long pitch, RowsAhead<T> ahead) {
    for (long d = 0; d < ahead.width; d += VECTORS * LANES) {
        Floats sums[ROWS][VECTORS];
        UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int c = 0; c < VECTORS; c++) sums[r][c] =
            load(out + r * pitch + d + c * LANES);
        long j = 0;
        do {
            ahead.template advance<VECTORS * LANES * PER_LANE<E>>();
            auto value = [&](int c) { return load_columns(values + j * PER_LANE<E>, d + c * LANES); };
            add_weighted<E>(sums, weights + j, value);
        } while (++j < count);
        UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int c = 0; c < VECTORS; c++)
            store(out + r * pitch + d + c * LANES, sums[r][c]);
    }
}

// The same for a strip of columns of all a split's values, which `load_columns` has read. It overwrites `out`.
// Meanwhile it asks for the strip at `column` of the rows from `next` to `end`.
template <int ROWS, int VECTORS, class E>
__attribute__((noinline)) void mix_strip(float* out, const float* weights, const Floats (*strip)[VECTORS], long count,
                                         long pitch, const E* const* next, const E* const* end, long column) {
    Floats sums[ROWS][VECTORS] = {};
    long j = 0;
    do {
        if (next + j < end) prefetch(next[j] + column, VECTORS * LANES * sizeof(E));
        add_weighted<E>(sums, weights + j, [&](int c) { return strip[j][c]; });
    } while (++j < count);
    UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int c = 0; c < VECTORS; c++)
        store(out + r * pitch + c * LANES, sums[r][c]);
}

// Calls body<ROWS>(first) for tiles of about equal height that cover `count` rows.
template <class Body>
INLINE void for_tiles(long count, const Body& body) {
    for (long first = 0, rows; first < count; first += rows) {
        rows = ceil_div(count - first, ceil_div(count - first, TILE));
        with_divisor<TILE>(rows, [&]<int ROWS>() { body.template operator()<ROWS>(first); });
    }
}

}  // namespace

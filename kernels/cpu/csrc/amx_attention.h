// Attention's two products on AMX, for one split of bf16 pages. A decode uses them too, to have a prompt's bits.
//
// Keys are the rows of the first product, so they are read where they lie, and the scores are transposed. Values are
// the columns of the second, so they are copied, each two keys interleaved.
#pragma once
#include "amx.h"
#include "attention_tiles.h"

namespace {
namespace amx {

template <class T>
struct Attention;

template <class T>
constexpr bool ATTENDS = false;

#ifdef HAS_AMX
template <>
constexpr bool ATTENDS<bf16> = true;

INLINE void transpose(Floats (&x)[16]) {
    constexpr Ints LOW = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    UNROLL for (int round = 0; round < 4; round++) {
        Floats mixed[16];
        UNROLL for (int i = 0; i < 16; i++) mixed[i] =
            _mm512_permutex2var_ps(x[i / 2], __m512i(LOW + i % 2 * 8), x[i / 2 + 8]);
        UNROLL for (int i = 0; i < 16; i++) x[i] = mixed[i];
    }
}

// Sums past the last query come from whatever lies there, and nobody uses them. `rows` is as attention.h lists them.
template <>
struct Attention<bf16> {
    static constexpr long STEP = 32;                    // keys, queries or dimensions
    static constexpr long WEIGHTS = SPLIT / 2 + LANES;  // the pitch of a query's weights
    static_assert(STEP == STAGED<bf16>);

    long queries, width, value_width;
    float* scratch;

    long pitch() const { return width + LANES; }
    long padded() const { return ceil_div(queries, STEP) * STEP; }
    long scratch_floats() const { return SPLIT / 2 * pitch() + padded() * (WEIGHTS + pitch()); }

    // `q` has the first lane of each of `q_pitch` queries, and then their next.
    void score(float* scores, const float* q, long q_pitch, const bf16* const* rows, long count) const {
        // A step's sums are transposed after the next step's products, by when they have reached memory.
        auto sums = [&](long j) { return scratch + STEP / 2 * pitch() + j / STEP % 2 * STEP * padded(); };
        configure<16, 64>();
        for (long j = 0; j < count + STEP; j += STEP) {
            if (j < count) score_step(sums(j), q, q_pitch, rows + j);
            if (j) store_transposed(scores + j - STEP, sums(j - STEP));
        }
    }

    // Writes the sums of the values to `out`, by weights that lie at the start of each query's scores.
    void mix(float* out, const float* scores, const bf16* const* rows, long count) const {
        long pairs = ceil_div(count, STEP) * STEP / 2, pitch = this->pitch();
        float *values = scratch, *weights = values + SPLIT / 2 * pitch, *sums = weights + padded() * WEIGHTS;
        for (long i = 0; i < queries; i++) {
            store(weights + i * WEIGHTS + pairs - LANES, Floats{});
            memcpy(weights + i * WEIGHTS, scores + i * SCORES, count * sizeof(bf16));
        }
        for (long j = 0; j < count; j += STEP) interleave(values + j / 2 * pitch, rows + j);

        configure<16, 64>();
        RowsAhead<bf16> ahead = {rows + 2 * pairs + STEP, width};
        for (long d = 0; d < value_width; d += STEP) {
            fetch_step(ahead);
            for (long i = 0; i < queries; i += STEP) {
                bool is_tall = i + 16 < queries;
                zero_sums();
                for (long pair = 0; pair < pairs; pair += STEP / 2)
                    add_products({weights + i * WEIGHTS + pair, 4 * WEIGHTS, 64 * WEIGHTS, is_tall},
                                 {values + pair * pitch + d, 4 * pitch, 64});
                store_sums(sums + i * pitch + d, pitch, is_tall);
            }
        }
        for (long i = 0; i < queries; i++) memcpy(out + i * pitch, sums + i * pitch, 4 * value_width);
    }

    static INLINE void fetch_step(RowsAhead<bf16>& ahead) {
        UNROLL for (int i = 0; i < STEP / 2; i++) ahead.advance<2 * STEP>();
    }

    // Gives a step's keys: in their pages if each 16 lie end to end, and else copied.
    Factor keys_of(const bf16* const* rows) const {
        bool are_runs = true;
        for (long j = 0; j < STEP; j++) are_runs &= j % 16 == 0 || rows[j] == rows[j - 1] + width;
        if (are_runs) return {rows[0], 2 * width, 2 * (rows[16] - rows[0])};
        for (long j = 0; j < STEP; j++) memcpy(scratch + j * width / 2, rows[j], 2 * width);
        return {scratch, 2 * width, 32 * width};
    }

    void score_step(float* sums, const float* q, long q_pitch, const bf16* const* rows) const {
        Factor keys = keys_of(rows);
        RowsAhead<bf16> ahead = {rows + STEP, width};
        for (long i = 0; i < queries; i += STEP) {
            zero_sums();
            for (long d = 0; d < width; d += STEP) {
                if (!i) fetch_step(ahead);
                add_products({(const bf16*)keys.first + d, keys.stride, keys.to_second},
                             {q + d / 2 * q_pitch + i, 4 * q_pitch, 64, i + 16 < queries});
            }
            store_sums(sums + i, padded(), true);
        }
    }

    void store_transposed(float* scores, const float* sums) const {
        for (long j = 0; j < STEP; j += 16)
            for (long i = 0; i < queries; i += 16) {
                Floats square[16];
                UNROLL for (int r = 0; r < 16; r++) square[r] = load(sums + (j + r) * padded() + i);
                transpose(square);
                UNROLL for (int r = 0; r < 16; r++) {
                    if (i + r < queries) store(scores + (i + r) * SCORES + j, square[r]);
                }
            }
    }

    void interleave(float* to, const bf16* const* rows) const {
        long pitch = this->pitch();
        RowsAhead<bf16> ahead = {rows + STEP, value_width};
        for (long j = 0; j < STEP; j += 2, to += pitch) {
            const bf16* pair[] = {rows[j], rows[j + 1]};
            for (long d = 0; d < ahead.width; d += STEP) {
                ahead.advance<2 * STEP>();
                store(to + d, load_columns(pair, d));
                store(to + d + LANES, load_columns(pair, d + LANES));
            }
        }
    }
};
#endif

template <class T>
bool attends(long width) {
    return ATTENDS<T> && in_use && width % 32 == 0;
}

}  // namespace amx
}  // namespace

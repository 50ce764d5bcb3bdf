// N-gram embeddings: the hashes, the rows that they pick from a mapped table, and the gates on those.
#pragma once
#include <sys/mman.h>
#include <unistd.h>

#include "simd.h"

namespace {

constexpr long RECENT_TOKENS = 16;

void hash_ngrams(int32_t* picked, const int32_t* token_ids, long tokens, const uint64_t* multipliers,
                 const int64_t* sizes, const int64_t* offsets, long eos, long ngram_size, long heads, float* states,
                 long slot_stride, long rows, const int32_t* starts, const int32_t* slots,
                 const int32_t* has_initial_state, const int32_t* kept_lengths, const int32_t* snapshot_slots) {
    memset(picked + starts[rows] * heads, 0, 4 * (tokens - starts[rows]) * heads);
    parallel_rows(rows, [&](long row) {
        if (starts[row] == starts[row + 1]) return;
        float recent[RECENT_TOKENS], *own = states + slots[row] * slot_stride;
        for (long j = 0; j < RECENT_TOKENS; j++) recent[j] = has_initial_state[row] ? own[j] : eos;
        for (long t = starts[row]; t < starts[row + 1]; t++) {
            uint64_t hash = token_ids[t] * multipliers[0];
            bool has_ended = false;
            for (long back = 1, head = 0; back < ngram_size; back++) {
                long earlier = recent[RECENT_TOKENS - back];
                has_ended |= earlier == eos;
                hash ^= (has_ended ? eos : earlier) * multipliers[back];
                for (; head < back * heads / (ngram_size - 1); head++) {
                    int64_t rest = (int64_t)hash % sizes[head];
                    picked[t * heads + head] = offsets[head] + (rest < 0 ? rest + sizes[head] : rest);
                }
            }
            memmove(recent, recent + 1, sizeof recent - 4);
            recent[RECENT_TOKENS - 1] = token_ids[t];
            if (snapshot_slots[t] >= 0) memcpy(states + snapshot_slots[t] * slot_stride, recent, sizeof recent);
            if (t + 1 - starts[row] == kept_lengths[row]) memcpy(own, recent, sizeof recent);
        }
    });
}

// Reads up to a vector of numbers, at any alignment.
template <class T>
INLINE Floats stored_numbers(const uint8_t* from, long count) {
    T numbers[LANES] = {};
    count >= LANES ? memcpy(numbers, from, sizeof numbers) : memcpy(numbers, from, count * sizeof(T));
    if constexpr (__is_same(T, fp8)) {
        Ints bits = load_ints((const int8_t*)numbers);
        return (Floats)((Ints)(widen_fp16((bits & 127) << 7) * 256) | (bits & INT32_MIN));
    } else return load(numbers);
}

template <class T>
void widen_numbers(float* y, const uint8_t* row, long width, float scale) {
    for (long i = 0; i < width; i += LANES)
        store_up_to(y + i, stored_numbers<T>(row + i * sizeof(T), width - i) * scale, width - i);
}

// GGUF's blocks of 32: a scale, perhaps a minimum, perhaps each code's fifth bit, and the codes.
template <int BITS, bool HAS_MIN, bool HAS_LEVELS = false>
void widen_blocks(float* y, const uint8_t* block, long width, float) {
    static constexpr int8_t LEVELS[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    constexpr long HEADER = HAS_MIN ? 4 : 2;
    for (long first = 0; first < width; first += 32, block += HEADER + 4 * BITS) {
        Floats header = stored_numbers<fp16>(block, HEADER / 2);
        uint32_t fifth_bits = BITS == 5 ? load_as<uint32_t>(block + HEADER) : 0;
        const uint8_t* codes = block + HEADER + (BITS == 5 ? 4 : 0);
        for (int k = 0; k < 32; k++) {
            int code = (codes[k % 16] >> k / 16 * 4 & 15) | (fifth_bits >> k & 1) << 4;
            if constexpr (BITS == 8) code = (int8_t)codes[k];
            else if constexpr (HAS_LEVELS) code = LEVELS[code];
            else if constexpr (!HAS_MIN) code -= 1 << (BITS - 1);
            y[first + k] = header[0] * code + header[1];
        }
    }
}

// In the order of ROW_TYPES in backend.py.
constexpr void (*WIDEN_ROW[])(float*, const uint8_t*, long, float) = {
    widen_numbers<float>,   widen_numbers<fp16>,          widen_numbers<bf16>,    widen_numbers<fp8>,
    widen_blocks<4, false>, widen_blocks<4, true>,        widen_blocks<5, false>, widen_blocks<5, true>,
    widen_blocks<8, false>, widen_blocks<4, false, true>,
};

// All the rows' pages are asked for before any is touched, so that those on disk are read side by side.
void read_rows(float* y, const int32_t* picked, long count, const int64_t* first_rows, const uint8_t* const* addresses,
               long parts, long type, long width, long row_bytes, float scale) {
    auto address = [&](long i) {
        long part = 0;
        for (long span = parts; span > 1; span -= span / 2)
            if (first_rows[part + span / 2] <= picked[i]) part += span / 2;
        return addresses[part] + (picked[i] - first_rows[part]) * row_bytes;
    };
    long page = sysconf(_SC_PAGESIZE);
    parallel_rows(count, [&](long i) {
        uintptr_t start = (uintptr_t)address(i);
        madvise((void*)(start - start % page), start % page + row_bytes, MADV_WILLNEED);
    });
    parallel_rows(count, [&](long i) { WIDEN_ROW[type](y + i * width, address(i), width, scale); });
}

void gate_ngrams(float* y, float* normed, const float* x, const float* keys_and_value, long tokens, long streams,
                 long width, const float* score_weight, const float* conv_weight, float eps) {
    auto inverse_rms = [=](const float* row) { return 1 / sqrtf(sum_of_squares(row, width) / width + eps); };
    parallel_rows(tokens * streams, [&](long task) {
        long t = task / streams, first = task % streams * width, at = task * width;
        const float *query = x + at, *key = keys_and_value + t * (streams + 1) * width + first;
        const float* value = key - first + streams * width;
        Floats products = {};
        for (long i = 0, left = width; left > 0; i += LANES, left -= LANES)
            products = fused(load_up_to(query + i, left) * load_up_to(key + i, left),
                             load_up_to(score_weight + first + i, left), products);
        float score = sum(products) * inverse_rms(query) * inverse_rms(key) / sqrtf(width);
        float gate = sigmoid(score == 0 ? 0 : copysignf(sqrtf(most(1e-6f, fabsf(score))), score));
        for (long i = 0; i < width; i++) y[at + i] = gate * value[i];
        float scale = inverse_rms(y + at);
        for (long i = 0; i < width; i++) normed[at + i] = y[at + i] * scale * conv_weight[first + i];
    });
}

}  // namespace

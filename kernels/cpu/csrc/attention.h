// Causal attention over pages. Nothing past a row's end is ever read: it may be an old state.
#pragma once
#include "simd.h"

namespace {

// One KV head of one row, and the query heads that share it.
template <class T>
struct Head {
    const float *q, *gate;
    float* y;
    long stride, gate_stride, group, width;
    const T* keys;
    const int32_t* pages;
    long page_stride, block_size, to_values;
    float scale;  // of the scores

    // Where the keys of tokens [first, first + count) lie.
    void locate(const T** rows, long first, long count) const {
        for (long i = 0, page = first / block_size, offset = first % block_size; i < count; i++) {
            rows[i] = keys + pages[page] * page_stride + offset * width;
            if (++offset == block_size) page++, offset = 0;
        }
    }

    void apply_gate(long token, long g) const {
        float* out = y + token * stride + g * width;
        for (long d = 0; gate && d < width; d += LANES)
            store(out + d, load(out + d) * sigmoid(load(gate + token * gate_stride + g * width + d)));
    }
};

// Prefill: each lane is one query, so the softmax needs no sum across lanes.

constexpr long QUERIES = 2 * LANES, KEYS = 32, TILE = REGISTERS / 4;

// sums[r] += a[r * row_stride + i * step] * b[i], over i.
INLINE void outer_products(Floats (&sums)[TILE][2], const float* a, long row_stride, long step, const Floats (*b)[2],
                           long count) {
    for (long i = 0; i < count; i++, a += step)
        UNROLL for (int r = 0; r < TILE; r++) UNROLL for (int v = 0; v < 2; v++) sums[r][v] +=
            a[r * row_stride] * b[i][v];
}

// Queries are numbered token by token, and within a token head by head.
template <class T>
void attend_block(const Head<T> head, long first, long count, long past) {
    long width = head.width, padded = width + LANES;  // off a power of two, to spread over the cache's sets
    auto q = (Floats(*)[2])scratch<float>(pool::LOCAL, 2 * width * QUERIES + KEYS * padded), out = q + width;
    auto staged = (float*)(out + width);
    memset(q, 0, 2 * width * sizeof *q);
    Ints last[2] = {};  // the last key that each query sees
    float scale = head.scale;
    for (long i = 0; i < count; i++) {
        long token = (first + i) / head.group, g = (first + i) % head.group;
        last[i / LANES][i % LANES] = past + token;
        for (long d = 0; d < width; d++) ((float*)q[d])[i] = head.q[token * head.stride + g * width + d] * scale;
    }

    Floats top[2] = {splat(-INFINITY), splat(-INFINITY)}, total[2] = {};
    for (long start = 0, end = past + (first + count - 1) / head.group + 1; start < end; start += KEYS) {
        long keys = least(KEYS, end - start);
        const T* rows[KEYS];
        head.locate(rows, start, keys);
        auto stage = [&](long offset) {
            for (long j = 0; j < keys; j++)
                for (long d = 0; d < width; d += LANES) store(staged + j * padded + d, load(rows[j] + offset + d));
        };

        Floats scores[KEYS][2], fade[2];
        stage(0);
        for (long j = 0; j < keys; j += TILE) {
            Floats sums[TILE][2] = {};
            outer_products(sums, staged + j * padded, padded, 1, q, width);
            UNROLL for (int r = 0; r < TILE; r++) UNROLL for (int v = 0; v < 2; v++) scores[j + r][v] =
                last[v] >= int(start + j + r) ? sums[r][v] : splat(-INFINITY);
        }
        for (int v = 0; v < 2; v++) {
            Floats before = top[v];
            for (long j = 0; j < keys; j++) top[v] = most(top[v], scores[j][v]);
            fade[v] = exp(before - top[v]);
            total[v] *= fade[v];
            for (long j = 0; j < keys; j++) total[v] += scores[j][v] = exp(scores[j][v] - top[v]);
        }
        stage(head.to_values);
        for (long d = 0; d < width; d += TILE) {
            Floats sums[TILE][2];
            UNROLL for (int r = 0; r < TILE; r++) UNROLL for (int v = 0; v < 2; v++) sums[r][v] =
                out[d + r][v] * fade[v];
            outer_products(sums, staged + d, 1, padded, scores, keys);
            UNROLL for (int r = 0; r < TILE; r++) UNROLL for (int v = 0; v < 2; v++) out[d + r][v] = sums[r][v];
        }
    }

    for (long i = 0; i < count; i++) {
        long token = (first + i) / head.group, g = (first + i) % head.group;
        float share = 1 / total[i / LANES][i % LANES];
        for (long d = 0; d < width; d++) head.y[token * head.stride + g * width + d] = ((float*)out[d])[i] * share;
        head.apply_gate(token, g);
    }
}

// Decode: the context is split among threads. Each split leaves, for each query head, its weighted
// values, then its highest score and the sum of its weights.

constexpr long SPLIT = 256;

template <int HEADS, class T>
void attend_split(const Head<T> head, long g, long first, long count, float* partials) {
    constexpr long AHEAD = 8;
    long width = head.width, size = width + LANES;
    const T* rows[SPLIT];
    head.locate(rows, first, count);
    float scores[HEADS][SPLIT], scale = head.scale;
    for (long j = 0; j < count; j++) {
        prefetch(rows[least(j + AHEAD, count - 1)], width * sizeof(T));
        prefetch(rows[j] + head.to_values, width * sizeof(T));
        Floats sums[HEADS] = {};
        for (long d = 0; d < width; d += LANES) {
            Floats key = load(rows[j] + d);
            UNROLL for (int h = 0; h < HEADS; h++) sums[h] += load(head.q + (g + h) * width + d) * key;
        }
        UNROLL for (int h = 0; h < HEADS; h++) scores[h][j] = sum(sums[h]) * scale;
    }
    for (int h = 0; h < HEADS; h++) {
        for (long j = count; j % LANES; j++) scores[h][j] = -INFINITY;
        Floats tops = splat(-INFINITY), total = {};
        for (long j = 0; j < count; j += LANES) tops = most(tops, load(scores[h] + j));
        float top = peak(tops);
        for (long j = 0; j < count; j += LANES) {
            Floats weights = exp(load(scores[h] + j) - top);
            store(scores[h] + j, weights);
            total += weights;
        }
        partials[(g + h) * size + width] = top;
        partials[(g + h) * size + width + 1] = sum(total);
    }
    with_divisor<REGISTERS / 8>(width / LANES, [&]<int VECTORS>() {
        for (long d = 0; d < width; d += VECTORS * LANES) {
            Floats sums[HEADS][VECTORS] = {};
            for (long j = 0; j < count; j++) UNROLL for (int c = 0; c < VECTORS; c++) {
                    Floats value = load(rows[j] + head.to_values + d + c * LANES);
                    UNROLL for (int h = 0; h < HEADS; h++) sums[h][c] += scores[h][j] * value;
                }
            UNROLL for (int h = 0; h < HEADS; h++) UNROLL for (int c = 0; c < VECTORS; c++)
                store(partials + (g + h) * size + d + c * LANES, sums[h][c]);
        }
    });
}

template <class T>
void merge_splits(const Head<T> head, const float* partials, long splits) {
    long width = head.width, step = head.group * (width + LANES);
    for (long g = 0; g < head.group; g++, partials += width + LANES) {
        float top = -INFINITY, total = 0, *y = head.y + g * width;
        for (long s = 0; s < splits; s++) top = most(top, partials[s * step + width]);
        memset(y, 0, 4 * width);
        for (long s = 0; s < splits; s++) {
            float weight = expf(partials[s * step + width] - top);
            total += weight * partials[s * step + width + 1];
            for (long d = 0; d < width; d++) y[d] += weight * partials[s * step + d];
        }
        for (long d = 0; d < width; d++) y[d] /= total;
        head.apply_gate(0, g);
    }
}

void attention(float* y, const float* q, const float* gate, long gate_stride, float scale, long heads, void* kv,
               bool kv_is_bf16, long page_stride, long kv_heads, long block_size, long width, long rows,
               const int32_t* starts, const int32_t* lengths, const int32_t* page_ids, const int32_t* page_starts) {
    struct Task {
        long row, kv_head, part, partials;
    };
    long group = heads / kv_heads, split_size = group * (width + LANES), count = 0, splits = 0;
    auto queries = [&](long row) -> long { return starts[row + 1] - starts[row]; };
    auto parts = [&](long row) {
        return queries(row) == 1 ? ceil_div(lengths[row], SPLIT) : ceil_div(queries(row) * group, QUERIES);
    };
    for (long row = 0; row < rows; row++) count += kv_heads * parts(row);
    Task *tasks = scratch<Task>(pool::TASKS, count + rows * kv_heads), *merges = tasks + count, *merges_end = merges;
    for (long row = 0, i = 0; row < rows; row++)
        for (long kv_head = 0; kv_head < kv_heads; kv_head++) {
            if (queries(row) == 1) *merges_end++ = {row, kv_head, 0, splits * split_size};
            for (long part = 0; part < parts(row); part++, splits += queries(row) == 1)
                tasks[i++] = {row, kv_head, part, splits * split_size};
        }
    float* partials = scratch<float>(pool::PARTIALS, splits * split_size);

    with_cache_type(kv, kv_is_bf16, [&]<class T>(T* pages) {
        auto head_of = [&](const Task& task) -> Head<T> {
            long start = starts[task.row], column = task.kv_head * group * width, stride = heads * width;
            return {q + start * stride + column,
                    gate ? gate + start * gate_stride + column : nullptr,
                    y + start * stride + column,
                    stride,
                    gate_stride,
                    group,
                    width,
                    pages + task.kv_head * block_size * width,
                    page_ids + page_starts[task.row],
                    page_stride,
                    block_size,
                    kv_heads * block_size * width,
                    scale};
        };
        parallel(count, [&](long i) {
            const Task& task = tasks[i];
            long length = lengths[task.row], tokens = queries(task.row);
            if (tokens > 1) {
                long first = task.part * QUERIES;
                return attend_block(head_of(task), first, least(QUERIES, tokens * group - first), length - tokens);
            }
            with_divisor<4>(group, [&]<int HEADS>() {
                long first = task.part * SPLIT;
                for (long g = 0; g < group; g += HEADS)
                    attend_split<HEADS>(head_of(task), g, first, least(SPLIT, length - first),
                                        partials + task.partials);
            });
        });
        parallel_rows(merges_end - merges, [&](long i) {
            merge_splits(head_of(merges[i]), partials + merges[i].partials, parts(merges[i].row));
        });
    });
}

}  // namespace

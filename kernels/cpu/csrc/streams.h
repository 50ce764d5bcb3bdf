// Several residual streams, side by side in a token's row.
#pragma once
#include "norms.h"

namespace {

constexpr long STREAM_FLOATS_A_TASK = 8 << 10;  // less is not worth handing to another thread

// A row of streams is wide enough to be a task by itself, so that a few decodes are shared among threads too.
template <class Task>
void parallel_wide_rows(long tokens, long width, const Task& task) {
    long run = ceil_div(STREAM_FLOATS_A_TASK, width);
    parallel<4>(ceil_div(tokens, run), [&](long i) {
        for (long t = i * run; t < least(tokens, (i + 1) * run); t++) task(t);
    });
}

void spread_streams(float* streams, const float* x, long tokens, long count, long hidden) {
    parallel_wide_rows(tokens, count * hidden, [&](long t) {
        for (long s = 0; s < count; s++) memcpy(streams + (t * count + s) * hidden, x + t * hidden, 4 * hidden);
    });
}

// `delta` may be null, and so may the norm's `weight`.
void write_streams(float* y, float* streams, const float* delta, const float* gates, long gates_stride, long tokens,
                   long count, long hidden, const float* weight, float eps) {
    parallel_wide_rows(tokens, count * hidden, [&](long t) {
        for (long s = 0; s < count; s++) {
            long at = (t * count + s) * hidden;
            if (delta) add_row(streams + at, delta + t * hidden, 2 * sigmoid(gates[t * gates_stride + s]), hidden);
            if (weight) normalize(y + at, streams + at, weight + s * hidden, hidden, eps);
        }
    });
}

// One stream at a time, so that memory is read in order. The sum stays in the nearest cache.
void mix_streams(float* y, const float* streams, const float* logits, long tokens, long count, long hidden) {
    parallel_wide_rows(tokens, count * hidden, [&](long t) {
        float* sum = y + t * hidden;
        memset(sum, 0, 4 * hidden);
        for (long s = 0, at = t * count * hidden; s < count; s++, at += hidden)
            for (long i = 0, left = hidden; left > 0; i += LANES, left -= LANES) {
                Floats share = sigmoid(load_up_to(logits + at + i, left));
                store_up_to(sum + i, fused(share, load_up_to(streams + at + i, left), load_up_to(sum + i, left)), left);
            }
    });
}

void silu_rows(float* x, long stride, long tokens, long width) {
    parallel_wide_rows(tokens, width, [&](long t) {
        float* row = x + t * stride;
        for (long i = 0; i < width; i += LANES) store_up_to(row + i, silu(load_up_to(row + i, width - i)), width - i);
    });
}

}  // namespace

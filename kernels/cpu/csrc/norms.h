// RMS norms, and the residual sums and gates that are fused with them.
#pragma once
#include "simd.h"

namespace {

INLINE void normalize(float* y, const float* x, const float* weight, long width, float eps) {
    float scale = 1 / sqrtf(sum_of_squares(x, width) / width + eps);
    for (long i = 0; i < width; i++) y[i] = x[i] * scale * weight[i];
}

INLINE void add_row(float* x, const float* delta, float scale, long width) {
    for (long i = 0; i < width; i++) x[i] += scale * delta[i];
}

INLINE void gate_row(float* y, const float* x, const float* gate, long width, bool is_sigmoid) {
    for (long i = 0; i < width; i += LANES) {
        auto z = load_up_to(gate + i, width - i);
        store_up_to(y + i, load_up_to(x + i, width - i) * (is_sigmoid ? sigmoid(z) : silu(z)), width - i);
    }
}

void add(float* x, const float* delta, float scale, long tokens, long width) {
    parallel_rows(tokens, [&](long t) { add_row(x + t * width, delta + t * width, scale, width); });
}

void scale_rows(float* x, long stride, long tokens, long width, float factor) {
    for (long t = 0; t < tokens; t++)
        for (long i = 0; i < width; i++) x[t * stride + i] *= factor;
}

void rms_norm(float* x, long stride, long tokens, long width, const float* weight, float eps) {
    parallel_rows(tokens, [&](long t) { normalize(x + t * stride, x + t * stride, weight, width, eps); });
}

void add_rms_norm(float* y, float* residual, const float* delta, float scale, long tokens, long width,
                  const float* weight, float eps) {
    parallel_rows(tokens, [&](long t) {
        float* row = residual + t * width;
        if (delta) add_row(row, delta + t * width, scale, width);
        normalize(y + t * width, row, weight, width, eps);
    });
}

void gated_rms_norm(float* y, const float* x, const float* gate, long gate_stride, long tokens, long width,
                    const float* weight, float eps, long group_size, bool gate_first, bool is_sigmoid,
                    bool normalizes) {
    parallel_rows(tokens, [&](long t) {
        float* row = y + t * width;
        if (gate_first) gate_row(row, x + t * width, gate + t * gate_stride, width, is_sigmoid);
        const float* input = gate_first ? row : x + t * width;
        if (normalizes)
            for (long i = 0; i < width; i += group_size) normalize(row + i, input + i, weight + i, group_size, eps);
        else
            for (long i = 0; i < width; i++) row[i] = input[i] * weight[i];
        if (!gate_first) gate_row(row, row, gate + t * gate_stride, width, is_sigmoid);
    });
}

}  // namespace

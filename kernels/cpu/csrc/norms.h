// RMS norms, fused with what comes before or after them.
#pragma once
#include "simd.h"

namespace {

INLINE void rms_norm(float* y, const float* x, const float* weight, long width, float eps) {
    float scale = 1 / sqrtf(sum_of_squares(x, width) / width + eps);
    for (long i = 0; i < width; i++) y[i] = x[i] * scale * weight[i];
}

void add_rms_norm(float* y, float* residual, const float* delta, long tokens, long width, const float* weight,
                  float eps) {
    parallel_rows(tokens, [&](long t) {
        float* row = residual + t * width;
        if (delta)
            for (long i = 0; i < width; i++) row[i] += delta[t * width + i];
        rms_norm(y + t * width, row, weight, width, eps);
    });
}

void gated_rms_norm(float* y, const float* x, const float* gate, long gate_stride, long tokens, long width,
                    const float* weight, long head_width, float eps) {
    parallel_rows(tokens, [&](long t) {
        float* row = y + t * width;
        for (long i = 0; i < width; i += head_width) rms_norm(row + i, x + t * width + i, weight, head_width, eps);
        for (long i = 0; i < width; i += LANES) {
            Floats z = load_up_to(gate + t * gate_stride + i, width - i);
            store_up_to(row + i, load_up_to(row + i, width - i) * silu(z), width - i);
        }
    });
}

}  // namespace

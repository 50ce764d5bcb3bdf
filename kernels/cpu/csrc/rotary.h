// From a projection to rotated queries, and keys and values in their pages.
#pragma once
#include "kv.h"
#include "norms.h"

namespace {

// A token's cosines and sines, in `room`. It has a position on each of three axes, and each frequency follows one.
struct Turns {
    float *cos, *sin;
    long pairs;

    INLINE Turns(float* room, const float* frequencies, const int32_t* axes, float scale, long pairs,
                 const int32_t* positions)
        : cos(room), sin(room + pairs), pairs(pairs) {
        for (long i = 0; i < pairs; i++) {
            float angle = positions[axes[i]] * frequencies[i];
            cos[i] = cosf(angle) * scale;
            sin[i] = sinf(angle) * scale;
        }
    }

    INLINE void apply(float* y) const {
        for (long i = 0; i < pairs; i += LANES) {
            auto part = [&](const float* from) { return load_up_to(from + i, pairs - i); };
            Floats a = part(y), b = part(y + pairs);
            store_up_to(y + i, fused(a, part(cos), -b * part(sin)), pairs - i);
            store_up_to(y + pairs + i, fused(b, part(cos), a * part(sin)), pairs - i);
        }
    }
};

void rotate_into_pages(float* q, const float* qkv, long stride, long tokens, long heads, const float* q_norm,
                       const float* k_norm, float eps, const float* frequencies, const int32_t* axes, float scale,
                       long pairs, void* kv, long kv_itemsize, long page_stride, long kv_heads, long block_size,
                       long width, const int32_t* positions, const int32_t* places, float k_factor, float v_factor) {
    with_kv_type(kv, kv_itemsize, [&](auto* pages) {
        parallel_rows(tokens, [&](long t) {
            float* head = scratch<float>(pool::LOCAL, width + 2 * pairs);
            Turns turns(head + width, frequencies, axes, scale, pairs, positions + 3 * t);
            auto place = pages + places[t] / block_size * page_stride + places[t] % block_size * width;
            for (long h = 0; h < heads + 2 * kv_heads; h++) {
                const float* x = qkv + t * stride + h * width;
                float* y = h < heads ? q + (t * heads + h) * width : head;
                bool is_value = h >= heads + kv_heads;
                if (q_norm && !is_value) normalize(y, x, h < heads ? q_norm : k_norm, width, eps);
                else memcpy(y, x, 4 * width);
                if (!is_value) turns.apply(y);
                if (h >= heads)
                    for (long i = 0; i < width; i += LANES)
                        store(place + (h - heads) * block_size * width + i,
                              load(y + i) * (is_value ? v_factor : k_factor));
            }
        });
    });
}

}  // namespace

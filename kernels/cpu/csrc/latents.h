// From latent attention's projection to its pages. attention.h reads them.
#pragma once
#include "rotary.h"

namespace {

// A token's latent is normed. The key that all heads share follows it, and is rotated, as are the queries for that key.
void store_latents(const float* compressed, long stride, long tokens, float* q, long q_stride, long heads,
                   const float* norm, float eps, long rank, const float* frequencies, const int32_t* axes, float scale,
                   long pairs, void* kv, long kv_itemsize, long page_stride, long block_size, long width,
                   const int32_t* positions, const int32_t* places, float factor) {
    with_kv_type(kv, kv_itemsize, [&](auto* pages) {
        parallel_rows(tokens, [&](long t) {
            float* row = scratch<float>(pool::LOCAL, width + 2 * pairs);
            normalize(row, compressed + t * stride, norm, rank, eps);
            memcpy(row + rank, compressed + t * stride + rank, 4 * (width - rank));
            Turns turns(row + width, frequencies, axes, scale, pairs, positions + 3 * t);
            for (long h = 0; h < heads; h++) turns.apply(q + t * q_stride + h * (width - rank));
            turns.apply(row + rank);
            auto place = pages + places[t] / block_size * page_stride + places[t] % block_size * width;
            for (long i = 0; i < width; i += LANES) store(place + i, load(row + i) * factor);
        });
    });
}

}  // namespace

// Sampling without a sort: each cut-off is found by bisection, over fewer and fewer survivors.
#pragma once
#include "simd.h"

namespace {

struct Draw {
    double temperature, top_k, top_p, min_p, key;
};

INLINE uint32_t mix(uint32_t x) {
    x = (x ^ x >> 16) * 0x85ebca6b;
    x = (x ^ x >> 13) * 0xc2b2ae35;
    return x ^ x >> 16;
}

long argmax(const float* x, long count) {
    constexpr long RUN = 16 * LANES;
    long best = 0, i = 0;
    float top = -INFINITY;
    for (; i + RUN <= count; i += RUN) {
        Floats tops = splat(-INFINITY);
        for (long j = 0; j < RUN; j += LANES) tops = most(load(x + i + j), tops);
        if (float here = peak(tops); here > top) top = here, best = i;
    }
    for (long j = best, end = least(best + RUN, i); j < end; j++)
        if (x[j] > x[best] || x[best] != x[best]) best = j;
    for (; i < count; i++)
        if (x[i] > x[best]) best = i;
    return best;
}

// Tokens with their weights, relative to the best token's. Zeros pad the weights to whole vectors.
struct Candidates {
    float* weights;
    int32_t* tokens;
    long count;

    // The number, or the mass, of the candidates that weigh at least `floor`.
    float measure(float floor, bool by_mass) const {
        Floats total = {};
        for (long i = 0; i < count; i += LANES) {
            Floats w = load(weights + i);
            total += w >= floor ? (by_mass ? w : splat(1)) : Floats{};
        }
        return sum(total);
    }

    void drop_below(float floor) {
        long kept = 0;
        for (long i = 0; i < count; i++) {
            weights[kept] = weights[i], tokens[kept] = tokens[i];
            kept += weights[i] >= floor;
        }
        store(weights + (count = kept), Floats{});
    }

    // Keeps the heaviest candidates that together reach `wanted`.
    void keep(float wanted, bool by_mass) {
        // Positive floats order as their bits do.
        uint32_t low = __builtin_bit_cast(uint32_t, 1e-37f), high = __builtin_bit_cast(uint32_t, 1.f) + 1;
        while (high - low > 1) {
            uint32_t middle = (low + high) / 2;
            float floor = __builtin_bit_cast(float, middle), reached = measure(floor, by_mass);
            (reached >= wanted ? low : high) = middle;
            if (reached >= wanted && !by_mass && reached < count / 16) drop_below(floor);
        }
        drop_below(__builtin_bit_cast(float, low));
    }
};

long sample_row(const float* logits, long vocab, Draw draw) {
    long best = argmax(logits, vocab);
    if (!draw.temperature) return best;
    float* weights = scratch<float>(pool::LOCAL, 2 * (vocab + LANES));
    Candidates left = {weights, (int32_t*)(weights + vocab + LANES), vocab};
    for (long i = 0; i < vocab; i += LANES)
        store(weights + i, exp((load_up_to(logits + i, vocab - i) - logits[best]) / float(draw.temperature)));
    store(weights + vocab, Floats{});
    for (long i = 0; i < vocab; i++) left.tokens[i] = i;

    if (draw.min_p > 0) left.drop_below(draw.min_p);
    if (draw.top_k > 0 && draw.top_k < left.count) left.keep(draw.top_k, false);
    if (draw.top_p < 1) left.keep(draw.top_p * left.measure(0, true), true);

    // The race: the highest weight over exponential noise wins. The noise is at least `uniform`,
    // which rules most tokens out without a logarithm.
    float record = 0;
    for (long i = 0; i < left.count; i++) {
        float uniform = (mix(mix(left.tokens[i]) ^ uint32_t(draw.key)) + 0.5f) * 0x1p-32f;
        if (weights[i] <= record * uniform) continue;
        if (float score = weights[i] / -log1pf(-uniform); score > record) record = score, best = left.tokens[i];
    }
    return best;
}

void sample(int64_t* tokens, const float* logits, long stride, long vocab, const Draw* draws, long rows) {
    parallel(rows, [&](long row) { tokens[row] = sample_row(logits + row * stride, vocab, draws[row]); });
}

}  // namespace

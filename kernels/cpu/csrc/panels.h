// What all packed weights share.
//
// A matrix is cut into panels two vectors wide, with an output in each lane, and each panel into blocks
// of inputs, stored in the order in which a product reads them. A format is a struct with:
//
//   Weights     one panel's BLOCK inputs
//   Inputs      one activation row's GROUP inputs, and how to `prepare` them
//   accumulate  their product for up to MAX_ROWS rows, which advances the prefetcher PREFETCHES times
//   widen       a block as float32
//   put         one output's part of a block
//
// Every row sums its terms in the same order, however many rows share the product.
#pragma once
#include "simd.h"

namespace {

constexpr int PANEL = 2 * LANES;

typedef Floats Wide[2];  // a panel's weights for one input

// Asks for weights ahead of their use, evenly over the time that a product takes.
struct Prefetcher {
    const char* next;
    long stride;

    template <int MOST_BYTES>
    INLINE void advance() {
        UNROLL for (int i = 0; i < MOST_BYTES; i += 64) __builtin_prefetch(next + i);
        next += stride;
    }
};

}  // namespace

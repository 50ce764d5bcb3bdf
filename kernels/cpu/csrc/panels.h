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
        advance_in_parts<MOST_BYTES, 1>(0);
    }

    // For many cache lines, which come more slowly if they are asked for all at once.
    template <int MOST_BYTES, int PARTS>
    INLINE void advance_in_parts(int part) {
        constexpr int LINES = (MOST_BYTES + 63) / 64;
        UNROLL for (int line = LINES * part / PARTS; line < LINES * (part + 1) / PARTS; line++)
            __builtin_prefetch(next + 64 * line);
        if (part == PARTS - 1) next += stride;
    }
};

// Reads a byte of each cache line. The CPU's own prefetcher loses a stream whose lines are first read out of order.
template <class T>
INLINE void touch(const T& data) {
    UNROLL for (size_t i = 0; i < sizeof data; i += 64) (void)((const volatile char*)&data)[i];
}

}  // namespace

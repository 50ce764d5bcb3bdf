// The formats that keep a file's quantised weights as they are. Activations get a scale for every 32.
#pragma once
#include <type_traits>

#include "grids.h"
#include "scales.h"
#include "winograd.h"

namespace {

// sum += SIGN * a * b. GCC would put the result in a factor's register, and then copy it.
template <int SIGN>
INLINE void add_in_place(Floats& sum, Floats a, Floats b) {
#ifdef __AVX512F__
    if constexpr (SIGN > 0) asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    else asm volatile("vfnmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
    sum = SIGN > 0 ? sum + a * b : sum - a * b;
#endif
}

// No code exceeds MOST.
template <class Codes, class Scales, int BIAS = 0, int MOST = Codes::MOST>
struct Quantized {
    static_assert(!(BIAS && Scales::MINIMUMS));
#ifdef HAS_VNNI
    static constexpr bool NARROW = false;
#else
    static constexpr bool NARROW = MOST < 64;
#endif
    using Dot = std::conditional_t<NARROW, NarrowDot, WideDot>;

    static constexpr int BLOCK = Scales::BLOCK, GROUP = 32, MAX_ROWS = Dot::MAX_ROWS, PREFETCHES = BLOCK / GROUP;
    // The inputs that share an integer total. Sixteen bits hold 16 products of levels up to 15, or 8 up to 32.
    static constexpr int SPAN = NARROW && MOST > 15 ? 16 : Scales::SPAN;
    static_assert(!NARROW || (BIAS > MOST - BIAS ? BIAS : MOST - BIAS) * 127 * SPAN / 2 < 1 << 15);

    struct Weights {
        Scales scales;
        Codes codes[BLOCK / GROUP];
    };
    static constexpr bool WINOGRAD = MOST <= winograd::MOST_CODE && SPAN == GROUP;
    using Inputs = std::conditional_t<WINOGRAD, winograd::Inputs<MOST, BIAS>,
                                      QuantizedInputs<Dot, GROUP, BIAS ? SPAN : Scales::SPAN, BIAS>>;

    // The same product, bit for bit, with nothing left to decode. It pays when many rows share a panel.
    using Decoded =
        Quantized<WholeBytes, FloatScales<Scales::SPAN, Scales::MINIMUMS>, BIAS, NARROW || WINOGRAD ? MOST : 255>;
    using FastestDecoded = std::conditional_t<WINOGRAD, winograd::Format<Decoded, MOST>, Decoded>;

    // `to` starts as zeros. `block` counts the source's blocks, row after row.
    static void put(Weights& to, int column, const Unpacked& from, long block) {
        to.scales.put(column, from, block);
        for (int group = 0; group < BLOCK / GROUP; group++)
            put_steps(to.codes[group], column, from.codes + block * (BLOCK / 4) + group * STEPS);
    }

    static void widen(Wide* to, const Weights& from) {
        const auto& scales = from.scales.read();
        NO_UNROLL for (int k = 0; k < BLOCK; k += 4) {
            Step codes = from.codes[k / GROUP].read(k % GROUP / 4);
            UNROLL for (int v = 0; v < 2; v++) {
                Floats scale = scales.scale(k, v), minimum = {};
                if constexpr (Scales::MINIMUMS) minimum = scales.minimum(k, v);
                UNROLL for (int i = 0; i < 4; i++) to[k + i][v] =
                    scale * to_floats(byte_of(v ? codes.right : codes.left, i) - BIAS) - minimum;
            }
        }
    }

    template <class Target>
    static void decode(typename Target::Weights* to, const Weights& from) {
        const auto& scales = from.scales.read();
        NO_UNROLL for (int first = 0; first < BLOCK; first += GROUP, to++) {
            Step codes[STEPS];  // all are read before any is stored, so that steps can share their work
            UNROLL for (int step = 0; step < STEPS; step++) codes[step] = from.codes[first / GROUP].read(step);
            if constexpr (!__is_same(Target, Decoded)) Target::shift(*to, codes);
            UNROLL for (int step = 0; step < STEPS; step++) {
                store_as(to->codes[0].words[step], codes[step].left);
                store_as(to->codes[0].words[step] + LANES, codes[step].right);
            }
            UNROLL for (int v = 0; v < 2; v++) UNROLL for (int k = 0; k < GROUP; k += Scales::SPAN) {
                to->scales.values[k / Scales::SPAN][v] = scales.scale(first + k, v);
                if constexpr (Scales::MINIMUMS)
                    to->scales.values[(GROUP + k) / Scales::SPAN][v] = scales.minimum(first + k, v);
            }
        }
    }

    template <int ROWS>
    static INLINE void accumulate(Floats (&sums)[ROWS][2], const Inputs* in, const Weights& weights,
                                  Prefetcher& ahead) {
        constexpr bool DECODED = __is_same(Quantized, Decoded);
        constexpr int GROUP_BYTES = DECODED ? 8 * PANEL : sizeof(Weights) / PREFETCHES;
        if constexpr (BLOCK > GROUP) touch(weights.scales);  // most are needed only after some of the codes
        const auto& scales = weights.scales.read();
        NO_UNROLL for (size_t group = 0; group < BLOCK / GROUP; group++, in += ROWS) {
            UNROLL for (int first = 0; first < GROUP; first += SPAN) {
                Ints totals[ROWS][2];
                UNROLL for (int r = 0; r < ROWS; r++) totals[r][0] = totals[r][1] =
                    Ints{} + (BIAS ? in[r].starts[first / SPAN] : 0);
                UNROLL for (int k = first; k < first + SPAN; k += 4) {
                    ahead.advance_in_parts<GROUP_BYTES, STEPS>(k / 4);
                    Dot::add(totals, in, k, weights.codes[group].read(k / 4));
                }
                auto total = [&](int r, int v) { return to_floats(Dot::finish(totals[r][v])); };
                add_scaled(sums, total, in, scales, group * GROUP + first);
            }
        }
    }

    template <int ROWS>
    static INLINE void add_scaled(Floats (&sums)[ROWS][2], const auto& total_of, const Inputs* in, const auto& scales,
                                  size_t k) {
        UNROLL for (int i = 0; i < 2 * ROWS; i++) {
            // The fewer numbers wait for their second use, the fewer sums are spilled.
            constexpr bool BY_ROW = ROWS > 6 || REGISTERS == 32;
            int r = BY_ROW ? i / 2 : i % ROWS, v = BY_ROW ? i % 2 : i / ROWS;
            Floats total = sums[r][v];
            add_in_place<1>(total, total_of(r, v), scales.scale(k, v) * in[r].scale);
            if constexpr (Scales::MINIMUMS)
                if ((k + SPAN) % Scales::SPAN == 0)
                    add_in_place<-1>(total, scales.minimum(k, v), splat(in[r].totals[k % GROUP / Scales::SPAN]));
            pin(total);
            sums[r][v] = total;
        }
    }
};

}  // namespace

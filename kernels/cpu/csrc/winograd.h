// Winograd's inner product, which gives a decoded panel's integer totals with fewer multiplications.
//
// For inputs x and y with codes p and q, (y + p)(x + q) = xp + yq + xy + pq. The last two terms are known from the
// inputs alone and from the codes alone. So two additions stand in for one product. That pays where four units can add
// and only two can multiply, as on Zen 4 and 5, which are the CPUs that run this build's vector products.
#pragma once
#include <utility>

#include "codes.h"

namespace {
namespace winograd {

#ifdef __AVX512BF16__
constexpr int MOST_CODE = 31;  // larger ones would leave the inputs too little of a byte
static_assert(LANES == 2 * STEPS, "half a group's inputs fill a vector");
#else
constexpr int MOST_CODE = 0;
#endif

// Step i pairs with step i + HALF. One pair stays apart, which evens out the work of the two kinds of unit.
constexpr int HALF = STEPS / 2, PAIRS = HALF - 1;
constexpr int32_t ROUNDER = 0x4b400000;  // the bits of 1.5 * 2^23. A total that starts from them is a float already

// y + p + LEVELS must fit an unsigned byte, and x + q - MIDDLE a signed one.
template <int MOST>
constexpr int LEVELS = (255 - MOST) / 2;
template <int MOST>
constexpr int MIDDLE = (MOST + 1) / 2;

constexpr Ints IS_PAIRED = []<int... LANE>(std::integer_sequence<int, LANE...>) {
    return Ints{-(LANE < 4 * PAIRS)...};
}(std::make_integer_sequence<int, LANES>{});

INLINE Words add_bytes(Words a, Words b) {
    typedef uint8_t AllBytes __attribute__((vector_size(4 * LANES)));
    Words sum = (Words)((AllBytes)a + (AllBytes)b);
    pin(sum);
    return sum;
}

template <int MOST, int BIAS>
struct Inputs : QuantizedInputs<WideDot, 4 * STEPS, 4 * STEPS, BIAS, LEVELS<MOST>> {
    float excess;  // what the inputs alone add to a total, with the rounder and the codes' bias

    INLINE void prepare(const float* from) {
        Inputs::QuantizedInputs::prepare(from);
        Floats x = load(this->x), y = load(this->x + LANES);
        Floats terms = (Floats)((Ints)(x * (y + LEVELS<MOST>) - MIDDLE<MOST> * y) & IS_PAIRED);
        excess = __builtin_bit_cast(float, ROUNDER) + sum(terms) - (BIAS ? this->starts[0] : 0);
    }
};

// A format for products alone, with the bits of `Decoded`.
template <class Decoded, int MOST>
struct Format {
    static constexpr int BLOCK = Decoded::BLOCK, GROUP = Decoded::GROUP;
    using Inputs = typename Decoded::Inputs;

    struct Weights : Decoded::Weights {
        Ints starts[2];  // the rounder, less what the codes alone add to a total
    };

    // Gives the paired codes their LEVELS and MIDDLE.
    static INLINE void shift(Weights& to, Step (&codes)[STEPS]) {
        Ints excess[2] = {};
        UNROLL for (int i = 0; i < PAIRS; i++) {
            auto move = [](Step& step, int by) {
                Words each = Words{} + uint8_t(by) * EACH_BYTE;
                step = {add_bytes(step.left, each), add_bytes(step.right, each)};
            };
            move(codes[i], LEVELS<MOST>), move(codes[i + HALF], -MIDDLE<MOST>);
            WideDot::add_four(excess[0], codes[i].left, codes[i + HALF].left);
            WideDot::add_four(excess[1], codes[i].right, codes[i + HALF].right);
        }
        UNROLL for (int v = 0; v < 2; v++) to.starts[v] = ROUNDER - excess[v];
    }

    template <int ROWS>
    static INLINE void accumulate(Floats (&sums)[ROWS][2], const Inputs* in, const Weights& weights,
                                  Prefetcher& ahead) {
        const auto& codes = weights.codes[0];
        Ints totals[ROWS][2];
        UNROLL for (int r = 0; r < ROWS; r++) totals[r][0] = weights.starts[0], totals[r][1] = weights.starts[1];
        UNROLL for (int i = 0; i < HALF; i++) {
            ahead.advance_in_parts<8 * PANEL, HALF>(i);
            Step p = codes.read(i), q = codes.read(i + HALF);
            if (i >= PAIRS) {
                WideDot::add(totals, in, 4 * i, p), WideDot::add(totals, in, 4 * (i + HALF), q);
                continue;
            }
            UNROLL for (int r = 0; r < ROWS; r++) {
                Words x = Words{} + load_as<uint32_t>(in[r].x + 4 * i);
                Words y = Words{} + load_as<uint32_t>(in[r].x + 4 * (i + HALF));
                WideDot::add_four(totals[r][0], add_bytes(y, p.left), add_bytes(x, q.left));
                WideDot::add_four(totals[r][1], add_bytes(y, p.right), add_bytes(x, q.right));
            }
        }
        auto total = [&](int r, int v) { return (Floats)totals[r][v] - in[r].excess; };
        Decoded::add_scaled(sums, total, in, weights.scales, 0);
    }
};

}  // namespace winograd
}  // namespace

// Turns each format into a table of functions on whole panels, so that what calls them is compiled only once.
#pragma once
#include "amx_products.h"
#include "coarse.h"
#include "fp8.h"

namespace {

constexpr int MOST_ROWS = 32, LONGEST_BLOCK = 256;

// Multiplies a tile of `rows` prepared rows by a panel. Within a tile, inputs go by group and then by row.
using TileProduct = void(Wide* results, long rows, const void* inputs, const void* panel, long blocks, Prefetcher&);

// A way to multiply by a format's panels, for jobs of `min_rows` or more. It is all zero if the format lacks it.
struct Way {
    long min_rows, tile_rows;
    TileProduct* multiply;
    void (*decode)(char* to, const void* panel, long blocks);  // null if it reads a panel as that is stored
    long decoded_group_bytes;
};

struct Layout {
    long block, block_bytes, prefetches;  // of weights
    long group, group_bytes;              // of prepared inputs
    void (*put)(void* block, int column, const void* source, long index);
    void (*widen)(Wide* to, const void* panel, long blocks);
    void (*prepare)(char* to, long stride, const float* x, long inputs);
    Way direct, decoded, amx;

    const Way& way(long rows) const {
        if (amx::in_use && amx.multiply && rows >= amx.min_rows) return amx;
        return decoded.multiply && rows >= decoded.min_rows ? decoded : direct;
    }
    long blocks(long inputs) const { return ceil_div(inputs, block); }
    long groups(long inputs) const { return blocks(inputs) * (block / group); }
    long panel_bytes(long inputs) const { return blocks(inputs) * block_bytes; }
};

template <class Format, int ROWS = Format::MAX_ROWS>
__attribute__((noinline)) void multiply_tile(Wide* results, long rows, const void* inputs, const void* panel,
                                             long blocks, Prefetcher& prefetcher) {
    static_assert(ROWS <= MOST_ROWS);
    if constexpr (ROWS > 1)
        if (rows < ROWS) return multiply_tile<Format, ROWS - 1>(results, rows, inputs, panel, blocks, prefetcher);
    auto in = (const typename Format::Inputs*)inputs;
    auto weights = (const typename Format::Weights*)panel;
    Prefetcher ahead = prefetcher;
    Floats sums[ROWS][2];
    UNROLL for (int r = 0; r < ROWS; r++) sums[r][0] = sums[r][1] = Floats{};
    NO_UNROLL for (long b = 0; b < blocks; b++, in += Format::BLOCK / Format::GROUP * ROWS)
        Format::accumulate(sums, in, weights[b], ahead);
    UNROLL for (int r = 0; r < ROWS; r++) results[r][0] = sums[r][0], results[r][1] = sums[r][1];
    prefetcher = ahead;
}

// Integer products have the same bits on either unit, so each tile goes to the faster one.
template <class Format, int BIAS = 0>
constexpr Way on_amx() {
#ifdef HAS_AMX
    constexpr int FEW_ROWS = 4;
    if constexpr (__is_same(Format, BFloat16)) return {1, amx::BF16_ROWS, amx::multiply_bf16};
    else if constexpr (__is_same(Format, Float8)) return {1, amx::BF16_ROWS, amx::multiply_fp8};
    else
        return {amx::INTEGER_ROWS, amx::INTEGER_ROWS,
                [](Wide* results, long rows, const void* inputs, const void* panel, long blocks, Prefetcher& ahead) {
                    if (rows <= FEW_ROWS) multiply_tile<Format, FEW_ROWS>(results, rows, inputs, panel, blocks, ahead);
                    else amx::multiply_integers<Format, BIAS>(results, rows, inputs, panel, blocks, ahead);
                }};
#else
    return {};
#endif
}

// Prepares one row, padded with zeros to whole blocks.
template <class Inputs, int GROUP, int BLOCK>
void prepare_row(char* to, long stride, const float* x, long inputs) {
    auto pass = [&](const auto& visit) {
        for (long k = 0; k < ceil_div(inputs, BLOCK) * BLOCK; k += GROUP) {
            float padded[GROUP];
            if (k + GROUP > inputs)
                for (long i = 0; i < GROUP; i++) padded[i] = k + i < inputs ? x[k + i] : 0;
            visit(*(Inputs*)(to + k / GROUP * stride), k + GROUP > inputs ? padded : x + k);
        }
    };
    // A core can overlap the rounds of two short loops. In one, each group would wait for its scale.
    if constexpr (requires { &Inputs::measure; }) pass([](Inputs& group, const float* from) { group.measure(from); });
    pass([](Inputs& group, const float* from) { group.prepare(from); });
}

template <class Format>
constexpr Layout layout_of() {
    using Weights = typename Format::Weights;
    return {
        .block = Format::BLOCK,
        .block_bytes = sizeof(Weights),
        .prefetches = Format::PREFETCHES,
        .group = Format::GROUP,
        .group_bytes = sizeof(typename Format::Inputs),
        .widen =
            [](Wide* to, const void* panel, long blocks) {
                for (long b = 0; b < blocks; b++) Format::widen(to + b * Format::BLOCK, ((const Weights*)panel)[b]);
            },
        .prepare = prepare_row<typename Format::Inputs, Format::GROUP, Format::BLOCK>,
        .direct = {1, Format::MAX_ROWS, multiply_tile<Format>},
    };
}

// Its `put` takes a block of floats.
template <class Format>
constexpr Layout dense() {
    Layout layout = layout_of<Format>();
    layout.put = [](void* block, int column, const void* values, long) {
        Format::put(*(typename Format::Weights*)block, column, (const float*)values);
    };
    if constexpr (__is_same(Format, BFloat16)) layout.amx = on_amx<BFloat16>();
    if constexpr (__is_same(Format, Int8)) layout.amx = on_amx<Int8, Int8::BIAS>();
    return layout;
}

// Has a way to multiply by `Target` start from a panel of `Format`.
template <class Format, class Target>
constexpr Way after_decoding(Way way) {
    if (!way.min_rows) return way;
    way.decoded_group_bytes = sizeof(typename Target::Weights);
    way.decode = [](char* to, const void* panel, long blocks) {
        for (long b = 0; b < blocks; b++)
            Format::template decode<Target>((typename Target::Weights*)to + b * (Format::BLOCK / Format::GROUP),
                                            ((const typename Format::Weights*)panel)[b]);
    };
    return way;
}

// Its `put` takes an `Unpacked`, and the index of a block there.
template <class Codes, class Scales, int BIAS = 0>
constexpr Layout quantized() {
    using Format = Quantized<Codes, Scales, BIAS>;
    using Weights = typename Format::Weights;
    using Decoded = typename Format::Decoded;
    using Fastest = typename Format::FastestDecoded;
    Layout layout = layout_of<Format>();
    layout.put = [](void* block, int column, const void* source, long index) {
        Format::put(*(Weights*)block, column, *(const Unpacked*)source, index);
    };
    // Decoding pays from a third tile on. After it, a taller tile would only lack registers for its sums.
    constexpr int ROWS = Format::MAX_ROWS < 6 ? Format::MAX_ROWS : 6;
    layout.decoded = after_decoding<Format, Fastest>({2 * Format::MAX_ROWS + 1, ROWS, multiply_tile<Fastest, ROWS>});
    // With a scale for every 16 inputs, storing and scaling the totals takes about as long as the vector product.
    if constexpr (Scales::SPAN == Format::GROUP) layout.amx = after_decoding<Format, Decoded>(on_amx<Decoded, BIAS>());
    return layout;
}

// Its `put` is like that of the quantised formats, but its activations stay floats.
constexpr Layout float8() {
    Layout layout = layout_of<Float8>();
    layout.put = [](void* block, int column, const void* source, long index) {
        Float8::put(*(Float8::Weights*)block, column, *(const Unpacked*)source, index);
    };
    layout.amx = on_amx<Float8>();
    return layout;
}

// In the order of packing.py.
constexpr Layout LAYOUTS[] = {
    dense<Float32>(),
    dense<BFloat16>(),
    dense<Int8>(),
    dense<Coarse>(),
    quantized<Nibbles, PlainScales<fp16>, 8>(),                                  // Q4_0
    quantized<LongNibbles<1>, PlainScales<fp16>, 16>(),                          // Q5_0
    quantized<WholeBytes, PlainScales<fp16>, 128>(),                             // Q8_0
    quantized<Nibbles, FactoredMinimums>(),                                      // Q4_K
    quantized<LongNibbles<1>, FactoredMinimums>(),                               // Q5_K
    quantized<LongNibbles<2>, FactoredScales<fp16, int8_t, 16>, 32>(),           // Q6_K
    quantized<TableNibbles<Iq4Table>, PlainScales<fp16>, 128>(),                 // IQ4_NL
    quantized<TableNibbles<Iq4Table>, FactoredScales<fp16, int8_t, 32>, 128>(),  // IQ4_XS
    quantized<TableNibbles<E2M1Table>, FactoredScales<float, fp8, 16>, 12>(),    // NVFP4
    quantized<Nibbles, PlainMinimums>(),                                         // Q4_1
    quantized<LongNibbles<1>, PlainMinimums>(),                                  // Q5_1
    quantized<TwoBits, NibbleMinimums>(),                                        // Q2_K
    quantized<ThreeBits, FactoredScales<fp16, int8_t, 16>, 4>(),                 // Q3_K
    quantized<GridCodes<0, 256, 8, 171>, OddFactors<32>, 128>(),                 // IQ2_XXS
    quantized<GridCodes<1, 512, 8, 171>, OddFactors<16>, 128>(),                 // IQ2_XS
    quantized<GridCodes<2, 1024, 8, 171>, OddFactors<16>, 128>(),                // IQ2_S
    quantized<GridCodes<3, 256, 4, 63>, OddFactors<32>, 32>(),                   // IQ3_XXS
    quantized<GridCodes<4, 512, 4, 31>, OddFactors<32>, 16>(),                   // IQ3_S
    float8(),
    quantized<Nibbles, ZeroPoints<fp16, 32>>(),
    quantized<Nibbles, ZeroPoints<bf16, 32>>(),
    quantized<Nibbles, ZeroPoints<float, 32>>(),
    quantized<Nibbles, ZeroPoints<float, 64>>(),
    quantized<Nibbles, ZeroPoints<float, 128>>(),
};
constexpr const Layout& FLOAT32 = LAYOUTS[0];

}  // namespace

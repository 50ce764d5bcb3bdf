// Products of rows and a panel on AMX. Weights and prepared inputs lie as they do for the vector instructions.
//
// A change of shapes costs 200 cycles, so a short tile runs at full height. What it reads past its rows goes into
// sums that nobody uses.
#pragma once
#include "amx.h"
#include "fp8.h"
#include "quantized.h"

#ifdef HAS_AMX
namespace {
namespace amx {

constexpr int BF16_ROWS = 32;
constexpr int INTEGER_ROWS = 12;  // whose scaled sums stay in vector registers

INLINE void fetch(Prefetcher& ahead, long advances) {
    prefetch(ahead.next, advances * ahead.stride);
    ahead.next += advances * ahead.stride;
}

void multiply_bf16(Wide* results, long rows, const void* inputs, const void* panel, long blocks, Prefetcher& ahead) {
    auto in = (const BFloat16::Inputs*)inputs;
    auto weights = (const BFloat16::Weights*)panel;
    configure<16, 64>();
    zero_sums();
    for (long b = 0; b < blocks; b++, in += rows)
        for (long k = 0; k < BFloat16::BLOCK; k += 32) {
            fetch(ahead, BFloat16::PREFETCHES / 2);
            add_products({in->x + k, sizeof *in, 16 * sizeof *in, rows > 16}, {weights[b].w[k / 2], 4 * PANEL, 64});
        }
    store_sums((float*)results, PANEL, rows > 16);
}

// Each block is widened to bf16, which loses no bit, while the one before it is multiplied.
void multiply_fp8(Wide* results, long rows, const void* inputs, const void* panel, long blocks, Prefetcher& ahead) {
    auto in = (const Float8::Inputs*)inputs;
    auto weights = (const Float8::Weights*)panel;
    Wide pairs[Float8::BLOCK / 2], totals[BF16_ROWS];
    auto widen_block = [&](const Float8::Weights& block) {
        NO_UNROLL for (long k = 0; k < Float8::BLOCK / 2; k++) {
            ahead.advance<sizeof block / Float8::PREFETCHES>();
            UNROLL for (int half = 0; half < 2; half++) {
                Wide wide;
                Float8::widen_half(wide, block.w[k], half);
                pairs[k][half] = (Floats)_mm512_cvtne2ps_pbh(wide[1], wide[0]);
            }
        }
    };
    configure<16, 64>();
    memset(results, 0, rows * sizeof(Wide));
    widen_block(weights[0]);
    for (long b = 0; b < blocks; b++) {
        zero_sums();
        for (long k = 0; k < Float8::BLOCK; k += 32) {
            const bf16* x = in[(b * Float8::BLOCK + k) / Float8::GROUP * rows].x + k % Float8::GROUP;
            add_products({x, sizeof *in, 16 * sizeof *in, rows > 16}, {pairs[k / 2], 4 * PANEL, 64});
        }
        store_sums((float*)totals, PANEL, rows > 16);
        if (b + 1 < blocks) widen_block(weights[b + 1]);
        for (int v = 0; v < 2; v++) {
            Floats scale = load(weights[b].scales + v * LANES) * Float8::UNIT;
            NO_UNROLL for (long r = 0; r < rows; r++) results[r][v] += totals[r][v] * scale;
        }
    }
}

INLINE const void* codes_of(const Int8::Weights& block) { return block.w; }
INLINE const void* codes_of(const auto& decoded) { return decoded.codes; }

// Adds a block's share to one row's sums. `products` lacks what a total starts from.
template <class Format, int BIAS>
INLINE void add_block(Floats (&sums)[1][2], const Ints (&products)[2], const typename Format::Inputs& in,
                      const typename Format::Weights& weights) {
    int32_t start = BIAS ? in.starts[0] : 0;
    Ints totals[1][2] = {{products[0] + start, products[1] + start}};
    auto total = [&](int r, int v) { return to_floats(totals[r][v]); };
    if constexpr (__is_same(Format, Int8)) Format::add_scaled(sums, totals, &in, weights);
    else Format::add_scaled(sums, total, &in, weights.scales.read(), 0);
}

// AMX gives each block's integer totals, and the format's own code scales them. So the bits are those of `accumulate`.
//
// Totals reach the vector registers only through memory, and late. So three blocks are under way at once: one is
// multiplied, the one before it is stored, and one that was stored a while ago is scaled.
template <class Format, int BIAS>
void multiply_integers(Wide* results, long rows, const void* inputs, const void* panel, long blocks,
                       Prefetcher& prefetcher) {
    static_assert(Format::BLOCK == Format::GROUP);
    constexpr long STORED = 4;
    auto in = (const typename Format::Inputs*)inputs;
    auto weights = (const typename Format::Weights*)panel;
    Prefetcher ahead = prefetcher;
    Ints totals[STORED][INTEGER_ROWS][2];
    Floats sums[INTEGER_ROWS][1][2];
    UNROLL for (int r = 0; r < INTEGER_ROWS; r++) sums[r][0][0] = sums[r][0][1] = Floats{};

    // Even and odd blocks have their own registers.
    auto multiply_and_store = [&]<int ODD>(long b) {
        constexpr int OWN = SUMS + 2 * ODD, PREVIOUS = SUMS + 2 * !ODD;
        if (b < blocks) {
            auto codes = (const char*)codes_of(weights[b]);
            fetch(ahead, Format::PREFETCHES);
            zero_tiles<OWN, OWN + 1>();
            load_tile<ROWS + ODD>(in[b * rows].x, sizeof *in);
            load_tile<COLUMNS>(codes, 4 * PANEL);
            add_byte_products<OWN, ROWS + ODD, COLUMNS>();
            load_tile<COLUMNS + 1>(codes + 64, 4 * PANEL);
            add_byte_products<OWN + 1, ROWS + ODD, COLUMNS + 1>();
        }
        if (b < 1 || b > blocks) return;
        store_tile<PREVIOUS>(totals[(b - 1) % STORED][0], 4 * PANEL);
        store_tile<PREVIOUS + 1>(totals[(b - 1) % STORED][0] + 1, 4 * PANEL);
    };

    configure<INTEGER_ROWS, Format::BLOCK>();
    NO_UNROLL for (long b = 0; b <= blocks + STORED; b++) {
        if (long done = b - 1 - STORED; done >= 0) {
            UNROLL for (int r = 0; r < INTEGER_ROWS; r++)
                add_block<Format, BIAS>(sums[r], totals[done % STORED][r], in[done * rows + r], weights[done]);
        }
        b % 2 ? multiply_and_store.template operator()<1>(b) : multiply_and_store.template operator()<0>(b);
    }
    UNROLL for (int r = 0; r < INTEGER_ROWS; r++) results[r][0] = sums[r][0][0], results[r][1] = sums[r][0][1];
    prefetcher = ahead;
}

}  // namespace amx
}  // namespace
#endif

// How a panel's codes for 32 inputs are stored.
//
// `read` gives a step's codes as bytes from 0 to MOST, and `put` stores one output's codes for a step.
#pragma once
#include "dots.h"

namespace {

constexpr int STEPS = 8;
constexpr uint32_t EACH_BYTE = 0x01010101;

// The left vector is in the low halves of the bytes, and the right one in the high halves.
struct Nibbles {
    static constexpr int MOST = 15;
    uint32_t words[STEPS][LANES];

    INLINE Step read(int step) const {
        Words both = load_as<Words>(words[step]);
        return {both & 15 * EACH_BYTE, both >> 4 & 15 * EACH_BYTE};
    }
    void put(int step, int column, uint32_t four) {
        words[step][column % LANES] |= (four & 15 * EACH_BYTE) << column / LANES * 4;
    }
};

// Nibbles, and HIGH more bits for each.
template <int HIGH>
struct LongNibbles {
    static constexpr int MOST = (16 << HIGH) - 1;
    static constexpr uint32_t HIGH_BITS = (MOST - 15) * EACH_BYTE;
    Nibbles low;
    uint32_t high[HIGH][PANEL];

    INLINE Step read(int step) const {
        int bit = step * HIGH % 8;
        auto high_bits = [&](int column) {
            Words all = load_as<Words>(high[step * HIGH / 8] + column);
            return (bit < 4 ? all << (4 - bit) : all >> (bit - 4)) & HIGH_BITS;
        };
        Step codes = low.read(step);
        return {codes.left | high_bits(0), codes.right | high_bits(LANES)};
    }
    void put(int step, int column, uint32_t four) {
        low.put(step, column, four);
        high[step * HIGH / 8][column] |= (four & HIGH_BITS) >> 4 << step * HIGH % 8;
    }
};

// Nibbles that index a table.
template <class Table>
struct TableNibbles : Nibbles {
    static constexpr int MOST = Table::MOST;

    static INLINE Words look_up(Words indices) {
#if defined(__AVX512F__)
        return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_as<__m128i>(Table::CODES)), (__m512i)indices);
#elif defined(__AVX2__)
        return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_as<__m128i>(Table::CODES)),
                                          (__m256i)indices);
#elif defined(__aarch64__)
        return (Words)vqtbl1q_u8(load_as<uint8x16_t>(Table::CODES), (uint8x16_t)indices);
#else
        Words codes = {};
        for (int i = 0; i < 4 * LANES; i++) ((uint8_t*)&codes)[i] = Table::CODES[((uint8_t*)&indices)[i]];
        return codes;
#endif
    }
    INLINE Step read(int step) const {
        Step indices = Nibbles::read(step);
        return {look_up(indices.left), look_up(indices.right)};
    }
};

struct Iq4Table {  // quants.py's IQ4_LEVELS, plus 128
    static constexpr int MOST = 241;
    static constexpr uint8_t CODES[16] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};
};

struct E2M1Table {  // twice quants.py's E2M1_LEVELS, plus 12
    static constexpr int MOST = 24;
    static constexpr uint8_t CODES[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
};

template <int LARGEST>
struct WholeBytes {
    static constexpr int MOST = LARGEST;
    uint32_t words[STEPS][PANEL];

    INLINE Step read(int step) const { return {load_as<Words>(words[step]), load_as<Words>(words[step] + LANES)}; }
    void put(int step, int column, uint32_t four) { words[step][column] = four; }
};

}  // namespace

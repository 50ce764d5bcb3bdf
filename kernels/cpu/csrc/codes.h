// How a panel's codes for 32 inputs are stored.
//
// `read` gives a step's codes as bytes from 0 to MOST, and `put` stores one output's codes for a step.
#pragma once
#include "dots.h"

namespace {

constexpr int STEPS = 8;
constexpr uint32_t EACH_BYTE = 0x01010101;

// Stores one output's codes for all steps.
template <class Codes>
INLINE void put_steps(Codes& to, int column, const uint32_t* fours) {
    UNROLL for (int step = 0; step < STEPS; step++) to.put(step, column, fours[step]);
}

// Shifts the bit at `from` to the place `to`.
INLINE Words move_bit(Words words, int from, int to) { return from < to ? words << (to - from) : words >> (from - to); }

// Two steps' codes share a vector.
struct TwoBits {
    static constexpr int MOST = 3;
    uint32_t words[STEPS / 2][LANES];

    INLINE Step read(int step) const {
        Words both = load_as<Words>(words[step / 2]);
        return {both >> step % 2 * 4 & MOST * EACH_BYTE, both >> (step % 2 * 4 + 2) & MOST * EACH_BYTE};
    }
    void put(int step, int column, uint32_t four) {
        words[step / 2][column % LANES] |= (four & MOST * EACH_BYTE) << (step % 2 * 4 + column / LANES * 2);
    }
};

struct ThreeBits {
    static constexpr int MOST = 7;
    uint32_t high[PANEL];
    TwoBits low;

    INLINE Step read(int step) const {
        auto high_bit = [&](int column) { return move_bit(load_as<Words>(high + column), step, 2) & 4 * EACH_BYTE; };
        Words left = high_bit(0), right = high_bit(LANES);
        Step codes = low.read(step);
        return {codes.left | left, codes.right | right};
    }
    void put(int step, int column, uint32_t four) {
        low.put(step, column, four);
        high[column] |= (four >> 2 & EACH_BYTE) << step;
    }
};

// The left vector is in the low halves of the bytes, and the right one in the high halves.
INLINE Step read_nibbles(const uint32_t* words) {
    Words both = load_as<Words>(words);
    return {both & 15 * EACH_BYTE, both >> 4 & 15 * EACH_BYTE};
}

INLINE void put_nibbles(uint32_t* words, int column, uint32_t four) {
    words[column % LANES] |= (four & 15 * EACH_BYTE) << column / LANES * 4;
}

struct Nibbles {
    static constexpr int MOST = 15;
    uint32_t words[STEPS][LANES];

    INLINE Step read(int step) const { return read_nibbles(words[step]); }
    void put(int step, int column, uint32_t four) { put_nibbles(words[step], column, four); }
};

// Nibbles, and HIGH more bits for each. They lie in the order in which they are first read.
template <int HIGH>
struct LongNibbles {
    static constexpr int MOST = (16 << HIGH) - 1, SHARING = STEPS / HIGH;  // the steps that share words of high bits
    static constexpr uint32_t HIGH_BITS = (MOST - 15) * EACH_BYTE;
    struct {
        uint32_t high[PANEL];
        uint32_t low[SHARING][LANES];
    } parts[HIGH];

    INLINE Step read(int step) const {
        const auto& part = parts[step / SHARING];
        int bit = step % SHARING * HIGH;
        auto high_bits = [&](int column) { return move_bit(load_as<Words>(part.high + column), bit, 4) & HIGH_BITS; };
        Words left = high_bits(0), right = high_bits(LANES);
        Step low = read_nibbles(part.low[step % SHARING]);
        return {low.left | left, low.right | right};
    }
    void put(int step, int column, uint32_t four) {
        auto& part = parts[step / SHARING];
        put_nibbles(part.low[step % SHARING], column, four);
        part.high[column] |= (four & HIGH_BITS) >> 4 << step % SHARING * HIGH;
    }
};

// Replaces each byte, which is below 16, with that entry of the table.
INLINE Words look_up(const uint8_t (&table)[16], Words indices) {
#if defined(__AVX512F__)
    return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_as<__m128i>(table)), (__m512i)indices);
#elif defined(__AVX2__)
    return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_as<__m128i>(table)), (__m256i)indices);
#elif defined(__aarch64__)
    return (Words)vqtbl1q_u8(load_as<uint8x16_t>(table), (uint8x16_t)indices);
#else
    Words codes = {};
    for (int i = 0; i < 4 * LANES; i++) ((uint8_t*)&codes)[i] = table[((uint8_t*)&indices)[i]];
    return codes;
#endif
}

// Nibbles that index a table.
template <class Table>
struct TableNibbles : Nibbles {
    static constexpr int MOST = Table::MOST;

    INLINE Step read(int step) const {
        Step indices = Nibbles::read(step);
        return {look_up(Table::CODES, indices.left), look_up(Table::CODES, indices.right)};
    }
};

struct Iq4Table {  // blocks.py's IQ4_LEVELS, plus 128
    static constexpr int MOST = 241;
    static constexpr uint8_t CODES[16] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};
};

struct E2M1Table {  // twice quants.py's E2M1_LEVELS, plus 12
    static constexpr int MOST = 24;
    static constexpr uint8_t CODES[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
};

struct WholeBytes {
    static constexpr int MOST = 255;
    uint32_t words[STEPS][PANEL];

    INLINE Step read(int step) const { return {load_as<Words>(words[step]), load_as<Words>(words[step] + LANES)}; }
    void put(int step, int column, uint32_t four) { words[step][column] = four; }
};

}  // namespace

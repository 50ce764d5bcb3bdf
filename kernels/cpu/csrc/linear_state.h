// The Gated DeltaNet's two recurrences, in place on slots. Widths are multiples of 16.
#pragma once
#include "simd.h"

namespace {

constexpr long MAX_TAPS = 8;

// Inputs are rounded as the window will round them, so where a prompt is cut changes no bit.
INLINE Floats as_stored(const float*, Floats x) { return x; }
INLINE Floats as_stored(const bf16*, Floats x) { return (Floats)(round_to_bf16(x) & 0xffff0000); }

void causal_conv(float* y, const float* x, long x_stride, long channels, const float* taps, long width, void* state,
                 bool state_is_bf16, long slot_stride, long rows, const int32_t* starts, const int32_t* slots,
                 const int32_t* has_initial_state) {
    constexpr long SPAN = 1024;
    long spans = ceil_div(channels, SPAN), kept = width - 1;
    with_cache_type(state, state_is_bf16, [&](auto* windows) {
        parallel(rows * spans, [&](long task) {
            long row = task / spans, first = task % spans * SPAN, count = least(SPAN, channels - first);
            long start = starts[row], length = starts[row + 1] - start;
            auto window = windows + slots[row] * slot_stride + first;
            float past[MAX_TAPS][SPAN];
            for (long j = 0; j < kept; j++)
                for (long c = 0; c < count; c += LANES)
                    store(past[j] + c, has_initial_state[row] ? load(window + j * channels + c) : Floats{});
            auto input = [&](long t) -> const float* {
                return t < 0 ? past[kept + t] : x + (start + t) * x_stride + first;
            };

            for (long t = 0; t < length; t++) {
                const float* inputs[MAX_TAPS];
                for (long j = 0; j < width; j++) inputs[j] = input(t - kept + j);
                for (long c = 0; c < count; c += LANES) {
                    __builtin_prefetch(inputs[kept] + x_stride + c);
                    Floats total = {};
                    for (long j = 0; j < width; j++)
                        total += as_stored(windows, load(inputs[j] + c)) * load(taps + j * channels + first + c);
                    store(y + (start + t) * channels + first + c, silu(total));
                }
            }
            for (long j = 0; j < kept; j++)
                for (long c = 0; c < count; c += LANES)
                    store(window + j * channels + c, load(input(length - kept + j) + c));
        });
    });
}

// One head's view of a row's tokens. q and k stay raw: their norms are folded into scalars.
struct DeltaHead {
    struct Scalars {
        float q_scale, k_scale, beta, decay;
    };
    const float *q, *k, *v;
    float* y;
    long stride, y_stride, length, key_width, value_width;
    const Scalars* scalars;
};

// The state's columns do not interact, so a strip of them that fits the first-level cache runs
// through all tokens. One pass over the strip decays it, writes this token, reads its output, and
// recalls what the next token's key will find.
template <int VECTORS>
void delta_strip(const DeltaHead head, long column, float* state, bool warm, float* strip) {
    constexpr long WIDTH = VECTORS * LANES;
    Floats recalled[VECTORS] = {};
    for (long i = 0; i < head.key_width; i++) {
        UNROLL for (int c = 0; c < VECTORS; c++) {
            Floats s = warm ? load(state + i * head.value_width + column + c * LANES) : Floats{};
            store(strip + i * WIDTH + c * LANES, s);
            recalled[c] += head.k[i] * s;
        }
    }
    for (long t = 0; t < head.length; t++) {
        auto [q_scale, k_scale, beta, decay] = head.scalars[t];
        bool last = t + 1 == head.length;
        const float *q = head.q + t * head.stride, *k = head.k + t * head.stride,
                    *v = head.v + t * head.stride + column;
        const float* next_k = last ? k : k + head.stride;
        float* to = last ? state + column : strip;
        long to_stride = last ? head.value_width : WIDTH;
        if (!last) {
            prefetch(q + head.stride, 4 * head.key_width);
            prefetch(next_k + head.stride, 4 * head.key_width);
            prefetch(v + head.stride, 4 * WIDTH);
        }

        Floats delta[VECTORS], out[VECTORS];
        UNROLL for (int c = 0; c < VECTORS; c++) {
            delta[c] = (load(v + c * LANES) - recalled[c] * (decay * k_scale)) * (beta * k_scale);
            out[c] = recalled[c] = Floats{};
        }
        for (long i = 0; i < head.key_width; i++, to += to_stride) {
            // A decode is bound by memory, so the next head's strip is fetched while this one is written.
            if (last) prefetch(to + head.key_width * head.value_width, 4 * WIDTH);
            float k_i = k[i], q_i = q[i], next_i = next_k[i];
            UNROLL for (int c = 0; c < VECTORS; c++) {
                Floats s = load(strip + i * WIDTH + c * LANES) * decay + k_i * delta[c];
                store(to + c * LANES, s);
                out[c] += q_i * s;
                recalled[c] += next_i * s;
            }
        }
        UNROLL for (int c = 0; c < VECTORS; c++)
            store(head.y + t * head.y_stride + column + c * LANES, out[c] * q_scale);
    }
}

void gated_delta(float* y, const float* qkv, long stride, const float* ba, long ba_stride, const float* decay,
                 float* states, long slot_stride, long key_heads, long heads, long key_width, long value_width,
                 long rows, const int32_t* starts, const int32_t* slots, const int32_t* has_initial_state) {
    parallel(rows * heads, [&](long task) {
        long row = task / heads, h = task % heads, start = starts[row], length = starts[row + 1] - start;
        float* strip = scratch<float>(pool::LOCAL, key_width * 4 * LANES + 4 * length);
        auto scalars = (DeltaHead::Scalars*)(strip + key_width * 4 * LANES);
        const float* q = qkv + start * stride + h / (heads / key_heads) * key_width;
        const float* k = q + key_heads * key_width;
        const float* v = qkv + start * stride + 2 * key_heads * key_width + h * value_width;
        for (long t = 0; t < length; t++) {
            const float* gates = ba + (start + t) * ba_stride;
            float dt = gates[heads + h] + decay[heads + h];
            scalars[t] = {1 / sqrtf((sum_of_squares(q + t * stride, key_width) + 1e-6f) * key_width),
                          1 / sqrtf(sum_of_squares(k + t * stride, key_width) + 1e-6f), sigmoid(gates[h]),
                          expf(decay[h] * (dt > 20 ? dt : log1pf(expf(dt))))};
        }
        long y_stride = heads * value_width;
        DeltaHead head = {
            q, k, v, y + start * y_stride + h * value_width, stride, y_stride, length, key_width, value_width, scalars};
        float* state = states + slots[row] * slot_stride + h * key_width * value_width;
        with_divisor<REGISTERS / 8>(value_width / LANES, [&]<int VECTORS>() {
            for (long column = 0; column < value_width; column += VECTORS * LANES)
                delta_strip<VECTORS>(head, column, state, has_initial_state[row], strip);
        });
    });
}

// Copies `rows` runs of `bytes`, each `stride` bytes after the last.
void copy_rows(char* to, const char* from, long rows, long stride, long bytes) {
    parallel(rows, [&](long row) { memcpy(to + row * stride, from + row * stride, bytes); });
}

}  // namespace

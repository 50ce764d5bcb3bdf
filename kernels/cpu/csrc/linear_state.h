// The causal conv and the recurrence, in place on slots. Widths are multiples of 16.
#pragma once
#include "simd.h"

namespace {

constexpr long MAX_CONV_KERNEL = 16;
constexpr int STRIP_VECTORS = LANES == 16 ? 2 : REGISTERS / 8;  // more would crowd the first-level cache, or spill

// Inputs are rounded as the window will round them, so where a prompt is cut changes no bit.
INLINE Floats as_stored(const float*, Floats x) { return x; }
INLINE Floats as_stored(const bf16*, Floats x) { return (Floats)(round_to_bf16(x) & 0xffff0000); }

// A token's conv has three short loops, whose rounds a core can overlap. One long one would wait on each silu.
template <class Stored>
INLINE void take_inputs(float* to, const float* x, const float* gate, long count, long stride, const Stored* window) {
    for (long c = 0; c < count; c += LANES) {
        __builtin_prefetch(x + c + 2 * stride);
        store(to + c, as_stored(window, gate ? load(x + c) * load(gate + c) : load(x + c)));
    }
}

INLINE void convolve(float* y, const float* const* inputs, const float* weight, const float* bias, long count,
                     long conv_kernel, long channels) {
    for (long c = 0; c < count; c += LANES) {
        __builtin_prefetch(y + c + 2 * channels, 1);
        Floats total = bias ? load(bias + c) : Floats{};
        for (long j = 0; j < conv_kernel; j++)
            total = fused(load(inputs[j] + c), load(weight + j * channels + c), total);
        store(y + c, total);
    }
}

INLINE void activate(float* y, const float* gate, long count) {
    for (long c = 0; c < count; c += LANES) store(y + c, gate ? load(y + c) * load(gate + c) : silu(load(y + c)));
}

// With gates, which have x's stride, y = out_gate * conv(in_gate * x). Without, y = conv(x), through silu if asked.
// With no `y`, it only moves the windows on.
void causal_conv(float* y, const float* x, const float* in_gate, const float* out_gate, long x_stride, long channels,
                 const float* weight, const float* bias, bool has_silu, long conv_kernel, void* state,
                 bool state_is_bf16, long slot_stride, long rows, const int32_t* starts, const int32_t* slots,
                 const int32_t* has_initial_state, const int32_t* kept_lengths, const int32_t* snapshot_slots) {
    constexpr long SPAN = 512;
    long span = piece_of(rows * channels, 32, SPAN, 3), spans = ceil_div(channels, span), kept = conv_kernel - 1;
    with_cache_type(state, state_is_bf16, [&](auto* windows) {
        parallel(rows * spans, [&](long task) {
            long row = task / spans, first = task % spans * span, count = least(span, channels - first);
            if (starts[row] == starts[row + 1]) return;
            auto window = windows + slots[row] * slot_stride + first;

            // The last inputs, oldest first. The pointers rotate at each token.
            float ring[MAX_CONV_KERNEL][SPAN], *inputs[MAX_CONV_KERNEL];
            for (long j = 0; j < conv_kernel; j++) inputs[j] = ring[j];
            for (long j = 0; j < kept; j++)
                for (long c = 0; c < count; c += LANES)
                    store(inputs[j] + c, has_initial_state[row] ? load(window + j * channels + c) : Floats{});
            auto save = [&](long slot) {
                for (long j = 0; j < kept; j++)
                    for (long c = 0; c < count; c += LANES)
                        store(windows + slot * slot_stride + first + j * channels + c, load(inputs[j] + c));
            };

            for (long t = starts[row]; t < starts[row + 1]; t++) {
                long at = t * x_stride + first;
                float* out = y ? y + t * channels + first : nullptr;
                take_inputs(inputs[kept], x + at, in_gate ? in_gate + at : nullptr, count, x_stride, windows);
                if (y)
                    convolve(out, inputs, weight + first, bias ? bias + first : nullptr, count, conv_kernel, channels);
                if (y && (out_gate || has_silu)) activate(out, out_gate ? out_gate + at : nullptr, count);
                float* oldest = inputs[0];
                for (long j = 0; j < kept; j++) inputs[j] = inputs[j + 1];
                inputs[kept] = oldest;
                if (snapshot_slots[t] >= 0) save(snapshot_slots[t]);
                if (t + 1 - starts[row] == kept_lengths[row]) save(slots[row]);
            }
        });
    });
}

enum Rule { MAMBA, DELTA, KDA };  // KDA is the delta rule with a decay for each key channel

// log(1 + e^x). With z = e^-|x|, log(1 + z) is twice the inverse tanh of z / (2 + z), whose series is short.
INLINE Floats softplus(Floats x) {
    Floats z = exp(x < 0 ? x : -x), s = z / (2 + z), series = splat(1 / 13.f);
    UNROLL for (int n = 11; n > 0; n -= 2) series = fused(series, s * s, splat(1.f / n));
    return fused(s + s, series, most(x, Floats{}));
}

// Writes one token's decay for each of a head's key channels, and then its key times those. It is never inlined, since
// copies of it might round differently.
__attribute__((noinline)) void decay_channels(float* to, const float* k, const float* gates, const float* rates,
                                              const float* biases, float floor, long key_dim) {
    for (long i = 0, left = key_dim; left > 0; i += LANES, left -= LANES) {
        Floats x = load_up_to(gates + i, left) + load_up_to(biases + i, left), rate = load_up_to(rates + i, left);
        Floats decay = exp(floor ? floor * sigmoid(-rate * x) : rate * softplus(x));
        store_up_to(to + i, decay, left);
        store_up_to(to + key_dim + i, decay * load_up_to(k + i, left), left);
    }
}

// One head's view of a row's tokens. q and k stay raw: any norms are folded into scalars.
struct RecurrentHead {
    struct Scalars {
        float q_scale, k_scale, write, decay;  // `write` is the delta rule's beta, or Mamba-2's time step
    };
    const float *q, *k, *v;
    float* y;
    long stride, y_stride, length, kept_length, key_dim, value_dim;
    const Scalars* scalars;
    const float* channels;  // KDA's, from `decay_channels`. Its scalar decay is 1
    float skip;
    float* states;  // this head's state in slot 0
    long slot_stride;
    const int32_t* snapshot_slots;
    float* updates;  // null, or where each token's u goes for `advance_states`
    long updates_stride;
};

constexpr long DECAY_ROOM = 16;  // after a head's u, for its decay. KDA's decays take `key_dim`

// Writes what the first token's key finds in a slot. A decode is bound by memory, so this reads whole rows in order.
void recall(float* recalled, const RecurrentHead head, long slot, long first, long end) {
    const float* state = head.states + slot * head.slot_stride;
    const float* k = head.channels ? head.channels + head.key_dim : head.k;
    for (long i = 0; i < head.key_dim; i++, state += head.value_dim) {
        Floats k_i = splat(k[i]);
        for (long c = first; c < end; c += LANES) {
            __builtin_prefetch(state + c + 1024);
            store(recalled + c, fused(k_i, load(state + c), load(recalled + c)));
        }
    }
}

// S = a S + k u.
INLINE Floats next_state(Floats s, float decay, Floats k, Floats update) { return fused(k, update, s * decay); }

// Runs a strip of the state's columns through all tokens. Columns do not interact, and a strip fits
// the first-level cache. One pass over it decays it, writes this token and reads its output. The
// delta rule also recalls, in that pass, what the next token's key will find. Inlined, that pass
// would spill its pointers.
template <int VECTORS, Rule RULE>
__attribute__((noinline)) void run_strip(const RecurrentHead head, long column, long slot, bool warm,
                                         const float* first_recalled, float* strip) {
    constexpr long WIDTH = VECTORS * LANES;
    constexpr bool DELTA_RULE = RULE != MAMBA;
    float* state = head.states + slot * head.slot_stride + column;
    const float* next_head = state - column + head.key_dim * (head.value_dim + column);
    Floats recalled[VECTORS];
    UNROLL for (int c = 0; c < VECTORS; c++) recalled[c] = load(first_recalled + column + c * LANES);
    if (!warm) memset(strip, 0, 4 * head.key_dim * WIDTH);
    for (long t = 0; t < head.length; t++) {
        auto [q_scale, k_scale, write, decay] = head.scalars[t];
        bool last = t + 1 == head.length;
        const float *q = head.q + t * head.stride, *k = head.k + t * head.stride,
                    *v = head.v + t * head.stride + column;
        const float* decays = RULE == KDA ? head.channels + 2 * t * head.key_dim : nullptr;
        const float* next_k = last ? k : RULE == KDA ? decays + 3 * head.key_dim : k + head.stride;
        bool is_kept = t + 1 == head.kept_length;
        const float* from = warm && !t ? state : strip;
        float* written = last && is_kept ? state : strip;
        long from_stride = warm && !t ? head.value_dim : WIDTH, to_stride = last && is_kept ? head.value_dim : WIDTH;
        if (!last) {
            prefetch(q + head.stride, 4 * head.key_dim);
            prefetch(k + 2 * head.stride, 4 * head.key_dim);
            prefetch(v + head.stride, 4 * WIDTH);
        }

        Floats update[VECTORS], out[VECTORS];
        UNROLL for (int c = 0; c < VECTORS; c++) {
            if constexpr (DELTA_RULE)
                update[c] = fused(recalled[c], splat(-decay * k_scale), load(v + c * LANES)) * (write * k_scale);
            else update[c] = load(v + c * LANES) * write;
            out[c] = recalled[c] = Floats{};
            if (head.updates) store(head.updates + t * head.updates_stride + column + c * LANES, update[c]);
        }
        if (head.updates && !column) {
            float* room = head.updates + t * head.updates_stride + head.value_dim;
            if constexpr (RULE == KDA) memcpy(room, decays, 4 * head.key_dim);
            else *room = decay;
        }
        float* to = written;
        for (long i = 0; i < head.key_dim; i++, from += from_stride, to += to_stride) {
            // With no `recall` to read it in order, the next head's state is fetched while this one is written.
            if (!DELTA_RULE && last) prefetch(next_head + i * WIDTH, 4 * WIDTH);
            Floats k_i = splat(k[i]), q_i = splat(q[i]), next_i = splat(next_k[i]);
            pin(q_i), pin(next_i);
            float decay_i = RULE == KDA ? decays[i] : decay;
            UNROLL for (int c = 0; c < VECTORS; c++) {
                Floats s = next_state(load(from + c * LANES), decay_i, k_i, update[c]);
                store(to + c * LANES, s);
                out[c] = fused(q_i, s, out[c]);
                if constexpr (DELTA_RULE) recalled[c] = fused(next_i, s, recalled[c]);
            }
        }
        UNROLL for (int c = 0; c < VECTORS; c++) {
            Floats result = DELTA_RULE ? out[c] * q_scale : fused(splat(head.skip), load(v + c * LANES), out[c]);
            store(head.y + t * head.y_stride + column + c * LANES, result);
        }
        auto save = [&](long to_slot) {
            float* target = head.states + to_slot * head.slot_stride + column;
            for (long i = 0; i < head.key_dim; i++)
                memcpy(target + i * head.value_dim, written + i * to_stride, 4 * WIDTH);
        };
        if (head.snapshot_slots[t] >= 0) save(head.snapshot_slots[t]);
        if (is_kept && !last) save(slot);
    }
}

// Mamba-2 recalls nothing, which leaves registers for a wider strip.
template <Rule RULE>
void run_strips(const RecurrentHead& head, long first, long end, long slot, bool warm, const float* recalled,
                float* strip) {
    with_divisor<RULE == MAMBA ? 4 : STRIP_VECTORS>((end - first) / LANES, [&]<int VECTORS>() {
        for (long column = first; column < end; column += VECTORS * LANES)
            run_strip<VECTORS, RULE>(head, column, slot, warm, recalled, strip);
    });
}

// Mamba-2 if there is a `skip`, and otherwise the gated delta rule, whose `gates` start with beta's logits.
// With `channel_gates` it is KDA.
void recurrence(float* y, float* updates, const float* qkv, long stride, const float* gates, long gates_stride,
                const float* channel_gates, long channels_stride, const float* decay, const float* skip,
                float beta_scale, float min_dt, float max_dt, float floor, long key_heads, long heads, long key_dim,
                long value_dim, float* states, long slot_stride, long rows, const int32_t* starts, const int32_t* slots,
                const int32_t* has_initial_state, const int32_t* kept_lengths, const int32_t* snapshot_slots) {
    // Threads that outnumber the heads share a head by its columns.
    long columns = piece_of(heads * value_dim, 16, value_dim, 1), parts = ceil_div(value_dim, columns);
    long per_token = channel_gates ? 2 * key_dim : 0, pitch = value_dim + (channel_gates ? key_dim : DECAY_ROOM);
    parallel(rows * heads * parts, [&](long task) {
        long row = task / parts / heads, h = task / parts % heads;
        long first = task % parts * columns, end = least(first + columns, value_dim);
        long start = starts[row], length = starts[row + 1] - start;
        if (!length) return;
        float* strip = scratch<float>(pool::LOCAL, key_dim * 4 * LANES + value_dim + (per_token + 4) * length);
        float* recalled = strip + key_dim * 4 * LANES;
        float* channels = recalled + value_dim;
        auto scalars = (RecurrentHead::Scalars*)(channels + per_token * length);
        const float* q = qkv + start * stride + h / (heads / key_heads) * key_dim;
        const float* k = q + key_heads * key_dim;
        const float* v = qkv + start * stride + 2 * key_heads * key_dim + h * value_dim;
        for (long t = 0; t < length; t++) {
            if (!skip) prefetch(q + (t + 4) * stride, 4 * key_dim), prefetch(k + (t + 4) * stride, 4 * key_dim);
            const float* logits = gates + (start + t) * gates_stride;
            if (channel_gates) {
                const float *own = channel_gates + (start + t) * channels_stride + h * key_dim,
                            *rates = decay + h * key_dim;
                prefetch(own + 4 * channels_stride, 4 * key_dim);
                decay_channels(channels + t * per_token, k + t * stride, own, rates, rates + heads * key_dim, floor,
                               key_dim);
                scalars[t].decay = 1;
            } else {
                float dt = logits[skip ? h : heads + h] + decay[heads + h];
                dt = dt > 20 ? dt : log1pf(expf(dt));
                dt = dt < min_dt ? min_dt : dt > max_dt ? max_dt : dt;
                scalars[t] = {1, 1, dt, expf(decay[h] * dt)};
            }
            if (skip) continue;
            scalars[t].q_scale = 1 / sqrtf((sum_of_squares(q + t * stride, key_dim) + 1e-6f) * key_dim);
            scalars[t].k_scale = 1 / sqrtf(sum_of_squares(k + t * stride, key_dim) + 1e-6f);
            scalars[t].write = beta_scale * sigmoid(logits[h]);
        }
        RecurrentHead head = {.q = q,
                              .k = k,
                              .v = v,
                              .y = y + (start * heads + h) * value_dim,
                              .stride = stride,
                              .y_stride = heads * value_dim,
                              .length = length,
                              .kept_length = kept_lengths[row],
                              .key_dim = key_dim,
                              .value_dim = value_dim,
                              .scalars = scalars,
                              .channels = channel_gates ? channels : nullptr,
                              .skip = skip ? skip[h] : 0,
                              .states = states + h * key_dim * value_dim,
                              .slot_stride = slot_stride,
                              .snapshot_slots = snapshot_slots + start,
                              .updates = updates ? updates + (start * heads + h) * pitch : nullptr,
                              .updates_stride = heads * pitch};
        memset(recalled, 0, 4 * value_dim);
        if (!skip && has_initial_state[row]) recall(recalled, head, slots[row], first, end);
        auto run = skip ? run_strips<MAMBA> : channel_gates ? run_strips<KDA> : run_strips<DELTA>;
        run(head, first, end, slots[row], has_initial_state[row], recalled, strip);
    });
}

// Advances each slot over its kept tokens, by the updates that `recurrence` has found. A state is read once, in order.
void advance_states(const float* updates, const float* qkv, long stride, bool is_kda, long key_heads, long heads,
                    long key_dim, long value_dim, float* states, long slot_stride, long rows, const int32_t* starts,
                    const int32_t* slots, const int32_t* has_initial_state, const int32_t* kept_lengths) {
    with_divisor<4>(value_dim / LANES, [&]<int VECTORS>() {
        parallel(rows * heads, [=](long task) {
            long row = task / heads, h = task % heads, start = starts[row], kept = kept_lengths[row];
            if (!kept) return;
            long pitch = value_dim + (is_kda ? key_dim : DECAY_ROOM), keys = key_dim, width = value_dim;
            const float* k = qkv + start * stride + (key_heads + h / (heads / key_heads)) * key_dim;
            const float* first_update = updates + (start * heads + h) * pitch;
            float* state = states + slots[row] * slot_stride + h * keys * width;
            if (!has_initial_state[row]) memset(state, 0, 4 * keys * width);
            for (long i = 0; i < keys; i++)
                for (long column = 0; column < width; column += VECTORS * LANES, state += VECTORS * LANES) {
                    prefetch(state + 2048, 4 * VECTORS * LANES);
                    Floats s[VECTORS];
                    UNROLL for (int c = 0; c < VECTORS; c++) s[c] = load(state + c * LANES);
                    for (long t = 0; t < kept; t++) {
                        const float* u = first_update + t * heads * pitch;
                        Floats k_i = splat(k[t * stride + i]);
                        UNROLL for (int c = 0; c < VECTORS; c++) s[c] =
                            next_state(s[c], u[width + is_kda * i], k_i, load(u + column + c * LANES));
                    }
                    UNROLL for (int c = 0; c < VECTORS; c++) store(state + c * LANES, s[c]);
                }
        });
    });
}

// Puts each row of `right` after the same row of `left`. All three are contiguous.
void concat(float* y, const float* left, const float* right, long rows, long width) {
    parallel_rows(rows, [&](long row) {
        memcpy(y + 2 * row * width, left + row * width, 4 * width);
        memcpy(y + (2 * row + 1) * width, right + row * width, 4 * width);
    });
}

// Copies `rows` runs of `bytes`, each `stride` bytes after the last.
void copy_rows(char* to, const char* from, long rows, long stride, long bytes) {
    parallel(rows, [&](long row) { memcpy(to + row * stride, from + row * stride, bytes); });
}

}  // namespace

// Attention over a sliding window, whose past lies in a slot's ring. reference/windows.py describes the layout.
//
// Keys go by their positions, in the splits and lanes that they have in full attention, and those outside a query's
// window weigh zero. So its bits depend neither on the chunk nor on where the ring begins.
#pragma once
#include "attention.h"

namespace {

constexpr long FRESH_BLOCK = 16;

// One row's keys, or its values, for one KV head.
template <class T>
struct History {
    const T *ring, *fresh;
    long window, width, page_stride;
    long first, past;  // its first token's index in the batch, and position

    const T* token(long position) const {
        long index = first + position - past;
        return fresh + index / FRESH_BLOCK * page_stride + index % FRESH_BLOCK * width;
    }

    // Where positions [from, from + count) lie. Those outside [low, end) repeat the nearest inside.
    void locate(const T** rows, long from, long count, long low, long end) const {
        for (long i = 0, place = most(from, low) % window; i < count; i++) {
            long position = least(most(from + i, low), end - 1);
            rows[i] = position < past ? ring + place * width : token(position);
            if (from + i >= low && ++place == window) place = 0;
        }
    }

    // Writes the ring as it is after `count` of the row's tokens. A cold row's own ring is null.
    void write(T* to, long count) const {
        long bytes = width * sizeof(T), end = past + count;
        if (count < window && to != ring) ring ? memcpy(to, ring, window * bytes) : memset(to, 0, window * bytes);
        for (long p = most(past, end - window); p < end; p++) memcpy(to + p % window * width, token(p), bytes);
    }
};

template <class T>
struct Windows {
    const T* fresh;
    T* rings;
    long slot_stride, kv_heads, window, width;
    const int32_t *starts, *lengths, *slots, *has_initial_state;

    // Heads count through the keys and then the values.
    T* ring(long slot, long head) const { return rings + slot * slot_stride + head * window * width; }

    History<T> history(long row, long head) const {
        return {.ring = has_initial_state[row] ? ring(slots[row], head) : nullptr,
                .fresh = fresh + head * FRESH_BLOCK * width,
                .window = window,
                .width = width,
                .page_stride = 2 * kv_heads * FRESH_BLOCK * width,
                .first = starts[row],
                .past = lengths[row] - (starts[row + 1] - starts[row])};
    }
};

template <class T>
struct WindowBlock : Block<T> {
    using Base = Block<T>;
    using Base::count, Base::first, Base::head, Base::scores, Base::STAGED;

    History<T> k, v;

    long oldest(long query) const { return most(head.position(first + query) + 1 - k.window, k.ring ? 0 : k.past); }

    void attend() const {
        auto [merged, next] = this->partials;
        long from = oldest(0) / STAGED * STAGED;
        attend_from(from, merged);
        while ((from = (from / SPLIT + 1) * SPLIT) < this->keys()) {
            attend_from(from, next);
            for (long i = 0; i < count; i++) merge_split(merged + i * head.pitch(), next + i * head.pitch(), k.width);
        }
        for (long i = 0; i < count; i++) finish_query(head, first + i, merged + i * head.pitch());
    }

    // Writes what the rest of a split gives each query.
    void attend_from(long from, float* out) const {
        long low = oldest(0), end = this->keys(), total = least(SPLIT - from % SPLIT, end - from), pitch = head.pitch();
        long padded = ceil_div(total, STAGED) * STAGED;
        const T* rows[2 * (SPLIT + STAGED)];  // as in `attend_split`
        k.locate(rows, from, padded, low, end);
        v.locate(rows + padded, from, padded, low, end);
        k.locate(rows + 2 * padded, from + padded, 2 * STAGED, low, end);

        this->score_keys(rows, total);
        for (long i = 0; i < count; i++) {
            long hidden = oldest(i) - from, visible = least(head.position(first + i) + 1 - from, total);
            for (long j = 0; j < least(hidden, total); j++) scores[i * SCORES + j] = -INFINITY;
            tail(out + i * pitch, k.width) =
                soften<Operand<T>>(scores + i * SCORES, hidden < visible ? visible : 0, total);
        }
        this->mix_values(out, rows + padded, total);
    }
};

void count_up(int32_t* y, long count) {
    for (long i = 0; i < count; i++) y[i] = i;
}

void window_attention(float* y, const float* q, const float* gate, long gate_stride, bool gates_whole_heads,
                      float scale, long heads, void* fresh, void* rings, bool is_bf16, long slot_stride, long kv_heads,
                      long window, long width, long rows, const int32_t* starts, const int32_t* lengths,
                      const int32_t* slots, const int32_t* has_initial_state) {
    struct Task {
        long row, first, queries;
    };
    long group = heads / kv_heads, block = piece_of(starts[rows] * heads, 8, SHORT_BLOCK, 2), count = 0;
    Task* tasks = scratch<Task>(pool::TASKS, starts[rows] * group / block + rows);
    Token* tokens = scratch<Token>(pool::TOKENS, starts[rows]);
    for (long row = 0; row < rows; row++) {
        for (int32_t t = starts[row]; t < starts[row + 1]; t++) tokens[t] = {t, lengths[row] - starts[row + 1] + t};
        for (long first = starts[row] * group, end = starts[row + 1] * group; first < end; first += block)
            tasks[count++] = {row, first, least(block, end - first)};
    }
    with_cache_type(rings, is_bf16, [&]<class T>(T* typed) {
        Windows<T> all = {(T*)fresh, typed,  slot_stride, kv_heads, window,
                          width,     starts, lengths,     slots,    has_initial_state};
        parallel(kv_heads * count, [&](long i) {
            auto [row, first, queries] = tasks[i % count];
            long kv_head = i / count, column = kv_head * group * width;
            Head<T> head = {.q = q + column,
                            .gate = gate ? gate + (gates_whole_heads ? kv_head * group : column) : nullptr,
                            .y = y + column,
                            .stride = heads * width,
                            .gate_stride = gate_stride,
                            .group = group,
                            .width = width,
                            .tokens = tokens,
                            .scale = scale,
                            .v_scale = 1,
                            .gates_whole_heads = gates_whole_heads};
            WindowBlock<T>{{head, first, queries}, all.history(row, kv_head), all.history(row, kv_heads + kv_head)}
                .attend();
        });
    });
}

// A row's snapshots are taken before its own ring moves on.
void advance_windows(void* fresh, void* rings, bool is_bf16, long slot_stride, long kv_heads, long window, long width,
                     long rows, const int32_t* starts, const int32_t* lengths, const int32_t* slots,
                     const int32_t* has_initial_state, const int32_t* kept_lengths, const int32_t* snapshot_slots) {
    with_cache_type(rings, is_bf16, [&]<class T>(T* typed) {
        Windows<T> all = {(T*)fresh, typed,  slot_stride, kv_heads, window,
                          width,     starts, lengths,     slots,    has_initial_state};
        parallel_rows(rows * 2 * kv_heads, [&](long task) {
            long row = task / (2 * kv_heads), head = task % (2 * kv_heads), first = starts[row];
            if (first == starts[row + 1]) return;
            History<T> history = all.history(row, head);
            for (long t = first; t < starts[row + 1]; t++)
                if (snapshot_slots[t] >= 0) history.write(all.ring(snapshot_slots[t], head), t + 1 - first);
            if (kept_lengths[row]) history.write(all.ring(slots[row], head), kept_lengths[row]);
        });
    });
}

}  // namespace

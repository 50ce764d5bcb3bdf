// Causal attention over pages. Nothing past a row's end is ever read: it may be an old state.
//
// Keys are taken in splits that start at fixed positions, and a query's splits are merged from the
// first to the last. So its result has the same bits whichever queries and threads it runs with.
//
// In latent attention a key is its own value followed by a shared part, for which the queries lie apart.
#pragma once
#include "amx_attention.h"
#include "attention_plan.h"
#include "kv.h"

namespace {

// One KV head, for tokens that read the same pages. Queries are numbered by token, and within a token by head.
template <class T>
struct Head {
    const float *q, *gate;
    float* y;
    long stride, gate_stride, group, width;
    const T* keys;
    const int32_t* pages;
    long page_stride, block_size, to_values;
    const Token* tokens;
    float scale;  // of the scores
    float v_scale;
    bool skips_first_key, gates_whole_heads;
    const float* q_shared;
    long shared_stride, shared_width;

    long key_width() const { return width + shared_width; }
    // The pitch of every scratch row: off a power of two, to spread over the cache's sets.
    long pitch() const { return key_width() + LANES; }
    long position(long query) const { return tokens[query / group].position; }
    long offset(long query, long by, long each) const {
        return tokens[query / group].index * by + query % group * each;
    }

    // Where the keys of tokens [first, first + count) lie. Those from `end` on repeat the last.
    void locate(const T** rows, long first, long count, long end) const {
        for (long i = 0, page = first / block_size, offset = first % block_size; i < count; i++) {
            rows[i] = first + i < end ? keys + pages[page] * page_stride + offset * key_width() : rows[i - 1];
            if (++offset == block_size) page++, offset = 0;
        }
    }
};

// What some keys give one query: a scratch row of weighted values, then these two.
struct Tail {
    float top, total;  // the highest score, and the sum of the weights relative to it
};

INLINE Tail& tail(float* partial, long width) { return *(Tail*)(partial + width); }

// Turns `count` scores into weights of type E, in place. Those from `visible` on become zero, which changes no sum.
template <class E>
Tail soften(float* scores, long visible, long count) {
    if (visible <= 0) {
        memset(scores, 0, 4 * count);
        return {-INFINITY, 0};
    }
    for (long j = visible; j < count || j % LANES; j++) scores[j] = -INFINITY;
    Floats tops = splat(-INFINITY), total = {};
    for (long j = 0; j < count; j += LANES) tops = most(tops, load(scores + j));
    float top = peak(tops);
    for (long j = 0; j < count; j += LANES) {
        store((E*)scores + j, exp(load(scores + j) - top));
        total += load((E*)scores + j);
    }
    return {top, sum(total)};
}

// One copy of this serves every caller, so the compiler cannot round two of them differently.
__attribute__((noinline)) void merge_split(float* so_far, float* next, long width) {
    Tail &old = tail(so_far, width), added = tail(next, width);
    if (added.top == -INFINITY) return;  // the split starts after this query
    float top = most(old.top, added.top), fade = expf(old.top - top), share = expf(added.top - top);
    for (long d = 0; d < width; d += LANES) store(so_far + d, load(so_far + d) * fade + load(next + d) * share);
    old = {top, old.total * fade + added.total * share};
}

// Queries [first, first + count) of a head, with this thread's scratch memory for them.
template <class T, class H = Head<T>>
struct Block {
    using E = Operand<T>;
    static constexpr long STAGED = ::STAGED<E>, LANE_ROWS = STAGED / PER_LANE<E>;

    const H head;
    long first, count, bundles;
    float *q, *staged, *scores, *partials[2], *amx_scratch = nullptr;

    Block(const H& head, long first, long count)
        : head(head), first(first), count(count), bundles(ceil_div(count, BUNDLE)) {
        long pitch = head.pitch(), padded = bundles * BUNDLE;
        long floats = (3 * padded + LANE_ROWS) * pitch + padded * SCORES;
        bool is_on_amx = on_amx([&](auto unit) { floats += unit.scratch_floats(); });
        q = scratch<float>(pool::LOCAL, floats);
        staged = q + padded * pitch;
        scores = staged + LANE_ROWS * pitch;
        partials[0] = scores + padded * SCORES;
        partials[1] = partials[0] + count * pitch;
        amx_scratch = partials[1] + count * pitch;
        // Four lanes of each query in turn, and then their next four. AMX takes one lane of each.
        for (long i = 0; i < padded; i++) {
            long index = first + least(i, count - 1),
                 shared = head.offset(index, head.shared_stride, head.shared_width);
            const float* query = head.q + head.offset(index, head.stride, head.width);
            for (long d = 0; d < head.width; d += LANES) store((E*)staged + d, load(query + d) * head.scale);
            for (long d = 0; d < head.shared_width; d += LANES)
                store((E*)staged + head.width + d, load(head.q_shared + shared + d) * head.scale);
            for (long lane = 0; lane < head.key_width() / PER_LANE<E>; lane += 4)
                if (!is_on_amx) memcpy(q + lane * padded + 4 * i, staged + lane, 16);
                else UNROLL for (long own = lane; own < lane + 4; own++) memcpy(q + own * padded + i, staged + own, 4);
        }
    }

    long keys() const { return head.position(first + count - 1) + 1; }

    // Calls `body` with the products on AMX, if those are the ones to use. Their scratch memory comes last.
    INLINE bool on_amx(const auto& body) const {
        if (!amx::attends<T>(head.width) || !amx::attends<T>(head.key_width())) return false;
        if constexpr (amx::ATTENDS<T>) body(amx::Attention<T>{count, head.key_width(), head.width, amx_scratch});
        return true;
    }

    // Writes what one split gives each query.
    void attend_split(long split, float* out) const {
        long start = split * SPLIT, total = least(SPLIT, keys() - start), pitch = head.pitch();
        // The rows in the order in which they are read: keys, values, and the next split's first keys.
        const T* rows[2 * (SPLIT + STAGED)];
        long padded = ceil_div(total, STAGED) * STAGED;
        head.locate(rows, start, padded, keys());
        for (long j = 0; j < padded; j++) rows[padded + j] = rows[j] + head.to_values;
        head.locate(rows + 2 * padded, least(start + SPLIT, keys() - 1), 2 * STAGED, keys());

        score_keys(rows, total);
        for (long i = 0; i < count; i++) {
            long position = head.position(first + i);
            if (head.skips_first_key && !split && position) scores[i * SCORES] = -INFINITY;
            tail(out + i * pitch, head.width) =
                soften<E>(scores + i * SCORES, least(position + 1 - start, total), total);
        }
        mix_values(out, rows + padded, total);
    }

    // Writes each query's weighted sum of a split's values.
    INLINE void mix_values(float* out, const T* const* rows, long total) const {
        if (on_amx([&](auto unit) { unit.mix(out, scores, rows, total); })) return;
        if constexpr (__is_same(E, bf16))
            if (count > SHORT_BLOCK) return mix_by_strips(out, rows, total);
        for (long i = 0; i < count; i++) memset(out + i * head.pitch(), 0, 4 * head.width);
        for (long j = 0; j < total; j += STAGED) mix(out, rows + j, j, least(STAGED, total - j));
    }

    // Fills `scores` for up to a split of keys. The rows after them are fetched ahead.
    INLINE void score_keys(const T* const* rows, long total) const {
        if (!on_amx([&](auto unit) { unit.score(scores, q, bundles * BUNDLE, rows, total); }))
            for (long j = 0; j < total; j += STAGED) score(rows + j, j, least(STAGED, total - j));
    }

    // Gives STAGED rows as operands: where they lie, or converted in scratch memory.
    const E* const* stage(const T* const* rows, long width, const E* (&converted)[STAGED]) const {
        if constexpr (__is_same(T, E)) return rows;
        else {
            for (long j = 0; j < STAGED; j++) {
                E* to = (E*)staged + j * head.pitch();
                const T* from = rows[j];
                for (long d = 0; d < width; d += LANES) store(to + d, load(from + d));
                converted[j] = to;
            }
            return converted;
        }
    }

    void score(const T* const* rows, long from, long present) const {
        const E *converted[STAGED], *const *keys = stage(rows, head.key_width(), converted);
        for_tiles(bundles, [&]<int BUNDLES>(long b) {
            score_tile<BUNDLES>(scores + b * BUNDLE * SCORES + from, (const Floats*)q + b, bundles, keys, present,
                                RowsAhead<T>{rows + STAGED, head.key_width()});
        });
    }

    void mix(float* out, const T* const* rows, long from, long present) const {
        const E *converted[STAGED], *const *values = stage(rows, head.width, converted);
        long pitch = head.pitch(), lanes = ceil_div(present, PER_LANE<E>);
        with_divisor<4>(head.width / LANES, [&]<int VECTORS>() {
            for_tiles(count, [&]<int ROWS>(long i) {
                mix_tile<ROWS, VECTORS>(out + i * pitch, scores + i * SCORES + from / PER_LANE<E>, values, lanes, pitch,
                                        RowsAhead<T>{rows + STAGED, head.width});
            });
        });
    }

    // For many queries it pays to interleave the values once, and to keep each sum in a register throughout.
    void mix_by_strips(float* out, const T* const* rows, long total) const {
        long pitch = head.pitch(), lanes = ceil_div(total, PER_LANE<E>);
        with_divisor<4>(head.width / LANES, [&]<int VECTORS>() {
            Floats strip[SPLIT / PER_LANE<E>][VECTORS];
            for (long d = 0; d < head.width; d += VECTORS * LANES) {
                for (long j = 0; j < lanes; j++)
                    UNROLL for (int c = 0; c < VECTORS; c++) strip[j][c] =
                        load_columns(rows + j * PER_LANE<E>, d + c * LANES);
                long next = least<long>(d + VECTORS * LANES, head.width - VECTORS * LANES);
                for_tiles(count, [&]<int ROWS>(long i) {
                    mix_strip<ROWS>(out + i * pitch + d, scores + i * SCORES, strip, lanes, pitch,
                                    rows + total * i / count, rows + total * (i + ROWS) / count, next);
                });
            }
        });
    }
};

// Writes a query's output, once all its splits have been merged.
template <class T>
__attribute__((noinline)) void finish_query(const Head<T>& head, long query, float* merged) {
    float *y = head.y + head.offset(query, head.stride, head.width),
          share = head.v_scale / tail(merged, head.width).total;
    long gate_width = head.gates_whole_heads ? 1 : head.width;
    const float* gate = head.gate ? head.gate + head.offset(query, head.gate_stride, gate_width) : nullptr;
    if (gate && head.gates_whole_heads) share *= sigmoid(*gate), gate = nullptr;
    for (long d = 0; d < head.width; d += LANES) {
        Floats out = load(merged + d) * share;
        store(y + d, gate ? out * sigmoid(load(gate + d)) : out);
    }
}

// Runs one block of queries over all its keys.
template <class T, class H>
void attend_block(const H& head, long first, long count) {
    Block<T, H> block(head, first, count);
    auto [merged, next] = block.partials;
    long pitch = head.pitch();
    block.attend_split(0, merged);
    for (long split = 1; split * SPLIT < block.keys(); split++) {
        block.attend_split(split, next);
        for (long i = 0; i < count; i++) merge_split(merged + i * pitch, next + i * pitch, head.width);
    }
    for (long i = 0; i < count; i++) finish_query(head, first + i, merged + i * pitch);
}

// Merges a query's splits. Each lies at its own place.
template <class T>
void merge_splits(const Head<T>& head, long query, float* partials, const long* places, long splits) {
    float* merged = partials + places[0] * head.pitch();
    for (long split = 1; split < splits; split++)
        merge_split(merged, partials + places[split] * head.pitch(), head.width);
    finish_query(head, query, merged);
}

// Leaves out the tokens from position `limit` on.
void attention(float* y, const float* q, const float* gate, long gate_stride, float scale, bool skips_first_key,
               long heads, void* kv, long kv_itemsize, long page_stride, long kv_heads, long block_size, long width,
               long rows, const int32_t* starts, const int32_t* lengths, const int32_t* page_ids,
               const int32_t* page_starts, long limit, float v_scale, bool gates_whole_heads, const float* q_shared,
               long shared_stride, long shared_width) {
    long group = heads / kv_heads, pitch = width + shared_width + LANES;
    AttentionPlan plan(rows, starts, lengths, page_ids, page_starts, limit, block_size, group, kv_heads);
    float* partials = scratch<float>(pool::PARTIALS, kv_heads * plan.partials * pitch);
    auto partial = [&](long kv_head, long place) { return partials + (kv_head * plan.partials + place) * pitch; };

    with_kv_type(kv, kv_itemsize, [&]<class T>(T* pages) {
        auto head_of = [&](long kv_head, const Token* tokens, const int32_t* own_pages) -> Head<T> {
            long column = kv_head * group * width;
            return {.q = q + column,
                    .gate = gate ? gate + (gates_whole_heads ? kv_head * group : column) : nullptr,
                    .y = y + column,
                    .stride = heads * width,
                    .gate_stride = gate_stride,
                    .group = group,
                    .width = width,
                    .keys = pages + kv_head * block_size * width,
                    .pages = own_pages,
                    .page_stride = page_stride,
                    .block_size = block_size,
                    .to_values = q_shared ? 0 : kv_heads * block_size * width,
                    .tokens = tokens,
                    .scale = scale,
                    .v_scale = v_scale,
                    .skips_first_key = skips_first_key,
                    .gates_whole_heads = gates_whole_heads,
                    .q_shared = q_shared,
                    .shared_stride = shared_stride,
                    .shared_width = shared_width};
        };
        parallel(kv_heads * plan.count, [&](long i) {
            long kv_head = i / plan.count;
            const auto& task = plan.tasks[i % plan.count];
            Head<T> head = head_of(kv_head, task.tokens, task.pages);
            if (task.split == ALL_SPLITS) attend_block<T>(head, task.first, task.queries);
            else Block<T>(head, 0, task.queries).attend_split(task.split, partial(kv_head, task.place));
        });
        parallel(plan.split_tokens * heads, [&](long i) {
            const Token* token = plan.tokens + i / heads;
            const AttendingRow& row = *token->row;
            long kv_head = i % heads / group, query = (token - row.tokens) * group + i % group;
            merge_splits(head_of(kv_head, row.tokens, row.pages), query, partial(kv_head, query), row.places,
                         row.splits);
        });
    });
}

}  // namespace

// Sparse attention's indexer: a pooled key for each group of tokens, and each query's choice of groups.
// reference/sparse.py says what they mean.
#pragma once
#include "attention.h"
#include "rotary.h"

namespace {

constexpr long OPEN_GROUP_ROOM = 16;  // as in params.py
constexpr int32_t NO_GROUP = -1;
constexpr long SCORES_PER_THREAD = 1 << 18;  // that are held at once, unless one block of queries has more

struct Groups {
    long size, top_k, first;

    // The number of groups that have closed by this position.
    long whole(long position) const { return (position + 1 - first) / size; }
    // As in params.py.
    long first_to_choose() const { return (top_k + 1) * size + first - 1; }
};

// The tokens of a batch that have more groups than they may pick.
struct Choosers {
    Token* tokens;
    long count = 0, last_position = 0;

    Choosers(Groups groups, long rows, const int32_t* starts, const int32_t* lengths, const int32_t* page_ids,
             const int32_t* page_starts)
        : tokens(scratch<Token>(pool::TOKENS, starts[rows])) {
        AttendingRow* row = scratch<AttendingRow>(pool::ROWS, rows);
        for (long i = 0; i < rows; i++, row++) {
            long own = starts[i + 1] - starts[i];
            *row = {starts[i], lengths[i] - own, own, page_ids + page_starts[i]};
            for (long at = most(row->past, groups.first_to_choose()); at < lengths[i]; at++) {
                tokens[count++] = {int32_t(row->start + at - row->past), int32_t(at), row};
                last_position = most(last_position, at);
            }
        }
    }
};

// Without `q` it only writes the slots and the pages again.
void pool_and_store(float* q, const float* qk, long heads, const float* q_norm, const float* k_norm, float eps,
                    const float* frequencies, const int32_t* axes, float scale, long pairs, long group_size, long first,
                    void* keys, long itemsize, long page_stride, long entries, long width, float* open_groups,
                    long slot_stride, bool advances, long rows, const int32_t* starts, const int32_t* slots,
                    const int32_t* is_warm, const int32_t* kept_lengths, const int32_t* snapshot_slots,
                    const int32_t* positions, const int32_t* rotary_positions, const int32_t* places) {
    constexpr long RUN = 16;  // tokens whose queries make a task
    long stride = (heads + 1) * width, state_size = width + OPEN_GROUP_ROOM;

    auto write_queries = [&](long t) {
        Turns turns(scratch<float>(pool::LOCAL, 2 * pairs), frequencies, axes, scale, pairs, rotary_positions + 3 * t);
        for (long h = 0; h < heads; h++) {
            float* y = q + (t * heads + h) * width;
            normalize(y, qk + t * stride + h * width, q_norm, width, eps);
            turns.apply(y);
        }
    };

    // Turns a group's sum into its key, in place and in the page of its last token.
    auto store_key = [&](float* key, const float* shifts, float* angles, long t) {
        int32_t at[3];
        for (long axis = 0; axis < 3; axis++) at[axis] = positions[t] + 1 - group_size + int32_t(shifts[axis]);
        for (long i = 0; i < width; i++) key[i] /= group_size;
        normalize(key, key, k_norm, width, eps);
        Turns(angles, frequencies, axes, scale, pairs, at).apply(key);
        long entry = places[t] / group_size, place = entry / entries * page_stride + entry % entries * width;
        with_kv_type(keys, itemsize, [&](auto* pages) {
            for (long i = 0; i < width; i += LANES) store(pages + place + i, load(key + i));
        });
    };

    auto pool_row = [&](long row) {
        float *sum = scratch<float>(pool::LOCAL, state_size + 2 * pairs), *shifts = sum + width;
        auto save = [&](long slot) { memcpy(open_groups + slot * slot_stride, sum, 4 * state_size); };
        if (is_warm[row]) memcpy(sum, open_groups + slots[row] * slot_stride, 4 * state_size);
        else memset(sum, 0, 4 * state_size);
        for (long t = starts[row]; t < starts[row + 1]; t++) {
            long place = positions[t] < first ? -1 : (positions[t] - first) % group_size;
            if (place == 0) {
                memset(sum, 0, 4 * width);
                for (long axis = 0; axis < 3; axis++) shifts[axis] = rotary_positions[3 * t + axis] - positions[t];
            }
            if (place >= 0) add_row(sum, qk + t * stride + heads * width, 1, width);
            if (place == group_size - 1) {
                store_key(sum, shifts, sum + state_size, t);
                memset(sum, 0, 4 * width);
            }
            if (advances && snapshot_slots[t] >= 0) save(snapshot_slots[t]);
            if (advances && t + 1 - starts[row] == kept_lengths[row]) save(slots[row]);
        }
    };

    long tokens = q ? starts[rows] : 0;
    parallel(rows + ceil_div(tokens, RUN), [&](long task) {
        if (task < rows) return pool_row(task);
        for (long t = (task - rows) * RUN; t < least(tokens, (task - rows + 1) * RUN); t++) write_queries(t);
    });
}

// Scores one split of the index keys for a block of tokens: the sum over each token's heads of relu(q . key).
template <class T>
void score_groups(float* scores, long pitch, const Block<T>& block, long split) {
    const T* rows[SPLIT + 2 * STAGED<Operand<T>>];
    long start = split * SPLIT, count = least(SPLIT, block.keys() - start), heads = block.head.group;
    block.head.locate(rows, start, sizeof rows / sizeof *rows, block.keys());
    block.score_keys(rows, count);
    for (long token = 0; token * heads < block.count; token++)
        for (long j = 0; j < count; j += LANES) {
            Floats total = {};
            for (long h = 0; h < heads; h++)
                total += most(load(block.scores + (token * heads + h) * SCORES + j), Floats{});
            store(scores + token * pitch + start + j, total);
        }
}

// `count` is a multiple of 4 * LANES.
INLINE long count_from(int32_t threshold, const float* scores, long count) {
    Ints totals[4] = {};
    for (long j = 0; j < count; j += 4 * LANES)
        UNROLL for (int i = 0; i < 4; i++) totals[i] -= (Ints)load(scores + j + i * LANES) >= threshold;
    return sum(to_floats(totals[0] + totals[1] + totals[2] + totals[3]));
}

// Writes the places of the `top_k` highest scores in ascending order. Of equal scores, it takes the first.
//
// No score is negative, so their bits are in the order of their values. The threshold is found a bit at a time.
void select_highest(int32_t* picks, long top_k, float* scores, long count) {
    long padded = ceil_div(count, 4 * LANES) * 4 * LANES;
    for (long j = count; j < padded; j++) scores[j] = -1;
    int32_t threshold = 0;
    for (long bit = 30, reached = count; bit >= 0 && reached > top_k; bit--)
        if (long higher = count_from(threshold | 1 << bit, scores, padded); higher >= top_k)
            threshold |= 1 << bit, reached = higher;
    long ties = top_k - count_from(threshold + 1, scores, padded);
    for (long j = 0, taken = 0; taken < top_k; j++) {
        int32_t score = load_as<int32_t>(scores + j);
        picks[taken] = j;
        taken += score > threshold;
        if (score == threshold && ties > 0) taken++, ties--;
    }
}

// Tokens go in waves, so that the scores of a long context take bounded memory.
void pick_groups(int32_t* picks, const float* q, long heads, long group_size, long top_k, long first, void* keys,
                 long itemsize, long page_stride, long entries, long width, long rows, const int32_t* starts,
                 const int32_t* lengths, const int32_t* page_ids, const int32_t* page_starts) {
    Groups groups = {group_size, top_k, first};
    for (long row = 0; row < rows; row++)
        for (long t = starts[row]; t < starts[row + 1]; t++)
            if (long whole = groups.whole(lengths[row] - (starts[row + 1] - t)); whole <= top_k)
                for (int32_t i = 0; i < top_k; i++) picks[t * top_k + i] = i < whole ? i : NO_GROUP;

    Choosers choosers(groups, rows, starts, lengths, page_ids, page_starts);
    if (!choosers.count) return;
    long splits = ceil_div(first + groups.whole(choosers.last_position), SPLIT), pitch = splits * SPLIT + 5 * LANES;
    long block_tokens = most(1L, SHORT_BLOCK / heads);
    long wave =
        least(choosers.count, block_tokens * most(1L, pool::threads() * SCORES_PER_THREAD / pitch / block_tokens));
    float* scores = scratch<float>(pool::PARTIALS, wave * pitch);
    long* block_starts = scratch<long>(pool::PLACES, wave + 1);

    for (long done = 0; done < choosers.count; done += wave) {
        Token* tokens = choosers.tokens + done;
        long count = least(wave, choosers.count - done), blocks = 0;
        for (long i = 0; i < count; i++) {
            tokens[i].position = first + groups.whole(tokens[i].position) - 1;  // now that of its last index key
            if (!i || tokens[i].row != tokens[i - 1].row || i - block_starts[blocks - 1] == block_tokens)
                block_starts[blocks++] = i;
        }
        block_starts[blocks] = count;

        long piece = piece_of(blocks * splits, 1, 8, 2), pieces = ceil_div(splits, piece);
        with_kv_type(keys, itemsize, [&]<class T>(T* pages) {
            parallel(blocks * pieces, [&](long task) {
                long from = block_starts[task % blocks], to = block_starts[task % blocks + 1];
                long split = task / blocks * piece, end = least(split + piece, tokens[to - 1].position / SPLIT + 1);
                if (split >= end) return;
                Head<T> head = {.q = q,
                                .stride = heads * width,
                                .group = heads,
                                .width = width,
                                .keys = pages,
                                .pages = tokens[from].row->pages,
                                .page_stride = page_stride,
                                .block_size = entries,
                                .tokens = tokens + from,
                                .scale = 1};
                Block<T> block(head, 0, (to - from) * heads);
                for (; split < end; split++) score_groups(scores + from * pitch, pitch, block, split);
            });
        });
        parallel(count, [&](long i) {
            long whole = tokens[i].position + 1 - first;
            select_highest(picks + tokens[i].index * top_k, top_k, scores + i * pitch + first, whole);
        });
    }
}

}  // namespace

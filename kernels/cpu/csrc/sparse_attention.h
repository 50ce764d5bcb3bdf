// Attention over picked groups, for the tokens that have to choose. `attention` runs the earlier ones.
//
// A token's keys are numbered as if they lay end to end, and go through the splits of dense attention. The
// queries of one token and KV head share each reading.
#pragma once
#include "indexer.h"

namespace {

// Its one token's position is the number of its last key.
template <class T>
struct PickedHead : Head<T> {
    const int32_t* picks;
    Groups groups;
    long open_group;

    void locate(const T** rows, long first, long count, long end) const {
        long present = least(count, end - first), i = 0;
        for (long pick = first / groups.size, within = first % groups.size; i < present; pick++, within = 0) {
            long position = groups.first + (pick < groups.top_k ? picks[pick] : open_group) * groups.size + within;
            long run = least(groups.size - within, present - i);
            Head<T>::locate(rows + i, position, run, position + run);
            i += run;
        }
        for (; i < count; i++) rows[i] = rows[i - 1];
    }
};

void attend_to_picks(float* y, const float* q, const float* gate, long gate_stride, float scale, float v_scale,
                     long heads, void* kv, long kv_itemsize, long page_stride, long kv_heads, long block_size,
                     long width, const int32_t* picks, long group_size, long top_k, long first, long rows,
                     const int32_t* starts, const int32_t* lengths, const int32_t* page_ids,
                     const int32_t* page_starts) {
    constexpr long WHOLE_TASKS = 16;  // with fewer than this for each thread, threads share a token by splits
    Groups groups = {group_size, top_k, first};
    Choosers choosers(groups, rows, starts, lengths, page_ids, page_starts);
    long group = heads / kv_heads, pitch = width + LANES, tasks = kv_heads * choosers.count;

    with_kv_type(kv, kv_itemsize, [&]<class T>(T* pages) {
        auto with_head = [&](long task, const auto& body) {
            Token token = choosers.tokens[task % choosers.count];
            long kv_head = task / choosers.count, column = kv_head * group * width,
                 whole = groups.whole(token.position);
            token.position -= first + (whole - top_k) * group_size;
            Head<T> head = {.q = q + column,
                            .gate = gate ? gate + column : nullptr,
                            .y = y + column,
                            .stride = heads * width,
                            .gate_stride = gate_stride,
                            .group = group,
                            .width = width,
                            .keys = pages + kv_head * block_size * width,
                            .pages = token.row->pages,
                            .page_stride = page_stride,
                            .block_size = block_size,
                            .to_values = kv_heads * block_size * width,
                            .tokens = &token,
                            .scale = scale,
                            .v_scale = v_scale};
            body(PickedHead<T>{head, picks + token.index * top_k, groups, whole}, token.position / SPLIT + 1);
        };
        if (tasks >= WHOLE_TASKS * pool::threads())
            return parallel(tasks, [&](long task) {
                with_head(task, [&](const auto& head, long) { attend_block<T>(head, 0, group); });
            });

        long most_splits = ceil_div((top_k + 1) * group_size - 1, SPLIT);
        float* partials = scratch<float>(pool::PARTIALS, tasks * most_splits * group * pitch);
        long* places = scratch<long>(pool::PLACES, most_splits);
        for (long split = 0; split < most_splits; split++) places[split] = split * tasks * group;
        parallel(tasks * most_splits, [&](long i) {
            long task = i % tasks, split = i / tasks;
            with_head(task, [&](const auto& head, long splits) {
                if (split >= splits) return;
                Block<T, PickedHead<T>>(head, 0, group).attend_split(split, partials + i * group * pitch);
            });
        });
        parallel(tasks * group, [&](long i) {
            with_head(i / group, [&](const auto& head, long splits) {
                merge_splits<T>(head, i % group, partials + i * pitch, places, splits);
            });
        });
    });
}

}  // namespace

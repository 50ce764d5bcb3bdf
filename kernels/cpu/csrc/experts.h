// A mixture of experts: tokens are sorted by expert, so that each matrix is read once.
#pragma once
#include "matmul.h"

namespace {

struct Route {
    int expert, place;  // `place` is its row among the sorted ones
    float share;
};

// Fills `routes` with the experts of highest rank, best first, and leaves each one's rank in its share.
template <class Rank>
void choose(Route* routes, long count, long top_k, const Rank& rank_of) {
    long held = 0;
    for (int expert = 0; expert < count; expert++) {
        float rank = rank_of(expert);
        if (held == top_k && !(rank > routes[held - 1].share)) continue;
        long i = held < top_k ? held++ : held - 1;
        for (; i && rank > routes[i - 1].share; i--) routes[i] = routes[i - 1];
        routes[i] = {expert, 0, rank};
    }
}

void route_by_softmax(Route* routes, const float* logits, long count, long top_k, bool renormalize) {
    choose(routes, count, top_k, [&](int expert) { return logits[expert]; });
    float top = routes[0].share, total = 0;
    for (long i = 0; i < (renormalize ? top_k : count); i++)
        total += expf((renormalize ? routes[i].share : logits[i]) - top);
    for (long i = 0; i < top_k; i++) routes[i].share = expf(routes[i].share - top) / total;
}

// Gives -inf to all experts but those of the `chosen` groups whose two highest ranks have the highest sums.
void keep_best_groups(float* ranks, float* sums, long size, long groups, long chosen) {
    for (long group = 0; group < groups; group++) {
        Route best[2];
        choose(best, size, 2, [&](int expert) { return ranks[group * size + expert]; });
        sums[group] = best[0].share + best[1].share;
    }
    for (long group = 0; group < groups; group++) {
        long ahead = 0;
        for (long other = 0; other < groups; other++)
            ahead += other < group ? sums[other] >= sums[group] : sums[other] > sums[group];
        for (long i = 0; ahead >= chosen && i < size; i++) ranks[group * size + i] = -INFINITY;
    }
}

void route_by_sigmoid(Route* routes, const float* logits, const float* bias, long count, long top_k, bool renormalize,
                      float eps, long groups, long chosen_groups) {
    float* ranks = scratch<float>(pool::LOCAL, count + groups);
    for (long expert = 0; expert < count; expert++) ranks[expert] = sigmoid(logits[expert]) + bias[expert];
    if (chosen_groups < groups) keep_best_groups(ranks, ranks + count, count / groups, groups, chosen_groups);
    choose(routes, count, top_k, [&](int expert) { return ranks[expert]; });
    float total = 0;
    for (long i = 0; i < top_k; i++) total += routes[i].share = sigmoid(logits[routes[i].expert]);
    for (long i = 0; renormalize && i < top_k; i++) routes[i].share /= total + eps;
}

// Routes by sigmoid if there is a `bias`. A logit past the experts' own gates `shared`, which may be null.
// The last arguments are those of each weight's `Deltas`, and the tables may be null.
void adapted_experts(float* y, const float* x, const float* logits, long logits_width, const float* shared, long tokens,
                     const Weight* up, float limit, const Weight* down, long count, long top_k, bool renormalize,
                     const float* bias, float scale, float eps, long groups, long chosen_groups, const long* up_table,
                     const long* down_table, long table_stride, const int32_t* places, bool is_bf16, long up_outputs) {
    long rows = tokens * top_k, hidden = down->outputs, intermediate = down->inputs;
    auto routes = (Route*)pool::scratch(pool::ROUTES, rows * sizeof(Route) + (rows + count + 1) * sizeof(int));
    int *token_at = (int*)(routes + rows), *starts = token_at + rows;
    parallel_rows(tokens, [&](long t) {
        Route* own = routes + t * top_k;
        if (bias)
            route_by_sigmoid(own, logits + t * logits_width, bias, count, top_k, renormalize, eps, groups,
                             chosen_groups);
        else route_by_softmax(own, logits + t * logits_width, count, top_k, renormalize);
        for (long i = 0; i < top_k; i++) own[i].share *= scale;
    });

    memset(starts, 0, (count + 1) * sizeof(int));
    for (long i = 0; i < rows; i++) starts[routes[i].expert]++;
    for (long expert = 0; expert < count; expert++) starts[expert + 1] += starts[expert];
    for (long i = 0; i < rows; i++) token_at[routes[i].place = --starts[routes[i].expert]] = i / top_k;

    float* middle = scratch<float>(pool::PARTIALS, rows * (intermediate + hidden));
    float* results = middle + rows * intermediate;
    auto input_row = [=](long i) { return x + token_at[i] * hidden; };
    auto middle_row = [=](long i) { return middle + i * intermediate; };
    auto deltas = [&](const long* table, long outputs, const auto& row, long inputs) {
        auto token = [=](long i) { return token_at[i]; };
        Deltas own = {table, table_stride, places, is_bf16, outputs};
        return table ? deltas_for(own, row, token, starts, count, inputs) : nullptr;
    };
    multiply(middle, input_row, starts, count, *up, deltas(up_table, up_outputs, input_row, hidden), limit);
    multiply(results, middle_row, starts, count, *down, deltas(down_table, hidden, middle_row, intermediate));

    parallel_rows(tokens, [&](long t) {
        float gate = logits_width > count ? sigmoid(logits[t * logits_width + count]) : 1;
        for (long i = 0; i < hidden; i += LANES) {
            Floats total = shared ? gate * load_up_to(shared + t * hidden + i, hidden - i) : Floats{};
            for (const Route* route = routes + t * top_k; route < routes + (t + 1) * top_k; route++)
                total += route->share * load_up_to(results + route->place * hidden + i, hidden - i);
            store_up_to(y + t * hidden + i, total, hidden - i);
        }
    });
}

void experts(float* y, const float* x, const float* logits, long logits_width, const float* shared, long tokens,
             const Weight* up, float limit, const Weight* down, long count, long top_k, bool renormalize,
             const float* bias, float scale, float eps, long groups, long chosen_groups) {
    adapted_experts(y, x, logits, logits_width, shared, tokens, up, limit, down, count, top_k, renormalize, bias, scale,
                    eps, groups, chosen_groups, nullptr, nullptr, 0, nullptr, false, 0);
}

}  // namespace

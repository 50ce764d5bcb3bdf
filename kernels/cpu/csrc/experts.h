// A mixture of experts: tokens are sorted by expert, so that each matrix is read once.
#pragma once
#include "products.h"

namespace {

struct Route {
    int expert, place;  // `place` is its row among the sorted ones
    float share;
};

void choose(Route* routes, const float* logits, long count, long top_k, bool renormalize) {
    long held = 0;
    for (int expert = 0; expert < count; expert++) {
        if (held == top_k && !(logits[expert] > routes[held - 1].share)) continue;
        long i = held < top_k ? held++ : held - 1;
        for (; i && logits[expert] > routes[i - 1].share; i--) routes[i] = routes[i - 1];
        routes[i] = {expert, 0, logits[expert]};
    }
    float top = routes[0].share, total = 0;
    for (long i = 0; i < (renormalize ? top_k : count); i++)
        total += expf((renormalize ? routes[i].share : logits[i]) - top);
    for (long i = 0; i < top_k; i++) routes[i].share = expf(routes[i].share - top) / total;
}

void experts(float* y, const float* x, const float* logits, const float* shared, long tokens, const void* gate_up,
             const void* down, long bits, long count, long hidden, long inner, long top_k, bool renormalize) {
    long rows = tokens * top_k;
    auto routes = (Route*)pool::scratch(pool::ROUTES, rows * sizeof(Route) + (rows + count + 1) * sizeof(int));
    int *token_at = (int*)(routes + rows), *starts = token_at + rows;
    parallel_rows(tokens,
                  [&](long t) { choose(routes + t * top_k, logits + t * (count + 1), count, top_k, renormalize); });

    memset(starts, 0, (count + 1) * sizeof(int));
    for (long i = 0; i < rows; i++) starts[routes[i].expert]++;
    for (long expert = 0; expert < count; expert++) starts[expert + 1] += starts[expert];
    for (long i = 0; i < rows; i++) token_at[routes[i].place = --starts[routes[i].expert]] = i / top_k;

    float *middle = scratch<float>(pool::PARTIALS, rows * (inner + hidden)), *results = middle + rows * inner;
    with_format(bits, [&]<class Format>(Format) {
        auto layer = [&](const auto& row, const void* matrices, Shape shape, float* out) {
            Job *jobs = scratch<Job>(pool::TASKS, rows), *end = jobs;
            for (long e = 0; e < count; e++)
                end = add_jobs<Format>(end, e, starts[e], starts[e + 1] - starts[e], shape);
            multiply<Format>(jobs, end - jobs, row, matrices, shape, out);
        };
        layer([=](long i) { return x + token_at[i] * hidden; }, gate_up, {inner, hidden, true}, middle);
        layer([=](long i) { return middle + i * inner; }, down, {hidden, inner, false}, results);
    });

    parallel_rows(tokens, [&](long t) {
        float gate = sigmoid(logits[t * (count + 1) + count]);
        for (long i = 0; i < hidden; i += LANES) {
            Floats total = gate * load_up_to(shared + t * hidden + i, hidden - i);
            for (const Route* route = routes + t * top_k; route < routes + (t + 1) * top_k; route++)
                total += route->share * load_up_to(results + route->place * hidden + i, hidden - i);
            store_up_to(y + t * hidden + i, total, hidden - i);
        }
    });
}

}  // namespace

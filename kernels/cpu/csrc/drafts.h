// The logits that a draft is drawn from.
#pragma once
#include "matmul.h"
#include "sampling.h"

namespace {

// Gives the `count` panels whose best logits are highest, and any that tie with those. It sets all logits to -inf.
Candidates likeliest_panels(float* logits, const Run& run, long count) {
    long panels = run.panels(), whole = run.outputs / PANEL;
    float* peaks = scratch<float>(pool::ROUTES, 2 * (panels + LANES));
    Candidates chosen = {peaks, (int32_t*)(peaks + panels + LANES), panels};
    constexpr long AT_ONCE = 64;
    parallel(ceil_div(whole, AT_ONCE), [=](long task) {
        for (long panel = task * AT_ONCE; panel < least(whole, (task + 1) * AT_ONCE); panel++) {
            float* own = logits + panel * PANEL;
            peaks[panel] = peak(most(load(own), load(own + LANES)));
            store(own, splat(-INFINITY)), store(own + LANES, splat(-INFINITY));
        }
    });
    float top = whole ? peaks[argmax(peaks, whole)] : 0;
    if (whole < panels) peaks[whole] = top;  // a ragged panel is always taken
    for (long i = 0; i < panels; i++) peaks[i] = 1 / (1 + (top - peaks[i])), chosen.tokens[i] = i;
    store(peaks + panels, Floats{});
    chosen.keep(count, false);
    return chosen;
}

// Takes each row's logits by a coarse copy of the weight. Its likeliest panels get their logits from the weight
// itself, and all others become -inf.
void refine_logits(float* logits, const float* x, long x_stride, long rows, const Weight* weight, long panels) {
    for (long row = 0; row < rows; row++, logits += weight->outputs, x += x_stride)
        for (const Run* run = weight->runs; run < weight->runs + weight->count; run++) {
            Candidates chosen = likeliest_panels(logits + run->first_output, *run, panels);
            Product product(*weight, *run, 1);
            Job job = {0, 0, 1};
            product.prepare(job, 0, x);
            parallel(chosen.count, [&](long i) { product.multiply(job, chosen.tokens[i], logits, 0, nullptr); });
        }
}

}  // namespace

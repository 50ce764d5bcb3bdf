// Matmuls on packed weights, for one row, a few and many.
#pragma once
#include "formats.h"

namespace {

enum Activation : long { NONE, SWIGLU, RELU2 };  // as in dims.py

// A SwiGLU matrix has its gate in each panel's left vector and its "up" in the right one.
struct Shape {
    long outputs, inputs;
    Activation activation;
    bool gated() const { return activation == SWIGLU; }
    long columns() const { return gated() ? LANES : PANEL; }
    long panels() const { return ceil_div(outputs, columns()); }
    long groups() const { return ceil_div(inputs, GROUP); }
};

// Rows [first, first + rows) of a product, all on the matrix with this index.
struct Job {
    long matrix, first, rows;
};

// Few enough rows that their prepared inputs stay in the second-level cache while panels pass by.
template <class Format>
long rows_per_job(Shape shape) {
    constexpr long BYTES = REGISTERS == 32 ? 512 << 10 : 256 << 10;
    long tiles = BYTES / (Format::MAX_ROWS * shape.groups() * sizeof(typename Format::Inputs));
    return most(tiles, 4L) * Format::MAX_ROWS;
}

template <class Format, int ROWS = Format::MAX_ROWS>
__attribute__((noinline)) void multiply_tile(long rows, const typename Format::Inputs* in,
                                             const typename Format::Weights* panel, Shape shape, float* y, long left) {
    if constexpr (ROWS > 1)
        if (rows < ROWS) return multiply_tile<Format, ROWS - 1>(rows, in, panel, shape, y, left);
    Floats sums[ROWS][2];
    UNROLL for (int r = 0; r < ROWS; r++) sums[r][0] = sums[r][1] = Floats{};
    for (long g = 0, groups = shape.groups(); g < groups; g++) Format::accumulate(sums, in + g * ROWS, panel[g]);
    Floats results[ROWS][2];  // indexing `sums` in a loop would keep it out of registers
    UNROLL for (int r = 0; r < ROWS; r++) results[r][0] = sums[r][0], results[r][1] = sums[r][1];
    _Pragma("GCC unroll 1") for (int r = 0; r < ROWS; r++, y += shape.outputs) {
        if (shape.activation == RELU2)
            for (Floats& x : results[r]) x = x < 0 ? Floats{} : x * x;
        store_up_to(y, shape.gated() ? silu(results[r][0]) * results[r][1] : results[r][0], left);
        if (!shape.gated()) store_up_to(y + LANES, results[r][1], left - LANES);
    }
}

// y[i] = row(i) times its job's matrix. Jobs cover consecutive rows, in order.
template <class Format, class Row>
void multiply(const Job* jobs, long count, const Row& row, const void* matrices, Shape shape, float* y) {
    constexpr long TILE = Format::MAX_ROWS;
    long groups = shape.groups(), panels = shape.panels(), rows = jobs[count - 1].first + jobs[count - 1].rows;
    auto in = scratch<typename Format::Inputs>(pool::INPUTS, rows * groups);

    // Within a tile of rows the order is group, then row: the order in which they are read.
    parallel_rows(rows, [&](long i) {
        const Job* job = jobs;
        for (long n = count; n > 1; n -= n / 2)
            if (job[n / 2].first <= i) job += n / 2;
        long top = i - (i - job->first) % TILE, height = least(TILE, job->first + job->rows - top);
        const float* x = row(i);
        for (long g = 0; g < groups; g++, x += GROUP) {
            auto& to = in[top * groups + g * height + i - top];
            if (long left = shape.inputs - g * GROUP; left < GROUP) {
                float padded[GROUP] = {};
                Format::prepare(to, (float*)memcpy(padded, x, 4 * left));
            } else {
                Format::prepare(to, x);
            }
        }
    });
    parallel(count * panels, [&](long task) {
        const Job& job = jobs[task / panels];
        long column = task % panels * shape.columns(), end = job.first + job.rows;
        auto panel = (const typename Format::Weights*)matrices + (job.matrix * panels + task % panels) * groups;
        for (long top = job.first; top < end; top += TILE)
            multiply_tile<Format>(end - top, in + top * groups, panel, shape, y + top * shape.outputs + column,
                                  shape.outputs - column);
    });
}

// Appends the jobs for `rows` rows on one matrix, evenly sized, and returns the new end.
template <class Format>
Job* add_jobs(Job* jobs, long matrix, long first, long rows, Shape shape) {
    if (!rows) return jobs;
    long even = ceil_div(rows, ceil_div(rows, rows_per_job<Format>(shape)));
    long size = ceil_div(even, Format::MAX_ROWS) * Format::MAX_ROWS;
    for (long done = 0; done < rows; done += size) *jobs++ = {matrix, first + done, least(size, rows - done)};
    return jobs;
}

void matmul(float* y, const float* x, long x_stride, long rows, const void* matrix, long bits, long outputs,
            long inputs, Activation activation) {
    with_format(bits, [&]<class Format>(Format) {
        Shape shape = {outputs, inputs, activation};
        Job* jobs = scratch<Job>(pool::TASKS, rows);
        long count = add_jobs<Format>(jobs, 0, 0, rows, shape) - jobs;
        if (count) multiply<Format>(jobs, count, [=](long i) { return x + i * x_stride; }, matrix, shape, y);
    });
}

// `source` is `count` row-major matrices, in bf16 or float32.
void pack(void* packed, long bits, void* source, bool source_is_bf16, long count, long outputs, long inputs,
          Activation activation) {
    Shape shape = {outputs, inputs, activation};
    long panels = shape.panels(), groups = shape.groups();
    with_format(bits, [&]<class Format>(Format) {
        with_cache_type(source, source_is_bf16, [&](auto* values) {
            parallel(count * panels, [&](long task) {
                for (int column = 0; column < PANEL; column++) {
                    long output = task % panels * shape.columns() + column % shape.columns();
                    long row = (task / panels * (1 + shape.gated()) + column / shape.columns()) * outputs + output;
                    for (long g = 0; g < groups; g++) {
                        float group[GROUP] = {};
                        long present = output < outputs ? least<long>(GROUP, inputs - g * GROUP) : 0;
                        for (long k = 0; k < present; k++) group[k] = widen(values[row * inputs + g * GROUP + k]);
                        Format::put(((typename Format::Weights*)packed)[task * groups + g], column, group);
                    }
                }
            });
        });
    });
}

// Reads rows back out of a packed matrix, so that tied embeddings are held only once.
void embed(float* y, const int32_t* token_ids, long tokens, const void* matrix, long bits, long width, float scale) {
    with_format(bits, [&]<class Format>(Format) {
        parallel_rows(tokens, [&](long t) {
            auto panel = (const typename Format::Weights*)matrix + token_ids[t] / PANEL * ceil_div(width, GROUP);
            for (long k = 0; k < width; k++)
                y[t * width + k] = scale * Format::get(panel[k / GROUP], token_ids[t] % PANEL, k % GROUP);
        });
    });
}

}  // namespace

// Matmuls on packed weights, for one row, a few and many.
#pragma once
#include "deltas.h"
#include "packing.h"

namespace {

constexpr long PREFETCH_BYTES = LANES == 16 ? 8192 : 4096;  // what a core reads while memory answers, and a margin
constexpr long PANELS_AT_ONCE = 16;  // taking a task is an atomic operation, which stalls the stream of weights

// Rows [first, first + rows) of a product, all on the matrix with this index.
struct Job {
    long matrix, first, rows;
};

// SwiGLU's factors. NaN stays NaN.
INLINE Floats gate_factor(Floats x, float limit) { return least(splat(limit), silu(x)); }
INLINE Floats up_factor(Floats x, float limit) { return least(splat(limit), most(splat(-limit), x)); }

INLINE void finish_row(float* y, const Wide& results, Finish finish, float limit, long outputs) {
    if (finish == SWIGLU) return store_up_to(y, gate_factor(results[0], limit) * up_factor(results[1], limit), outputs);
    for (int v = 0; v < 2; v++, y += LANES, outputs -= LANES) {
        Floats x = results[v];
        if (finish == RELU2) x = x < 0 ? Floats{} : x * x;
        if (finish == SILU) x = gate_factor(x, limit);
        if (finish == TIMES) x = up_factor(x, limit) * load_up_to(y, outputs);
        store_up_to(y, x, outputs);
    }
}

// The product of some rows with one run of a weight.
class Product {
public:
    Product(const Weight& weight, const Run& run, long rows)
        : weight_(weight),
          run_(run),
          stored_(run.layout()),
          used_(weight.float_inputs ? FLOAT32 : stored_),
          blocks_(stored_.blocks(weight.inputs)),
          row_bytes_(used_.groups(weight.inputs) * used_.group_bytes),
          shared_rows_(piece_of(rows * run.panels(), 1, rows, 4)),
          prepared_(scratch<char>(pool::INPUTS, rows * row_bytes_ + MOST_ROWS * used_.group_bytes)) {}  // AMX reads on

    // Appends evenly sized jobs for `rows` rows on one matrix, and returns the new end. A job has few enough
    // rows that their prepared inputs stay in the second-level cache while panels pass by.
    Job* add_jobs(Job* jobs, long matrix, long first, long rows) const {
        constexpr long BYTES = REGISTERS == 32 ? 512 << 10 : 256 << 10;
        if (!rows) return jobs;
        long tile = tile_rows(rows), limit = most(least(BYTES / row_bytes_, shared_rows_) / tile, 4L) * tile;
        long size = ceil_div(ceil_div(rows, ceil_div(rows, limit)), tile) * tile;
        for (long done = 0; done < rows; done += size) *jobs++ = {matrix, first + done, least(size, rows - done)};
        return jobs;
    }

    // Puts row i of a job into the form that the product reads.
    void prepare(const Job& job, long i, const float* x) const {
        if (const int32_t* columns = weight_.columns(run_, job.matrix)) {
            float* reordered = scratch<float>(pool::LOCAL, weight_.inputs);
            for (long k = 0; k < weight_.inputs; k++) reordered[k] = x[columns[k]];
            x = reordered;
        }
        long tile = tile_rows(job.rows), top = i - (i - job.first) % tile;
        long height = least(tile, job.first + job.rows - top);
        char* to = prepared_ + top * row_bytes_ + (i - top) * used_.group_bytes;
        used_.prepare(to, height * used_.group_bytes, x, weight_.inputs);
    }

    // `y` is the job's first row.
    void multiply(const Job& job, long panel_index, float* y, long y_stride, const float* const* deltas,
                  float limit = INFINITY) const {
        const char* panel = weight_.panel(run_, job.matrix, panel_index);
        long tile = tile_rows(job.rows), tiles = ceil_div(job.rows, tile), bytes = blocks_ * stored_.block_bytes;
        // One tile reads a little behind the prefetcher. Several fetch the next panel between them.
        bool streams = tiles == 1 && !used_.way(job.rows).decode;
        Prefetcher ahead = {panel + (streams ? PREFETCH_BYTES : most(PREFETCH_BYTES, bytes)),
                            ceil_div(stored_.block_bytes, stored_.prefetches * tiles)};
        Panel ready = make_ready(panel, job.rows);
        if (&used_ != &stored_) ahead.stride = 0;
        long output = panel_index * run_.panel_outputs();
        y += run_.first_output + output;
        for (long top = job.first, end = top + job.rows; top < end; top += tile) {
            Wide results[MOST_ROWS];
            long rows = least(tile, end - top);
            ready.multiply(results, rows, prepared_ + top * row_bytes_, ready.data, ready.blocks, ahead);
            for (long r = 0; deltas && r < rows; r++)
                if (deltas[top + r]) add_delta(results[r], deltas[top + r], output);
            for (long r = 0; r < rows; r++, y += y_stride)
                finish_row(y, results[r], run_.finish, limit, run_.outputs - output);
        }
    }

private:
    struct Panel {
        const void* data;
        long blocks;
        TileProduct* multiply;
    };

    long tile_rows(long rows) const { return used_.way(rows).tile_rows; }

    // A delta has all of a weight's gates, and then all their ups.
    INLINE void add_delta(Wide& results, const float* delta, long output) const {
        delta += run_.first_output + output + (run_.finish == TIMES ? weight_.outputs : 0);
        long left = run_.outputs - output;
        results[0] += load_up_to(delta, left);
        if (run_.finish == SWIGLU) results[1] += load_up_to(delta + weight_.outputs, left);
        else results[1] += load_up_to(delta + LANES, left - LANES);
    }

    // Gives a panel as it is stored, or decoded or widened in this thread's scratch memory.
    Panel make_ready(const char* panel, long rows) const {
        if (&used_ != &stored_) {
            long inputs = blocks_ * stored_.block;
            Wide* wide = scratch<Wide>(pool::LOCAL, inputs + FLOAT32.block);
            stored_.widen(wide, panel, blocks_);
            memset(wide + inputs, 0, FLOAT32.block * sizeof(Wide));
            return {wide, FLOAT32.blocks(weight_.inputs), FLOAT32.direct.multiply};
        }
        const Way& way = stored_.way(rows);
        if (!way.decode) return {panel, blocks_, way.multiply};
        long groups = stored_.groups(weight_.inputs);
        char* decoded = scratch<char>(pool::LOCAL, groups * way.decoded_group_bytes);
        way.decode(decoded, panel, blocks_);
        return {decoded, groups, way.multiply};
    }

    const Weight& weight_;
    const Run& run_;
    const Layout &stored_, &used_;
    long blocks_, row_bytes_;
    long shared_rows_;  // in a job, at most, for every thread to get several of its panels
    char* prepared_;
};

// y[i] = row(i) times matrix m, for every i in [starts[m], starts[m + 1]). `deltas` may be null. `limit` is SwiGLU's.
// With `side_by_side`, all matrices have as many rows, and row j of `y` has the j-th result of each.
template <class Row>
void multiply(float* y, const Row& row, const int* starts, long matrices, const Weight& weight,
              const float* const* deltas, float limit = INFINITY, bool side_by_side = false) {
    long rows = starts[matrices], y_stride = (side_by_side ? matrices : 1) * weight.outputs;
    for (const Run* run = weight.runs; run < weight.runs + weight.count; run++) {
        Product product(weight, *run, rows);
        Job *jobs = scratch<Job>(pool::TASKS, rows), *end = jobs;
        for (long m = 0; m < matrices; m++) end = product.add_jobs(end, m, starts[m], starts[m + 1] - starts[m]);
        long count = end - jobs, panels = run->panels();
        parallel_rows(rows, [&](long i) {
            const Job* job = jobs;
            for (long n = count; n > 1; n -= n / 2)
                if (job[n / 2].first <= i) job += n / 2;
            product.prepare(*job, i, row(i));
        });
        parallel<PANELS_AT_ONCE>(count * panels, [&](long task) {
            const Job& job = jobs[task / panels];
            long place = side_by_side ? (job.first - starts[job.matrix]) * matrices + job.matrix : job.first;
            product.multiply(job, task % panels, y + place * weight.outputs, y_stride, deltas, limit);
        });
    }
}

// Adds each row's delta before the activation, if there is a `table`. The last arguments are those of `Deltas`.
void adapted_matmul(float* y, const float* x, long x_stride, long rows, const Weight* weight, float limit,
                    const long* table, long table_stride, const int32_t* places, bool is_bf16, long outputs) {
    int starts[] = {0, int(rows)};
    auto row = [=](long i) { return x + i * x_stride; };
    auto token = [](long i) { return i; };
    Deltas deltas = {table, table_stride, places, is_bf16, outputs};
    auto by_row = table ? deltas_for(deltas, row, token, starts, 1, weight->inputs) : nullptr;
    multiply(y, row, starts, 1, *weight, by_row, limit);
}

void matmul(float* y, const float* x, long x_stride, long rows, const Weight* weight, float limit) {
    adapted_matmul(y, x, x_stride, rows, weight, limit, nullptr, 0, nullptr, false, 0);
}

// Multiplies each head's columns by its own matrix. The last arguments are those of `Deltas`, and `table` may be null.
void matmul_by_head(float* y, const float* x, long x_stride, long tokens, long heads, const Weight* weight,
                    const long* table, long table_stride, const int32_t* places, bool is_bf16) {
    int* starts = scratch<int>(pool::ROUTES, heads + 1);
    for (long head = 0; head <= heads; head++) starts[head] = head * tokens;
    auto row = [=](long i) { return x + i % tokens * x_stride + i / tokens * weight->inputs; };
    auto token = [=](long i) { return i % tokens; };
    Deltas deltas = {table, table_stride, places, is_bf16, weight->outputs};
    auto own = table ? deltas_for(deltas, row, token, starts, heads, weight->inputs) : nullptr;
    multiply(y, row, starts, heads, *weight, own, INFINITY, true);
}

}  // namespace

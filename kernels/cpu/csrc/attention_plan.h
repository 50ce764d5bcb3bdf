// Divides a step's attention into tasks, which are the same for each KV head.
//
// Threads share a long row by blocks of queries, and a row of one block by splits of its keys. Where such rows
// have a split in the same pages, as under a shared prefix, one task reads it for them all.
#pragma once
#include <stdlib.h>

#include "attention_tiles.h"

namespace {

// The most queries that share one reading of the keys. Only a prompt's have a long block, and only if there are enough
// for every thread. Its scratch memory takes a second-level cache of 1 MiB, which CPUs with BF16 have.
constexpr long SHORT_BLOCK = 48, LONG_BLOCK = __is_same(Operand<bf16>, bf16) ? 3 * SHORT_BLOCK : SHORT_BLOCK;
constexpr long ALL_SPLITS = -1;

struct AttendingRow;

struct Token {
    int32_t index, position;  // in the batch, and in its sequence
    const AttendingRow* row;
};

struct AttendingRow {
    long start, past, count;  // its first token's index and position, and its number of tokens
    const int32_t* pages;
    long past_pages;  // that are full before its first token
    long splits;      // 0 if it goes by blocks
    const Token* tokens;
    long* places;  // for each split, that of its first query among the partial results
    long shared;   // splits that it has in common with the row before it
};

class AttentionPlan {
public:
    struct Task {
        const Token* tokens;
        const int32_t* pages;
        long first, queries, split, place;
    };

    Task* tasks;
    Token* tokens;  // those of rows that go by splits come first
    long count = 0, partials = 0, split_tokens = 0;

    AttentionPlan(long batch_rows, const int32_t* starts, const int32_t* lengths, const int32_t* page_ids,
                  const int32_t* page_starts, long limit, long block_size, long group, long kv_heads)
        : group_(group), rows_(scratch<AttendingRow>(pool::ROWS, batch_rows)), end_(rows_) {
        long splits = 0, all_tokens = 0;
        for (long i = 0; i < batch_rows; i++) {
            long past = lengths[i] - (starts[i + 1] - starts[i]), length = least<long>(lengths[i], limit);
            long own = length - past;
            if (own <= 0) continue;
            all_tokens += own;
            *end_ = {starts[i], past, own, page_ids + page_starts[i], past / block_size};
            if (own * group <= SHORT_BLOCK && length > SPLIT) {
                splits += end_->splits = ceil_div(length, SPLIT);
                split_tokens += own;
            }
            end_++;
        }
        if (end_ > rows_) qsort(rows_, end_ - rows_, sizeof *rows_, by_pages);

        long block_queries = (all_tokens - split_tokens) * group;
        long block = most(piece_of(kv_heads * block_queries, 8, SHORT_BLOCK, 2),
                          piece_of(kv_heads * block_queries, 8, LONG_BLOCK, 4));
        tasks = scratch<Task>(pool::TASKS, splits + block_queries / block + batch_rows);
        tokens = scratch<Token>(pool::TOKENS, all_tokens);
        describe_rows(scratch<long>(pool::PLACES, splits), block_size);
        for (AttendingRow* row = rows_; row < end_; row++) row->splits ? add_splits(row) : add_blocks(*row, block);
    }

private:
    static constexpr long UNPLACED = -1;

    // Brings rows with a common prefix together.
    static int by_pages(const void* first, const void* second) {
        const auto &a = *(const AttendingRow*)first, &b = *(const AttendingRow*)second;
        if (!a.splits != !b.splits) return a.splits ? -1 : 1;
        int order = memcmp(a.pages, b.pages, 4 * least(a.past_pages, b.past_pages));
        return order ? order : a.past_pages - b.past_pages;
    }

    void describe_rows(long* places, long block_size) {
        Token* token = tokens;
        for (AttendingRow* row = rows_; row < end_; row++) {
            row->tokens = token, row->places = places;
            for (long i = 0; i < row->count; i++) *token++ = {int32_t(row->start + i), int32_t(row->past + i), row};
            for (long i = 0; i < row->splits; i++) *places++ = UNPLACED;
            if (row == rows_ || !row->splits) continue;
            long common = 0, pages = least(row->past_pages, row[-1].past_pages);
            while (common < pages && row->pages[common] == row[-1].pages[common]) common++;
            row->shared = common * block_size / SPLIT;
        }
    }

    // Adds the splits that no earlier row has taken along, and takes along as many later rows as fit.
    void add_splits(AttendingRow* row) {
        for (long split = 0; split < row->splits; split++) {
            if (row->places[split] != UNPLACED) continue;
            Task& task = tasks[count++] = {.tokens = row->tokens, .split = split, .place = partials};
            AttendingRow* next = row;
            do {
                next->places[split] = partials + task.queries;
                task.queries += next->count * group_;
                task.pages = next->pages;
            } while (++next < end_ && next->shared > split && task.queries + next->count * group_ <= SHORT_BLOCK);
            partials += task.queries;
        }
    }

    void add_blocks(const AttendingRow& row, long block) {
        for (long first = 0, queries = row.count * group_; first < queries; first += block)
            tasks[count++] = {row.tokens, row.pages, first, least(block, queries - first), ALL_SPLITS};
    }

    long group_;
    AttendingRow *rows_, *end_;
};

}  // namespace

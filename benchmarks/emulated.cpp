// Runs one build of the kernels for check_emulated.py. A call comes with the memory that it uses, which
// is mapped here at the caller's addresses, and goes back when the kernel is done.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <set>
#include <vector>

#include "ops.h"
#include "pool.h"

namespace {

void take(void* to, long bytes) {
    if (long(fread(to, 1, bytes, stdin)) != bytes) exit(0);
}

std::vector<Word> take_words() {
    Word count;
    take(&count, sizeof count);
    std::vector<Word> words(count.integer);
    take(words.data(), words.size() * sizeof(Word));
    return words;
}

void map(long start, long bytes) {
    static std::set<long> mapped;
    for (long size = getpagesize(), page = start / size * size; page < start + bytes; page += size) {
        if (!mapped.insert(page).second) continue;
        if (mmap((void*)page, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != (void*)page) abort();
    }
}

}  // namespace

int main() {
    pool::resize(2);
    pool::FlushDenormals flush;
    printf("%d", portable.lanes);
    for (const Op* op = portable.ops; op->name; op++) printf(" %s:%s", op->name, op->signature);
    printf("\n");
    for (;;) {
        fflush(stdout);
        std::vector<Word> call = take_words(), regions = take_words();
        for (size_t i = 0; i < regions.size(); i += 2) {
            map(regions[i].integer, regions[i + 1].integer);
            take((void*)regions[i].integer, regions[i + 1].integer);
        }
        portable.ops[call[0].integer].call(call.data() + 1);
        for (size_t i = 0; i < regions.size(); i += 2)
            fwrite((void*)regions[i].integer, 1, regions[i + 1].integer, stdout);
    }
}

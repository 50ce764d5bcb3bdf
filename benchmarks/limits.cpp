// Measures this machine's limits with N threads: bytes read, and bf16 and int8 operations, a second.
// Where the CPU has no instruction for a type, the figure is for the one that stands in.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#if defined(__AVX512F__)
constexpr int BYTES = 64;
#elif defined(__AVX2__)
constexpr int BYTES = 32;
#else
constexpr int BYTES = 16;
#endif
typedef float Vector __attribute__((vector_size(BYTES)));
constexpr long ROUNDS = 20'000'000, CHAINS = 14;
int threads;
volatile float sink;

template <class Work>
double best_seconds(Work work) {
    double best = 1e9;
    for (int attempt = 0; attempt < 7; attempt++) {
        auto start = std::chrono::steady_clock::now();
        std::vector<std::thread> pool;
        for (int t = 0; t < threads; t++) pool.emplace_back(work, t);
        for (auto& thread : pool) thread.join();
        best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    return best;
}

template <class Step>
double operations(int per_lane, Step step) {
    return threads * ROUNDS * CHAINS * (BYTES / 4) * per_lane / best_seconds([=](int) {
               Vector sums[CHAINS], x = Vector{} + sink;
#pragma GCC unroll 16
               for (int c = 0; c < CHAINS; c++) sums[c] = x + sink;
               for (long i = 0; i < ROUNDS; i++)
#pragma GCC unroll 16
                   for (int c = 0; c < CHAINS; c++) step(sums[c], x);
#pragma GCC unroll 16
               for (int c = 0; c < CHAINS; c++) sink = sums[c][0];
           });
}

// The best over one to eight streams a thread, since CPUs differ in how many they need.
double bandwidth() {
    long count = (2L << 30) / BYTES / threads / 8 * 8;
    auto data = (Vector*)mmap(nullptr, threads * count * BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
#ifdef MADV_HUGEPAGE
    madvise(data, threads * count * BYTES, MADV_HUGEPAGE);
#endif
    memset(data, 0, threads * count * BYTES);
    double best = 1e9;
    for (long streams : {1, 2, 4, 8})
        best = std::min(best, best_seconds([=](int t) {
                            Vector sums[8] = {};
                            long length = count / streams - 72;  // not a power of two apart
                            for (long i = 0; i < length; i += 8 / streams)
#pragma GCC unroll 8
                                for (long j = 0; j < 8; j++) {
                                    const Vector* at = data + t * count + (j & (streams - 1)) * length + i +
                                                       (j >> __builtin_ctz(streams));
                                    __builtin_prefetch((const char*)at + 2048);
                                    sums[j] += *at;
                                }
                            for (auto sum : sums) sink = sum[0];
                        }));
    return threads * count * BYTES / best;
}

int main(int, char** arguments) {
    threads = atoi(arguments[1]);
    double bf16 = operations(2, [](Vector& sum, Vector x) { sum = sum * x + x; }), int8 = 2 * bf16;
#ifdef __AVX512BF16__
    bf16 = operations(4, [](Vector& sum, Vector x) { asm volatile("vdpbf16ps %1, %1, %0" : "+v"(sum) : "v"(x)); });
#endif
#ifdef __AVX512VNNI__
    int8 = operations(8, [](Vector& sum, Vector x) { asm volatile("vpdpbusd %1, %1, %0" : "+v"(sum) : "v"(x)); });
#endif
    printf("{\"bytes\": %g, \"bf16\": %g, \"int8\": %g}\n", bandwidth(), bf16, int8);
}

// The most that this machine can do, on so many threads: fp32 and int8 operations, and bytes read, a second.
// It shares no code with the engine. Build it with -O2 -march=native -fopenmp.
#include <immintrin.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#if defined(__AVX512VNNI__)
#define BYTES 64
#define DOT "vpdpbusd %2, %2, %0"
#else
#define BYTES 32
#define DOT "vpmaddubsw %2, %2, %1; vpmaddwd %2, %1, %1; vpaddd %1, %0, %0"
#endif
#define SUMS 12
#define TURNS 10000000L
#define STREAMS 4

typedef long vector __attribute__((vector_size(BYTES)));

#define REPEAT(instruction) \
    vector sums[SUMS] = {0}, zero = {0}, spare; \
    for (long turn = 0; turn < TURNS; turn++) \
        _Pragma("GCC unroll 12") for (int sum = 0; sum < SUMS; sum++) \
            __asm__ volatile(instruction : "+x"(sums[sum]), "=&x"(spare) : "x"(zero));

static vector *memory;
static long vectors;

static double fp32(void) {
    REPEAT("vfmadd231ps %2, %2, %0")
    return 2.0 * TURNS * SUMS * BYTES / 4;
}

static double int8(void) {
    REPEAT(DOT)
    return 2.0 * TURNS * SUMS * BYTES;
}

static double reading(void) {
    long each = vectors / omp_get_num_threads() / STREAMS;
    const vector *own = memory + omp_get_thread_num() * STREAMS * each;
    vector total = {0};
    for (long at = 0; at < each; at++)
        for (int stream = 0; stream < STREAMS; stream++) total ^= own[stream * each + at];
    __asm__ volatile("" : : "x"(total));
    return (double)STREAMS * each * BYTES;
}

static double best_rate(double work(void), int threads) {
    double best = 0;
    for (int attempt = 0; attempt < 5; attempt++) {
        double done = 0, began = omp_get_wtime();
#pragma omp parallel num_threads(threads) reduction(+ : done)
        done += work();
        double rate = done / (omp_get_wtime() - began);
        best = rate > best ? rate : best;
    }
    return best;
}

int main(int count, char **arguments) {
    int threads = count > 1 ? atoi(arguments[1]) : 1;
    size_t bytes = 512 << 20;
    memory = aligned_alloc(2 << 20, bytes), vectors = bytes / BYTES;
    madvise(memory, bytes, MADV_HUGEPAGE);
    memset(memory, 1, bytes);
    printf("%g %g %g\n", best_rate(fp32, threads), best_rate(int8, threads), best_rate(reading, threads));
}

// A pool that shares its cores with Triton, the gateway, and whatever else runs.
//
// Each thread begins on its own run of the tasks, so that it reads memory in order, and then takes from
// the others' runs. A job waits for tasks and never for threads, so one that has no core is not missed.
#define _GNU_SOURCE
#include "threads.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

// Most waits within a step are shorter than this, and waking a thread takes about as long.
#define SPIN_NS 60000

// A number that threads wait on.
struct signal {
    _Alignas(64) atomic_uint value;
    atomic_uint sleepers;
};

struct member {
    // Its run's end in the high half and its next task in the low, so that a claim checks itself even
    // when it is made by a thread that slept through several jobs.
    _Alignas(64) _Atomic uint64_t run;
    struct threads *pool;
    pthread_t thread;
};

struct threads {
    struct signal jobs_begun, tasks_left;
    task_function *function;
    const void *job;
    atomic_bool stopping;
    int count;
    struct member members[];
};

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

// Sleeping frees this core for a thread of ours that lost its own in the middle of a task.
static void wait_for_change(struct signal *signal, unsigned value) {
    for (int64_t until = now_ns() + SPIN_NS; now_ns() < until;) {
        if (signal->value != value) return;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#endif
    }
    signal->sleepers++;
    while (signal->value == value) syscall(SYS_futex, &signal->value, FUTEX_WAIT_PRIVATE, value, NULL, NULL, 0);
    signal->sleepers--;
}

static void wake(struct signal *signal) {
    if (signal->sleepers) syscall(SYS_futex, &signal->value, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

static bool has_task(uint64_t run) { return (uint32_t)run < run >> 32; }

static void take_tasks(struct threads *pool, int thread) {
    unsigned done = 0;
    for (int turn = 0; turn < pool->count; turn++) {
        _Atomic uint64_t *run = &pool->members[(thread + turn) % pool->count].run;
        for (uint64_t claim; has_task(*run) && has_task(claim = (*run)++); done++)
            pool->function(pool->job, (int)(uint32_t)claim, thread);
    }
    if (done && (pool->tasks_left.value -= done) == 0) wake(&pool->tasks_left);
}

static void *help(void *argument) {
    struct member *member = argument;
    struct threads *pool = member->pool;
    for (unsigned seen = 0;;) {
        wait_for_change(&pool->jobs_begun, seen);
        seen = pool->jobs_begun.value;
        if (pool->stopping) return NULL;
        take_tasks(pool, (int)(member - pool->members));
    }
}

void run_tasks(struct threads *pool, task_function *function, const void *job, int tasks) {
    if (tasks <= 1 || pool->count == 1) {
        for (int index = 0; index < tasks; index++) function(job, index, 0);
        return;
    }
    pool->function = function, pool->job = job;
    pool->tasks_left.value = tasks;
    for (uint64_t member = 0, count = pool->count; member < count; member++)
        pool->members[member].run = (member + 1) * tasks / count << 32 | member * tasks / count;
    pool->jobs_begun.value++;
    wake(&pool->jobs_begun);
    take_tasks(pool, 0);
    for (unsigned left; (left = pool->tasks_left.value);) wait_for_change(&pool->tasks_left, left);
}

struct threads *start_threads(int count) {
    size_t bytes = sizeof(struct threads) + count * sizeof(struct member);
    struct threads *pool = aligned_alloc(_Alignof(struct threads), bytes);
    if (!pool) return NULL;
    memset(pool, 0, bytes);
    for (pool->count = 1; pool->count < count; pool->count++) {
        struct member *member = &pool->members[pool->count];
        member->pool = pool;
        if (pthread_create(&member->thread, NULL, help, member)) {
            stop_threads(pool);
            return NULL;
        }
    }
    return pool;
}

void stop_threads(struct threads *pool) {
    pool->stopping = true;
    pool->jobs_begun.value++;
    wake(&pool->jobs_begun);
    for (int member = 1; member < pool->count; member++) pthread_join(pool->members[member].thread, NULL);
    free(pool);
}

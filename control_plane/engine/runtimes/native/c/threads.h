#pragma once

struct threads;
typedef void task_function(const void *job, int index, int thread);

// The caller is one of the `count`. Returns NULL if the others cannot be started.
struct threads *start_threads(int count);
void stop_threads(struct threads *);
// Runs every index below `tasks`, and returns when all are done.
void run_tasks(struct threads *, task_function *, const void *job, int tasks);

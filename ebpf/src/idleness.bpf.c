/* Counts the threads of one process tree that are not waiting, and signals when none is left. */

#include "kernel.h"

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct task_struct { u32 __state; };
#pragma clang attribute pop

/* A thread that waits for a disk or for its tracer is in neither state, and so counts as busy. */
enum { TASK_INTERRUPTIBLE = 1, TASK_DEAD = 0x80 };

/* The loader writes both of these as two numbers. */
struct thread { u32 tree, waits; };
struct tally { u32 tree, busy; };

struct {
    NUMBER(type, MAP_TASK_STORAGE);
    NUMBER(map_flags, NO_PREALLOC);
    int *key;
    struct thread *value;
} threads SEC(".maps");

struct {
    NUMBER(type, MAP_ARRAY);
    NUMBER(max_entries, 1);
    u32 *key;
    struct tally *value;
} current SEC(".maps");

struct {
    NUMBER(type, MAP_RINGBUF);
    NUMBER(max_entries, 4096);
} bell SEC(".maps");

/* The tally that a thread counts in. The last tree's threads may still be dying. */
INLINE struct tally *tally_of(struct thread *thread) {
    u32 first = 0;
    struct tally *tally = thread ? map_lookup_elem(&current, &first) : 0;
    return tally && tally->tree == thread->tree ? tally : 0;
}

SEC("tp_btf/sched_process_fork") int sched_process_fork(u64 *args) {
    struct tally *tally = tally_of(task_storage_get(&threads, (void *)args[0], 0, 0));
    if (!tally)
        return 0;
    struct thread child = {tally->tree, 0};
    if (task_storage_get(&threads, (void *)args[1], &child, STORAGE_CREATE))
        __sync_fetch_and_add(&tally->busy, 1);
    return 0;
}

/* The run queue's lock orders this and the switch for any one thread, which it does not for sched_waking. */
SEC("tp_btf/sched_wakeup") int sched_wakeup(u64 *args) {
    struct thread *thread = task_storage_get(&threads, (void *)args[0], 0, 0);
    struct tally *tally = tally_of(thread);
    if (tally && thread->waits) {
        thread->waits = 0;
        __sync_fetch_and_add(&tally->busy, 1);
    }
    return 0;
}

SEC("tp_btf/sched_switch") int sched_switch(u64 *args) {
    struct task_struct *leaving = (void *)args[1];
    _Bool preempted = args[0];
    if (preempted || !(leaving->__state & (TASK_INTERRUPTIBLE | TASK_DEAD)))
        return 0;
    struct thread *thread = task_storage_get(&threads, leaving, 0, 0);
    struct tally *tally = tally_of(thread);
    if (!tally || thread->waits)
        return 0;
    thread->waits = 1;
    /* A full ring has rung already. */
    void *ring = __sync_fetch_and_add(&tally->busy, -1) == 1 ? ringbuf_reserve(&bell, 8, 0) : 0;
    if (ring)
        ringbuf_submit(ring, 0);
    return 0;
}

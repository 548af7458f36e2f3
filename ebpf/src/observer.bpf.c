/* The kernel side of the observer. It needs no kernel headers: the loader finds each field below by name. */

#include "kernel.h"

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct ns_common { u32 inum; };
struct pid_namespace { struct ns_common ns; };
struct upid { int nr; struct pid_namespace *ns; };
struct pid { u32 level; struct upid numbers[1]; };
typedef struct { int counter; } atomic_t;
typedef struct { unsigned long sig[1]; } sigset_t;
struct signal_struct { atomic_t live; };
struct task_struct {
    int pid, tgid, exit_code;
    struct task_struct *group_leader;
    struct pid *thread_pid;
    struct signal_struct *signal;
    sigset_t blocked;
};
struct sigaction { void *sa_handler; };
struct k_sigaction { struct sigaction sa; };
#pragma clang attribute pop

/* These layouts are part of the kernel's interface to programs. */
struct siginfo { int signal, error, code; u64 address; };
struct registers { u64 words[21]; };

static long (*const probe_read_kernel)(void *to, u32 len, const void *from) = (void *)113;
static struct task_struct *(*const get_current_task_btf)(void) = (void *)158;
static void *(*const task_pt_regs)(struct task_struct *) = (void *)175;

enum { MAX_PID_NAMESPACE_DEPTH = 32 };

/* The tree that a thread belongs to. The kernel frees an entry with its thread, so ids can be reused. */
struct {
    NUMBER(type, MAP_TASK_STORAGE);
    NUMBER(map_flags, NO_PREALLOC);
    int *key;
    u32 *value;
} trees SEC(".maps");

struct {
    NUMBER(type, MAP_RINGBUF);
    NUMBER(max_entries, 1 << 18);
} events SEC(".maps");

struct {
    NUMBER(type, MAP_ARRAY);
    NUMBER(map_flags, MMAPABLE);
    NUMBER(max_entries, 1);
    u32 *key;
    u64 *value;
} dropped SEC(".maps");

/* Set by the loader. */
const volatile u64 fault_signals, ignored_handlers_start, ignored_handlers_len, pid_namespace;

/* `Record` in event.rs mirrors this. */
enum kind { FORK, EXEC, FAULT, EXIT };
struct record {
    u32 kind, tree, process, thread;
    /* FAULT: the signal, and whether it has a handler. EXIT: the status, and whether no thread is left. */
    u32 number, flag;
    /* FAULT: the address. EXIT: the blocked signals. */
    u64 word;
    struct registers registers;
};

#define READ(field) ({ typeof(field) value; probe_read_kernel(&value, sizeof value, &(field)); value; })

/* The id by which the loader knows a thread, since the loader may be in a container itself. */
INLINE u32 id_of(struct task_struct *task) {
    struct pid *pid = task->thread_pid;
    u32 deepest = pid->level;
    for (u32 level = 0; level <= deepest && level <= MAX_PID_NAMESPACE_DEPTH; level++) {
        struct upid *id = (void *)pid->numbers + level * sizeof(struct upid);
        struct pid_namespace *namespace = READ(id->ns);
        if (READ(namespace->ns.inum) == pid_namespace)
            return READ(id->nr);
    }
    return 0;
}

INLINE void count_drop(void) {
    u32 first = 0;
    u64 *count = map_lookup_elem(&dropped, &first);
    if (count)
        __sync_fetch_and_add(count, 1);
}

INLINE void report(struct task_struct *task, enum kind kind, u32 number, u32 flag, u64 word) {
    u32 *tree = task_storage_get(&trees, task, 0, 0);
    if (!tree)
        return;
    struct record *record = ringbuf_reserve(&events, sizeof *record, 0);
    if (!record)
        return count_drop();
    record->kind = kind;
    record->tree = *tree;
    record->process = id_of(task->group_leader);
    record->thread = id_of(task);
    record->number = number;
    record->flag = flag;
    record->word = word;
    probe_read_kernel(&record->registers, sizeof record->registers, task_pt_regs(task));
    /* The reader looks once after each run and never sleeps on the ring. */
    ringbuf_submit(record, NO_WAKEUP);
}

SEC("tp_btf/sched_process_fork") int sched_process_fork(u64 *args) {
    struct task_struct *parent = (void *)args[0], *child = (void *)args[1];
    u32 *inherited = task_storage_get(&trees, parent, 0, 0);
    if (!inherited)
        return 0;
    u32 tree = *inherited;
    if (!task_storage_get(&trees, child, &tree, STORAGE_CREATE))
        count_drop();
    else if (child->pid == child->tgid)
        report(child, FORK, 0, 0, 0);
    return 0;
}

SEC("tp_btf/sched_process_exec") int sched_process_exec(u64 *args) {
    report((void *)args[0], EXEC, 0, 0, 0);
    return 0;
}

SEC("tp_btf/sched_process_exit") int sched_process_exit(u64 *args) {
    struct task_struct *task = (void *)args[0];
    report(task, EXIT, task->exit_code, task->signal->live.counter == 0, task->blocked.sig[0]);
    return 0;
}

/* Under Intel PT each system call of the target is a signal, so the cheapest tests come first. */
SEC("tp_btf/signal_deliver") int signal_deliver(u64 *args) {
    u32 signal = args[0];
    u64 handler = (u64)((struct k_sigaction *)args[2])->sa.sa_handler;
    if (handler - ignored_handlers_start < ignored_handlers_len || !(fault_signals >> ((signal - 1) & 63) & 1))
        return 0;
    struct siginfo info;
    probe_read_kernel(&info, sizeof info, (void *)args[1]);
    /* Only a signal that an instruction has raised has an address. Handler 1 ignores it. */
    if (handler != 1)
        report(get_current_task_btf(), FAULT, signal, handler != 0, info.code > 0 ? info.address : 0);
    return 0;
}

/* The parts of the kernel's interface to BPF that both objects use. */

typedef unsigned int u32;
typedef unsigned long long u64;

#define SEC(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))

struct task_struct;

static void *(*const map_lookup_elem)(void *map, const void *key) = (void *)1;
static void *(*const ringbuf_reserve)(void *ring, u64 len, u64 flags) = (void *)131;
static void (*const ringbuf_submit)(void *record, u64 flags) = (void *)132;
static void *(*const task_storage_get)(void *map, struct task_struct *, void *initial, u64 flags) = (void *)156;

enum { MAP_ARRAY = 2, MAP_RINGBUF = 27, MAP_TASK_STORAGE = 29 };
enum { NO_PREALLOC = 1, MMAPABLE = 1 << 10, STORAGE_CREATE = 1, NO_WAKEUP = 1 };
#define NUMBER(name, value) int (*name)[value]

/* The kernel lets only programs with a GPL-compatible licence read its structures. */
char terms[] SEC("license") = "Dual MIT/GPL";

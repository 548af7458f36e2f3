/* Aborts if any state survives from an earlier run, after naming it on stderr.
 *
 * Every run checks all the states in the table below, then dirties those whose numbers are bytes of the
 * input, and exits with how many those were. $FRESH_FOLDER names a folder with the files "changed" and
 * "deleted". `fresh --list` prints the table. With $FRESH_TWICE set the run is repeated in the same
 * process, which shows that the checks can fail. */
#include "sample.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/utsname.h>
#include <time.h>
#include <xmmintrin.h>

#define PAGE 4096
#define MARK 0x7472696474726964
#define FREE_ADDRESS ((void *)0x123456789000)
#define HIGH_FD 77
#define BLOCK_SIZE 1000

static volatile int initialised = 1, zeroed;
static __thread volatile int per_thread = 1;
static char read_into[2 * PAGE];

/* As `prepare` leaves them. */
static char *block, *next_block, *program_break, *stack_top;
static char *written, *unmapped, *protected, *unprotected, *discarded, *replaced, *moved, *shared, *wiped;
static int closed_fd, replaced_fd, seeking_fd, flagged_fd, pipe_fds[2], lowest_fd, host_folder, nameless[3];
static int locked[3], unlocked, signal_fd;
static char folder[PATH_MAX], start_folder[PATH_MAX], moved_input[PATH_MAX], *input_path, *own_name;
static struct rlimit file_limit;
static timer_t timer;

static char *page(int protection, int sharing) {
    char *start = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
    CHECK(start != MAP_FAILED);
    *start = 1;
    CHECK(mprotect(start, PAGE, protection) == 0);
    return start;
}
static bool is_mapped(void *start) { return msync(start, PAGE, MS_ASYNC) == 0; }
static bool is_intact(char *start) { return is_mapped(start) && *start == 1; }
static bool is_writable(char *start) { return syscall(SYS_uname, start + 8) == 0; }
static bool map_at(void *start) {
    return mmap(start, PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == start;
}

/* Returns what lay `depth` bytes down the stack, and leaves `value` there. */
static OPAQUE uint64_t swap_on_stack(size_t depth, uint64_t value) {
    void *room = __builtin_alloca(depth + PAGE);
    __asm__ volatile("xchg %0, (%1)" : "+r"(value) : "r"(stack_top - depth), "r"(room) : "memory");
    return value;
}

static bool next_block_is_free(void) {
    char *volatile found = malloc(BLOCK_SIZE);
    bool same = found == next_block;
    free(found);
    return same;
}
static bool grow_break(void) {
    volatile char *grown = sbrk(16 * PAGE);
    return grown != (void *)-1 && grown[PAGE]++ == 0;
}
static char *current_break(void) { return (char *)syscall(SYS_brk, 0); }

static int lowest_free_fd(void) {
    int fd = dup(STDERR_FILENO);
    close(fd);
    return fd;
}
static bool is_regular(int fd) {
    struct stat status;
    return fstat(fd, &status) == 0 && S_ISREG(status.st_mode);
}

static void on_signal(int number) { (void)number; }
static bool is_default(int number) {
    struct sigaction action;
    return sigaction(number, NULL, &action) == 0 && action.sa_handler == SIG_DFL;
}
static bool block_signal(int number) {
    sigset_t set;
    return !sigemptyset(&set) && !sigaddset(&set, number) && !sigprocmask(SIG_BLOCK, &set, NULL);
}
static bool is_blocked(int number) {
    sigset_t set;
    return sigprocmask(SIG_BLOCK, NULL, &set) != 0 || sigismember(&set, number);
}
static bool is_pending(int number) {
    sigset_t set;
    return sigpending(&set) != 0 || sigismember(&set, number);
}

static unsigned short x87_control(void) {
    unsigned short word;
    __asm__ volatile("fnstcw %0" : "=m"(word));
    return word;
}
static bool set_x87_control(unsigned short word) {
    __asm__ volatile("fldcw %0" : : "m"(word));
    return true;
}

/* The path of `name` in the program's own folder. The last two results stay valid. */
static const char *own(const char *name) {
    static char paths[2][PATH_MAX + 32];
    static int turn;
    sprintf(paths[turn ^= 1], "%s/%s", folder, name);
    return paths[turn];
}
static bool exists(const char *path) { return access(path, F_OK) == 0; }
static bool put(int at, const char *path, int flags, uint64_t word) {
    int fd = openat(at, path, O_WRONLY | flags, 0600);
    return fd >= 0 && write(fd, &word, sizeof word) == sizeof word && close(fd) == 0;
}
static bool is_unmarked(int at, const char *path) {
    uint64_t word = 0;
    int fd = openat(at, path, O_RDONLY);
    return fd >= 0 && read(fd, &word, sizeof word) >= 0 && close(fd) == 0 && word != MARK;
}
static bool is_empty(int fd) { return pread(fd, &(char){0}, 1, 0) == 0; }
static bool can_flock(const char *name) {
    int fd = open(own(name), O_RDONLY);
    bool can = flock(fd, LOCK_EX | LOCK_NB) == 0;
    return close(fd) == 0 && can;
}
/* A lock of the open file meets the process's own, which `F_TEST` would report only if it were another's. */
static bool holds_lockf(int fd) {
    struct flock range = {.l_type = F_WRLCK, .l_whence = SEEK_CUR};
    return fcntl(fd, F_OFD_GETLK, &range) == 0 && range.l_type == F_WRLCK && lockf(fd, F_TEST, 0) == 0;
}
static bool is_mode_writable(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && status.st_mode & S_IWUSR;
}
/* A sandbox may refuse to let the host's files change, which is as good as undoing it. */
static bool or_refused(bool done) { return done || errno == EACCES || errno == EROFS || errno == EPERM; }

static union {
    stack_t stack;
    struct itimerval interval;
    struct itimerspec timer;
    struct rlimit limit;
    char text[PATH_MAX];
} got;

/* Name; true when fresh; dirties it and is true on success. */
#define STATES(X) \
    X(data, initialised == 1, ++initialised) \
    X(bss, zeroed == 0, ++zeroed) \
    X(thread_local, per_thread == 1, ++per_thread) \
    X(written_by_kernel, !read_into[PAGE], pread(seeking_fd, read_into + PAGE, 1, 0) == 1) \
    X(heap_content, *block == 1, ++*block) \
    X(heap_leak, next_block_is_free(), (block = memset(malloc(BLOCK_SIZE), 1, 1))) \
    X(brk_shrunk, current_break() >= program_break && program_break[-1] == 1, sbrk(-PAGE) != (void *)-1) \
    X(brk_grown, current_break() <= program_break && !is_writable(program_break + PAGE), grow_break()) \
    X(stack_near, swap_on_stack(48 << 10, 0) != MARK, (swap_on_stack(48 << 10, MARK), true)) \
    X(stack_grown, swap_on_stack(1 << 20, 0) != MARK, (swap_on_stack(1 << 20, MARK), true)) \
    X(mapping_written, *written == 1, ++*written) \
    X(mapping_shared, *shared == 1, ++*shared) \
    X(mapping_wiped_on_fork, *wiped == 1, ++*wiped) \
    X(mapping_new, !is_mapped(FREE_ADDRESS), map_at(FREE_ADDRESS)) \
    X(mapping_replaced, is_intact(replaced), map_at(replaced)) \
    X(mapping_discarded, *discarded == 1, !madvise(discarded, PAGE, MADV_DONTNEED)) \
    X(mapping_protected, is_writable(protected), !mprotect(protected, PAGE, PROT_READ)) \
    X(mapping_unprotected, *unprotected == 1 && !is_writable(unprotected), \
      !mprotect(unprotected, PAGE, PROT_READ | PROT_WRITE) && ++*unprotected) \
    X(mapping_moved, is_intact(moved), \
      mremap(moved, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, FREE_ADDRESS + PAGE) != MAP_FAILED) \
    X(mapping_unmapped, is_intact(unmapped), !munmap(unmapped, PAGE)) \
    X(fd_new, lowest_free_fd() == lowest_fd, open("/dev/null", O_RDONLY) >= 0) \
    X(fd_high, fcntl(HIGH_FD, F_GETFD) < 0, dup2(seeking_fd, HIGH_FD) == HIGH_FD) \
    X(fd_replaced, is_regular(replaced_fd), dup2(pipe_fds[0], replaced_fd) == replaced_fd) \
    X(fd_offset, lseek(seeking_fd, 0, SEEK_CUR) == 2, read(seeking_fd, got.text, 1) == 1) \
    X(fd_flags, fcntl(flagged_fd, F_GETFD) == 0, !fcntl(flagged_fd, F_SETFD, FD_CLOEXEC)) \
    X(fd_status, !(fcntl(flagged_fd, F_GETFL) & O_NONBLOCK), !fcntl(flagged_fd, F_SETFL, O_NONBLOCK)) \
    X(fd_closed, is_regular(closed_fd), !close(closed_fd)) \
    X(flock_taken, can_flock("unlocked"), !flock(unlocked, LOCK_EX)) \
    X(flock_released, !can_flock("flocked"), !flock(locked[0], LOCK_UN)) \
    X(lockf_released, holds_lockf(locked[1]), !lockf(locked[1], F_ULOCK, 0)) \
    X(last_of_many_locks, holds_lockf(locked[2]), !lockf(locked[2], F_ULOCK, 0)) \
    X(signalfd_pending, poll(&(struct pollfd){signal_fd, POLLIN, 0}, 1, 0) == 0, \
      !kill(getpid(), SIGURG) && poll(&(struct pollfd){signal_fd, POLLIN, 0}, 1, 0) == 1) \
    X(pipe_content, poll(&(struct pollfd){pipe_fds[0], POLLIN, 0}, 1, 0) == 0, write(pipe_fds[1], "", 1) == 1) \
    X(signal_handler, is_default(SIGUSR1), signal(SIGUSR1, on_signal) != SIG_ERR) \
    X(signal_fault_handler, is_default(SIGSEGV), signal(SIGSEGV, on_signal) != SIG_ERR) \
    X(signal_ignored, is_default(SIGPIPE), signal(SIGPIPE, SIG_IGN) != SIG_ERR) \
    X(signal_mask, !is_blocked(SIGHUP), block_signal(SIGHUP)) \
    X(signal_pending, !is_pending(SIGUSR2), !raise(SIGUSR2)) \
    X(signal_stack, !sigaltstack(NULL, &got.stack) && got.stack.ss_flags & SS_DISABLE, \
      !sigaltstack(&(stack_t){.ss_sp = malloc(1 << 16), .ss_size = 1 << 16}, NULL)) \
    X(alarm, !getitimer(ITIMER_REAL, &got.interval) && !got.interval.it_value.tv_sec, alarm(1000) == 0) \
    X(timer, !timer_gettime(timer, &got.timer) && !got.timer.it_value.tv_sec, \
      !timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_sec = 1000}, NULL)) \
    X(umask, umask(022) == 022, umask(077) == 022) \
    X(rlimit, !getrlimit(RLIMIT_NOFILE, &got.limit) && got.limit.rlim_cur == file_limit.rlim_cur, \
      !setrlimit(RLIMIT_NOFILE, &(struct rlimit){file_limit.rlim_cur - 1, file_limit.rlim_max})) \
    X(rlimit_hard, !getrlimit(RLIMIT_MSGQUEUE, &got.limit) && got.limit.rlim_max != 1, \
      !setrlimit(RLIMIT_MSGQUEUE, &(struct rlimit){1, 1})) \
    X(process_name, !prctl(PR_GET_NAME, got.text) && strcmp(got.text, "dirty"), !prctl(PR_SET_NAME, "dirty")) \
    X(mxcsr, (_mm_getcsr() & ~0x3f) == 0x1f80, (_mm_setcsr(0x7f80), true)) \
    X(x87, x87_control() == 0x37f, set_x87_control(0xf7f)) \
    X(environment, !getenv("FRESH_DIRTY"), !setenv("FRESH_DIRTY", "1", 1)) \
    X(arguments, *own_name != '?', (*own_name = '?')) \
    X(file_created, !exists(own("created")), put(AT_FDCWD, own("created"), O_CREAT, MARK)) \
    X(file_changed, is_unmarked(AT_FDCWD, own("changed")), put(AT_FDCWD, own("changed"), 0, MARK)) \
    X(file_mode, is_mode_writable(own("mode")), !chmod(own("mode"), 0400)) \
    X(file_deleted, exists(own("deleted")), !unlink(own("deleted"))) \
    X(file_renamed, exists(own("old")) && !exists(own("new")), !rename(own("old"), own("new"))) \
    X(file_unlinked, is_empty(nameless[0]), write(nameless[0], "x", 1) == 1) \
    X(file_temporary, is_empty(nameless[1]), write(nameless[1], "x", 1) == 1) \
    X(file_in_memory, is_empty(nameless[2]), ftruncate(nameless[2], 1) == 0) \
    X(folder_created, !exists(own("sub")), !mkdir(own("sub"), 0700) && !symlink("..", own("sub/link"))) \
    X(host_file_created, faccessat(host_folder, "created", F_OK, 0) != 0, \
      or_refused(put(host_folder, "created", O_CREAT, MARK))) \
    X(host_file_changed, is_unmarked(host_folder, "changed"), or_refused(put(host_folder, "changed", 0, MARK))) \
    X(host_file_deleted, is_unmarked(host_folder, "deleted"), or_refused(!unlinkat(host_folder, "deleted", 0))) \
    X(input_changed, !input_path || is_unmarked(AT_FDCWD, input_path), \
      !input_path || put(AT_FDCWD, input_path, 0, MARK)) \
    X(input_mode, !input_path || is_mode_writable(input_path), !input_path || !chmod(input_path, 0400)) \
    X(input_renamed, !exists(moved_input), !input_path || !rename(input_path, moved_input)) \
    X(input_deleted, !input_path || exists(input_path), !input_path || !unlink(input_path) || errno == ENOENT) \
    X(working_folder, getcwd(got.text, PATH_MAX) && !strcmp(got.text, start_folder), !chdir(folder))

#define FUNCTIONS(name, fresh, dirty) \
    static bool name##_is_fresh(void) { return fresh; } \
    static bool dirty_##name(void) { return dirty; }
STATES(FUNCTIONS)

#define ROW(name, fresh, dirty) {#name, name##_is_fresh, dirty_##name},
static const struct state {
    const char *name;
    bool (*is_fresh)(void), (*dirty)(void);
} states[] = {STATES(ROW)};
#define STATE_COUNT (sizeof states / sizeof *states)

static void prepare_files(void) {
    const char *temporary = getenv("TMPDIR"), *names[] = {"opened", "changed", "mode", "deleted", "old"};
    snprintf(folder, sizeof folder, "%s/fresh-XXXXXX", temporary ? temporary : "/tmp");
    CHECK(mkdtemp(folder) && getcwd(start_folder, sizeof start_folder));
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        CHECK(put(AT_FDCWD, own(names[i]), O_CREAT, 1));

    CHECK(getenv("FRESH_FOLDER") && (host_folder = open(getenv("FRESH_FOLDER"), O_DIRECTORY)) >= 0);
    int *fds[] = {&closed_fd, &replaced_fd, &seeking_fd, &flagged_fd};
    for (size_t i = 0; i < sizeof fds / sizeof *fds; i++)
        CHECK((*fds[i] = open(own("opened"), O_RDONLY)) >= 0);
    CHECK(lseek(seeking_fd, 2, SEEK_SET) == 2 && pipe(pipe_fds) == 0);
    CHECK((nameless[0] = open(own("unlinked"), O_RDWR | O_CREAT, 0600)) >= 0 && unlink(own("unlinked")) == 0);
    CHECK((nameless[1] = open(folder, O_RDWR | O_TMPFILE, 0600)) >= 0 && (nameless[2] = memfd_create("", 0)) >= 0);
    CHECK((unlocked = open(own("unlocked"), O_RDWR | O_CREAT, 0600)) >= 0);
    CHECK(flock(locked[0] = open(own("flocked"), O_RDWR | O_CREAT, 0600), LOCK_SH) == 0);
    CHECK(lockf(locked[1] = open(own("lockfed"), O_RDWR | O_CREAT, 0600), F_LOCK, 0) == 0);
    CHECK((locked[2] = open(own("ranges"), O_RDWR | O_CREAT, 0600)) >= 0);
    for (int range = 0; range < 100; range++)
        CHECK(lseek(locked[2], 2, SEEK_CUR) > 0 && lockf(locked[2], F_LOCK, 1) == 0);
    sigset_t urgent;
    CHECK(block_signal(SIGURG) && !sigemptyset(&urgent) && !sigaddset(&urgent, SIGURG));
    CHECK((signal_fd = signalfd(-1, &urgent, 0)) >= 0);
    lowest_fd = lowest_free_fd();
}

static void prepare(void) {
    stack_top = __builtin_frame_address(0);
    umask(022);
    prepare_files();
    CHECK(block_signal(SIGUSR2) && getrlimit(RLIMIT_NOFILE, &file_limit) == 0);
    CHECK(timer_create(CLOCK_MONOTONIC, NULL, &timer) == 0);

    char **pages[] = {&written, &unmapped, &protected, &discarded, &replaced, &moved, &wiped};
    for (size_t i = 0; i < sizeof pages / sizeof *pages; i++)
        *pages[i] = page(PROT_READ | PROT_WRITE, MAP_PRIVATE);
    CHECK(madvise(wiped, PAGE, MADV_WIPEONFORK) == 0);
    unprotected = page(PROT_READ, MAP_PRIVATE);
    shared = page(PROT_READ | PROT_WRITE, MAP_SHARED);

    block = memset(malloc(1), 1, 1);
    free(next_block = malloc(BLOCK_SIZE));
    program_break = (char *)sbrk(PAGE) + PAGE;
    program_break[-1] = 1;
}

static void check_all(void) {
    bool all_fresh = true;
    for (const struct state *state = states; state < states + STATE_COUNT; state++)
        if (!state->is_fresh()) {
            dprintf(STDERR_FILENO, "survived: %s\n", state->name);
            all_fresh = false;
        }
    if (!all_fresh)
        abort();
}

int main(int argc, char **argv) {
    if (argc > 1 && !strcmp(argv[1], "--list")) {
        for (size_t i = 0; i < STATE_COUNT; i++)
            puts(states[i].name);
        return 0;
    }
    own_name = argv[0];
    if ((input_path = argv[1]))
        snprintf(moved_input, sizeof moved_input, "%s.moved", input_path);
    prepare();

    struct input input = read_input(argc, argv);
    if (input_path)
        close(lowest_fd);
    check_all();
    int dirtied = 0;
    for (size_t i = 0; i < STATE_COUNT; i++)
        if (memchr(input.bytes, i, input.length)) {
            if (!states[i].dirty()) {
                perror(states[i].name);
                return 255;
            }
            dirtied++;
        }
    if (getenv("FRESH_TWICE"))
        check_all();
    return dirtied;
}

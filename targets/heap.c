/* The first byte picks a heap error, or a correct use of the heap that could be mistaken for one. */
#include "sample.h"

#include <dlfcn.h>
#include <errno.h>
#include <malloc.h>
#include <pthread.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <sys/wait.h>

static char *volatile block, *volatile early;
static volatile int sink;
static volatile size_t thirteen = 13;

static OPAQUE void make(size_t size) { block = malloc(size); sink = 1; }
static OPAQUE void unmake(void) { free(block); sink = 2; }

#define CASE(name, code) static OPAQUE void name(void) { code; sink = __LINE__; }
CASE(writes_one_past, make(13); block[thirteen] = 0; unmake())
CASE(reads_past, make(32); sink = block[32])
CASE(writes_before, make(13); block[12 - thirteen] = 0; unmake())
CASE(reads_before, make(13); sink = block[12 - thirteen]; unmake())
CASE(reads_freed, make(13); unmake(); sink = block[3])
CASE(writes_freed, make(100); unmake(); block[50] = 1)
CASE(frees_twice, make(13); unmake(); free(block))
CASE(frees_the_middle, make(64); memset(block, 0, 64); free(block + thirteen + 3))
CASE(copies_one_past_and_leaks, make(13); memset(block, 1, thirteen + 1))
CASE(overflows_early_block, early[thirteen] = 0)
CASE(uses_moved, make(13); sink = !realloc(block, 14); sink = block[0])

/* A pipe or a file that holds so many bytes. */
static int holding(size_t length, int is_file) {
    int ends[2];
    CHECK(is_file ? (ends[0] = ends[1] = memfd_create("", 0)) >= 0 : pipe(ends) == 0);
    CHECK(write(ends[1], (char[64]){0}, length) == (ssize_t)length);
    lseek(ends[0], 0, SEEK_SET);
    return ends[0];
}
CASE(sends_past, make(13); sink = write(STDOUT_FILENO, block, thirteen + 1))
CASE(sends_freed, make(13); unmake(); sink = writev(STDOUT_FILENO, (struct iovec[]){{"a", 1}, {block, 1}}, 2))
CASE(receives_past_from_a_pipe, make(16); sink = read(holding(17, 0), block, 64))
CASE(receives_past_from_a_file, make(16); sink = read(holding(17, 1), block, 64))
CASE(sends_freed_path, make(13); strcpy(block, "/dev/null"); unmake(); sink = open(block, O_RDONLY))
CASE(sends_unended_path, make(13); memset(block, 'a', thirteen); sink = rename("/none", block))

static void *churn(void *unused) {
    for (int size = 0; size < 200; size++) {
        char *volatile own = calloc(size, 1);
        free(realloc(own, size + 50));
    }
    return unused;
}

static OPAQUE void is_correct(void) {
    for (size_t size = 1; size < 70; size++) {
        char *volatile text = malloc(size);
        CHECK((uintptr_t)text % 16 == 0 || size < 16);
        memset(text, 'x', malloc_usable_size(text));
        text[size - 1] = 0;
        CHECK(strlen(text) == size - 1 && !strchr(text, 'y') && !memrchr(text, 'y', size) && !strstr(text, "yz"));
        text = realloc(text, 5000 + size);
        CHECK(strspn(text, "x") == size - 1);
        free(text);
    }
    for (size_t alignment = 8; alignment <= 1 << 20; alignment *= 8) {
        void *aligned;
        CHECK(posix_memalign(&aligned, alignment, 100) == 0 && (uintptr_t)aligned % alignment == 0);
        memset(aligned, 1, 100);
        free(aligned);
        CHECK((block = memalign(alignment, 7)) && (uintptr_t)block % alignment == 0);
        free(block);
    }
    make(16);
    CHECK(read(holding(16, 0), block, 64) == 16 && read(holding(16, 1), block, 64) == 16);
    CHECK(access(strcpy(block, "/././/dev//null"), F_OK) == 0);
    errno = 0;
    CHECK(!(block = calloc(thirteen << 60, 16)) && errno == ENOMEM);
    free(block = malloc(0));
    free(early);

    pthread_t threads[3];
    for (int i = 0; i < 3; i++)
        pthread_create(&threads[i], 0, churn, 0);
    if (!fork())
        _exit(churn(0) != 0);
    wait(0);
    for (int i = 0; i < 2; i++)
        pthread_join(threads[i], 0);
#if defined __GLIBC__ && !defined STATIC
    /* A block that the C library's own allocator has made. */
    void *(*own_malloc)(size_t) = dlsym(dlopen("libc.so.6", RTLD_NOW), "malloc");
    CHECK((block = realloc(strcpy(own_malloc(40), "kept"), 80)) && !strcmp(block, "kept"));
#endif
}

/* More blocks than a process can have mappings. */
static OPAQUE void hoards(void) {
    for (int i = 0; i < 70000; i++) {
        make(13);
        block[12] = 1;
    }
}
CASE(hoards_and_overflows, hoards(); block[thirteen] = 0)
CASE(crashes_on_its_own_protection, block = memalign(4096, 4096); mprotect(block, 4096, PROT_NONE); sink = *block)

int main(int argc, char **argv) {
    early = malloc(13);
    switch (read_input(argc, argv).bytes[0]) {
    case 'a': writes_one_past(); break;
    case 'b': reads_past(); break;
    case 'c': writes_before(); break;
    case 'd': reads_before(); break;
    case 'e': reads_freed(); break;
    case 'f': writes_freed(); break;
    case 'g': frees_twice(); break;
    case 'h': frees_the_middle(); break;
    case 'i': copies_one_past_and_leaks(); break;
    case 'j': overflows_early_block(); break;
    case 'k': uses_moved(); break;
    case 'l': sends_past(); break;
    case 'm': sends_freed(); break;
    case 'n': receives_past_from_a_pipe(); break;
    case 'o': receives_past_from_a_file(); break;
    case 'p': sends_freed_path(); break;
    case 'q': sends_unended_path(); break;
#ifdef UNUSUAL
    case 'w': crashes_on_its_own_protection(); break;
    case 'x': hoards_and_overflows(); break;
    case 'y': hoards(); break;
    case 'z': is_correct(); break;
#endif
    }
    return 0;
}

/* Loads, unloads and reloads the libraries $FIRST and $SECOND. With -DEARLY the first is loaded before the
 * input is read. Built with -DANSWER=N, this file is such a library. */
#ifdef ANSWER
int answer(int question) { return question ? ANSWER : -ANSWER; }
#else
#include "cases.h"

#include <dlfcn.h>
#include <execinfo.h>

static void *library;
static int (*answer)(int);

static void load(const char *variable) {
    CHECK((library = dlopen(getenv(variable), RTLD_NOW)) != NULL);
    answer = (int (*)(int))dlsym(library, "answer");
}

#ifdef EARLY
__attribute__((constructor)) static void load_early(void) { load("FIRST"); }
#endif

static OPAQUE int ask(void) { return answer(1) + 100; }

static void loading(void) {
    if (!library)
        load("FIRST");
    CHECK(ask() == 101);
    crash_if_asked();
}

static void reloading(void) {
    if (library)
        dlclose(library);
    for (int round = 0; round < 4; round++) {
        load(round % 2 ? "SECOND" : "FIRST");
        CHECK(ask() == 101 + round % 2);
        dlclose(library);
    }
    crash_if_asked();
}

static void a_call_after_unloading(void) {
    if (!library)
        load("FIRST");
    CHECK(ask() == 101);
    dlclose(library);
    if (strchr((char *)input.bytes, '!'))
        ask();
}

/* This loads the unwinder. */
static void a_backtrace(void) {
    void *frames[16];
    Dl_info own, caller;
    int depth = backtrace(frames, 16);
    CHECK(dladdr((void *)ask, &own) && dladdr(frames[0], &caller) && own.dli_fbase == caller.dli_fbase);
    printf("%d\n", depth);
    crash_if_asked();
}

MAIN(CASE(loading), CASE(reloading), CASE(a_call_after_unloading), CASE(a_backtrace))
#endif

// The work of `xmllint --noout`, in AFL++'s persistent mode with its input in shared memory.
// It is AFL++'s best case in scripts/bench, and builds only with afl-clang-fast.
// Unlike xmllint, it opens no file and prints no message.

#include <libxml/parser.h>
#include <unistd.h>

#define RUNS_PER_PROCESS 100000

__AFL_FUZZ_INIT();

static void say_nothing(void *context, const char *format, ...) {
    (void)context;
    (void)format;
}

int main(void) {
    xmlInitParser();
    xmlLineNumbersDefault(1);
    xmlSetGenericErrorFunc(NULL, say_nothing);

    __AFL_INIT();
    const char *input = (const char *)__AFL_FUZZ_TESTCASE_BUF;
    while (__AFL_LOOP(RUNS_PER_PROCESS)) {
        int length = __AFL_FUZZ_TESTCASE_LEN;
        xmlFreeDoc(xmlReadMemory(input, length, "input", NULL, XML_PARSE_COMPACT | XML_PARSE_BIG_LINES));
    }
    return 0;
}

/* Runs $HELPER with the rest of its input as argument. After 'w' it waits and drops the status; after 'n' it does not wait. */
#include "sample.h"

#include <sys/wait.h>

int main(int argc, char **argv) {
    struct input input = read_input(argc, argv);
    if (input.length > 1 && fork() == 0)
        _exit(execl(getenv("HELPER"), "helper", input.bytes + 1, NULL));
    if (input.bytes[0] == 'w')
        wait(NULL);
    return 0;
}

/* Starts a child by fork ('f'), vfork ('v') or a shell ('s'), or leaves an orphan behind ('o'). */
#include "sample.h"

#include <sys/wait.h>

int main(int argc, char **argv) {
    struct input input = read_input(argc, argv);
    int status = 0;
    switch (input.bytes[0]) {
    case 'f':
        if (fork() == 0) {
            printf("child read %zu bytes\n", input.length);
            exit(3);
        }
        wait(&status);
        break;
    case 'v':
        if (vfork() == 0)
            _exit(4);
        wait(&status);
        break;
    case 's':
        status = system("echo shell; exit 5");
        break;
    case 'o':
        if (fork() == 0)
            for (;;)
                pause();
        break;
    }
    CHECK(WIFEXITED(status));
    printf("status %d\n", WEXITSTATUS(status));
    return WEXITSTATUS(status);
}

/* Leaves its input to the program named by $HELPER: by replacing itself if the input starts with 'x', and
 * otherwise by running it twice in a child. */
#include "sample.h"

#include <sys/wait.h>

int main(int argc, char **argv) {
    int status = 0, in_place = read_input(argc, argv).bytes[0] == 'x';
    for (int turn = 0; turn < 2; turn++) {
        if (in_place || fork() == 0) {
            execv(getenv("HELPER"), argv);
            _exit(127);
        }
        CHECK(wait(&status) > 0);
    }
    return WEXITSTATUS(status);
}

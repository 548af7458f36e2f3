/* Starts a helper before it reads its input, and prints what both have to say. $HELPER is a shell command,
 * in which $INPUT names the input. With $LINGER set, the helper is only waited for after the input is read. */
#include "sample.h"

int main(int argc, char **argv) {
    CHECK(setenv("INPUT", argv[1], 1) == 0);
    FILE *helper = popen(getenv("HELPER"), "r");
    char said[64] = {0};
    if (!getenv("LINGER"))
        CHECK(fread(said, 1, sizeof said - 1, helper) > 0 && pclose(helper) == 0);

    struct input input = read_input(argc, argv);
    if (getenv("LINGER"))
        CHECK(fread(said, 1, sizeof said - 1, helper) > 0 && pclose(helper) == 0);
    printf("%s %s\n", said, input.bytes);
    return 0;
}

// Throws through destructors and virtual calls; the input's first byte picks the handler.
#include "sample.h"

namespace {

volatile unsigned unwound;

struct Guard {
    OPAQUE ~Guard() { unwound = unwound + 1; }
};

struct Problem {
    virtual ~Problem() = default;
    OPAQUE virtual int code() const { return 1; }
};

struct WorseProblem : Problem {
    OPAQUE int code() const override { return 2; }
};

OPAQUE void fail(unsigned kind, unsigned depth) {
    Guard guard;
    if (depth > 0)
        fail(kind, depth - 1);
    else if (kind == 1)
        throw Problem();
    else if (kind == 2)
        throw WorseProblem();
    else if (kind == 3)
        throw 3;
}

OPAQUE int attempt(unsigned kind) {
    try {
        fail(kind, 1);
    } catch (const Problem &problem) {
        return problem.code();
    } catch (int code) {
        return code;
    }
    return 0;
}

} // namespace

int main(int argc, char **argv) {
    // In a static build the first throw sorts the unwind tables, which takes too long to single-step.
    attempt(1);
    int code = attempt(read_input(argc, argv).bytes[0] % 4);
    printf("%u unwound\n", unwound);
    return code;
}

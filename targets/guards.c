/* Aborts on an input that passes the guard named by the second argument. Coverage leads to none of them. */
#include "sample.h"

#include <ctype.h>
#include <stdint.h>
#include <strings.h>

#define LOAD(type, at) ({ type value_; memcpy(&value_, (at), sizeof value_); value_; })
#define GUARD(name) static OPAQUE int name(const unsigned char *bytes, __attribute__((unused)) size_t length)

GUARD(constant) { return LOAD(uint64_t, bytes + 40) == 0x1badc0de5eedf00dULL; }

GUARD(big_endian) {
    volatile uint32_t field = (uint32_t)bytes[5] << 24 | bytes[6] << 16 | bytes[7] << 8 | bytes[8];
    return field == 0x4d5a9017;
}

GUARD(off_by_one) {
    volatile uint32_t field = LOAD(uint32_t, bytes + 2) + 1;
    return field == 0x7a3b9c00;
}

GUARD(string) { return strcmp((const char *)bytes, "twenty-four bytes, exact") == 0; }

GUARD(substring) { return memmem(bytes, length, "\x89needle\x00\x1a", 9) != NULL; }

/* The compiler makes two XORs and an OR of this. */
GUARD(inlined_memcmp) { return memcmp(bytes + 3, "sixteen\x01\x02\x03 bytes", 16) == 0; }

GUARD(case_blind) { return strncasecmp((const char *)bytes + 4, "Transfer-Encoding", 17) == 0; }

GUARD(decimal) { return strtol((const char *)bytes, NULL, 10) == 73914628; }

GUARD(hex_setting) {
    return strncmp((const char *)bytes, "key=", 4) == 0 && strtoul((const char *)bytes + 4, NULL, 16) == 0xfeedc0de;
}

static OPAQUE uint32_t crc32(const unsigned char *bytes, size_t length) {
    uint32_t crc = ~0U;
    for (size_t bit = 0; bit < 8 * length; bit++)
        crc = crc >> 1 ^ ((crc ^ bytes[bit / 8] >> bit % 8) & 1) * 0xedb88320;
    return ~crc;
}

GUARD(checksum) {
    if (length < 16 || LOAD(uint32_t, bytes) != crc32(bytes + 4, length - 4))
        return 0;
    return LOAD(volatile uint32_t, bytes + 8) == 0xcafed00d;
}

/* A checksum over a checksum over a magic value. */
GUARD(nested_checksums) {
    if (length < 24 || __builtin_bswap32(LOAD(uint32_t, bytes)) != crc32(bytes + 4, length - 4))
        return 0;
    return checksum(bytes + 4, length - 4);
}

/* The string's replacement changes the length. */
GUARD(length_field) {
    if (length < 6 || LOAD(uint32_t, bytes) != length - 4)
        return 0;
    return strcmp((const char *)bytes + 4, "a payload of another size") == 0 && length == 4 + 25;
}

GUARD(loop) {
    static const char *volatile keyword = "a keyword compared letter by letter, case-blind";
    for (const char *letter = keyword; *letter; letter++)
        if (tolower(*bytes++) != *letter)
            return 0;
    return 1;
}

static volatile int sink;

GUARD(jump_table) {
    switch (LOAD(uint32_t, bytes + 4)) {
    case 0x51c0ff00: return sink = 0;
    case 0x51c0ff01: return (sink += 3) & 0;
    case 0x51c0ff02: return (sink *= 5) & 0;
    case 0x51c0ff04: return (sink ^= 7) & 0;
    case 0x51c0ff23: return (sink -= 9) & 0;
    case 0x51c0ff11: return 1;
    case 0x51c0ff07: return (sink |= 11) & 0;
    case 0x51c0ff08: return (sink <<= 2) & 0;
    default: return 0;
    }
}

#define ENTRY(name) {#name, name}

int main(int argc, char **argv) {
    static const struct {
        const char *name;
        int (*passes)(const unsigned char *, size_t);
    } guards[] = {
        ENTRY(constant),    ENTRY(big_endian),     ENTRY(off_by_one),       ENTRY(string),
        ENTRY(substring),   ENTRY(inlined_memcmp), ENTRY(case_blind),       ENTRY(decimal),
        ENTRY(hex_setting), ENTRY(checksum),       ENTRY(nested_checksums), ENTRY(length_field),
        ENTRY(loop),        ENTRY(jump_table),
    };
    for (size_t index = 0; argc == 3 && index < sizeof guards / sizeof *guards; index++) {
        if (strcmp(argv[2], guards[index].name) != 0)
            continue;
        struct input input = read_input(argc, argv);
        if (guards[index].passes(input.bytes, input.length))
            abort();
        return 0;
    }
    return 2;
}

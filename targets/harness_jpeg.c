// The work of `djpeg`, in AFL++'s persistent mode with its input in shared memory.
// It is AFL++'s best case in scripts/bench, and builds only with afl-clang-fast.
// Like djpeg, it sets no limit on a picture's size. Unlike djpeg, it opens no file and prints nothing.

#include <setjmp.h>
#include <stdio.h>
#include <unistd.h>

// After stdio.h, which it needs.
#include <jpeglib.h>

#define RUNS_PER_PROCESS 100000

__AFL_FUZZ_INIT();

static jmp_buf recovery;

static void give_up(j_common_ptr decoder) {
    (void)decoder;
    longjmp(recovery, 1);
}

static void say_nothing(j_common_ptr decoder) { (void)decoder; }

static void decode(j_decompress_ptr decoder, const unsigned char *input, unsigned long length) {
    jpeg_mem_src(decoder, input, length);
    jpeg_read_header(decoder, TRUE);
    jpeg_start_decompress(decoder);
    // djpeg stops here too: its output format has no room for such a picture.
    if (decoder->out_color_space == JCS_UNKNOWN) return;
    JDIMENSION width = decoder->output_width * decoder->output_components;
    JSAMPARRAY row = decoder->mem->alloc_sarray((j_common_ptr)decoder, JPOOL_IMAGE, width, 1);
    while (decoder->output_scanline < decoder->output_height) jpeg_read_scanlines(decoder, row, 1);
    jpeg_finish_decompress(decoder);
}

int main(void) {
    // Static, so that they keep their values across the longjmp.
    static struct jpeg_decompress_struct decoder;
    static struct jpeg_error_mgr errors;

    __AFL_INIT();
    const unsigned char *input = __AFL_FUZZ_TESTCASE_BUF;
    while (__AFL_LOOP(RUNS_PER_PROCESS)) {
        unsigned long length = __AFL_FUZZ_TESTCASE_LEN;
        // A new decoder each time, since one that is reused keeps the tables of earlier inputs.
        decoder.err = jpeg_std_error(&errors);
        errors.error_exit = give_up;
        errors.output_message = say_nothing;
        if (!setjmp(recovery)) {
            jpeg_create_decompress(&decoder);
            decode(&decoder, input, length);
        }
        jpeg_destroy_decompress(&decoder);
    }
    return 0;
}

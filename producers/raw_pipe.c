/* Reads raw frames from standard input straight into a stream's ring. See docs/c.md.
 *
 *   cc -O2 producers/raw_pipe.c -I"$(python -c 'import ringbatch; print(ringbatch.get_include())')" -o raw_pipe
 *   ringbatch serve --stream 'cam:uint8[480,640,3]' --overflow block &
 *   ffmpeg -i clip.mp4 -s 640x480 -pix_fmt rgb24 -f rawvideo - | ./raw_pipe robot cam 921600
 */
#include <poll.h>
#include <ringbatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Only a call can send frames again to a daemon that has restarted. So keep calling until the ring has them all. */
static void wait_for_input(rb_producer *producer) {
    struct pollfd input = {STDIN_FILENO, POLLIN, 0};
    int pause_ms = 100;
    while (poll(&input, 1, pause_ms) == 0) {
        rb_result result = rb_flush(producer, 0);
        if (result != RB_TIMEOUT) pause_ms = -1;
        if (result != RB_TIMEOUT && result != RB_OK) fprintf(stderr, "%s\n", rb_error(producer));
    }
}

static size_t read_frame(char *frame, size_t bytes) {
    size_t filled = 0;
    for (ssize_t got; filled < bytes && (got = read(STDIN_FILENO, frame + filled, bytes - filled)) > 0;)
        filled += (size_t)got;
    return filled;
}

int main(int count, char **arguments) {
    size_t bytes = count == 4 || count == 5 ? strtoul(arguments[3], NULL, 10) : 0, filled = 0;
    if (!bytes) {
        fprintf(stderr, "usage: %s DAEMON STREAM BYTES_PER_FRAME [SOURCE]\n", arguments[0]);
        return 2;
    }
    rb_producer *producer = rb_open(arguments[1], arguments[2], count == 5 ? arguments[4] : NULL);
    rb_result result = rb_connect(producer, RB_NO_TIMEOUT);
    while (!result) {
        void *frame;
        wait_for_input(producer);
        if ((result = rb_loan(producer, bytes, &frame, RB_NO_TIMEOUT))) break;
        if ((filled = read_frame((char *)frame, bytes)) < bytes) {
            rb_cancel(producer);
            result = rb_end(producer, RB_NO_TIMEOUT);
            break;
        }
        result = rb_commit(producer, RB_NOW);
    }
    if (!result) result = rb_flush(producer, RB_NO_TIMEOUT);
    if (result) fprintf(stderr, "%s\n", rb_error(producer));
    if (!result && filled) fprintf(stderr, "the input ended %zu bytes into a frame, which was left out.\n", filled);
    rb_close(producer, 0);
    return result || filled;
}

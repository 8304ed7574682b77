/* Sends the frames of a file in turn, for good, to the stream "cam" of the daemon "bench". For test_c.py.
 * At a set rate, each frame's stamp is its planned time on the monotonic clock. */
#define _DEFAULT_SOURCE
#include <ringbatch.h>

static void sleep_until(int64_t nanoseconds) {
    struct timespec time = {nanoseconds / 1000000000, nanoseconds % 1000000000};
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, NULL);
}

int main(int count, char **arguments) {
    if (count != 6) return fprintf(stderr, "usage: %s push|loan FILE FRAMES BYTES RATE\n", arguments[0]), 2;
    bool lends = !strcmp(arguments[1], "loan");
    size_t frames = strtoul(arguments[3], NULL, 10), bytes = strtoul(arguments[4], NULL, 10);
    double rate = strtod(arguments[5], NULL);
    char *pool = malloc(frames * bytes);
    FILE *file = fopen(arguments[2], "rb");
    if (!pool || !file || fread(pool, bytes, frames, file) != frames) return perror(arguments[2]), 1;

    rb_producer *producer = rb_open("bench", "cam", NULL);
    rb_result result = rb_connect(producer, 60);
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    int64_t stamp = rate ? time.tv_sec * 1000000000 + time.tv_nsec : RB_NOW;
    for (size_t turn = 0; !result; turn = (turn + 1) % frames) {
        void *slot = NULL, *frame = pool + turn * bytes;
        if (lends && (result = rb_loan(producer, bytes, &slot, RB_NO_TIMEOUT))) break;
        /* A sensor's library fills a loan toward the end of a frame's time, not while the last is being delivered. */
        if (lends && rate) sleep_until(stamp + (int64_t)(0.8e9 / rate));
        if (lends) memcpy(slot, frame, bytes);
        if (rate) sleep_until(stamp += (int64_t)(1e9 / rate));
        result = lends ? rb_commit(producer, stamp) : rb_push(producer, frame, bytes, stamp, RB_NO_TIMEOUT);
    }
    fprintf(stderr, "%s\n", rb_error(producer));
    return 1;
}

/* Makes one call of ringbatch.h for each line of its input, and prints the result and its text. It is C and C++.
 * An array is written as its bytes, or as dtype:height,width,channels. Byte i of frame n is (n + i) % 251. */
#include <stdio.h> /* First, so that the header gets no say in which of libc's names are visible. */
#include <stdlib.h>

#include <ringbatch.h>

static char *word(void) { return strtok(NULL, " \n"); }
static double real(void) { return strtod(word(), NULL); }
static int64_t whole(void) { return strtoll(word(), NULL, 10); }

static void fill(void *memory, size_t bytes, int64_t number) {
    for (size_t at = 0; at < bytes; at++) ((unsigned char *)memory)[at] = (unsigned char)(((size_t)number + at) % 251);
}

static size_t read_arrays(rb_array *arrays) {
    size_t count = 0, height, width, channels;
    for (char *text; (text = word()); count++) {
        char *colon = strchr(text, ':');
        arrays[count] = rb_bytes(NULL, strtoul(text, NULL, 10));
        if (colon && sscanf(colon, ":%zu,%zu,%zu", &height, &width, &channels) == 3)
            *colon = 0, arrays[count] = rb_image(NULL, text, height, width, channels);
    }
    return count;
}

static rb_result push(rb_producer *producer) {
    rb_array arrays[RB_MAX_FIELDS];
    void *memory[RB_MAX_FIELDS];
    int64_t first = whole(), frames = whole(), stamp = whole();
    double timeout = real();
    size_t count = read_arrays(arrays);
    rb_result result = RB_OK;
    for (size_t at = 0; at < count; at++) arrays[at].data = memory[at] = malloc(arrays[at].bytes);
    for (int64_t number = first; !result && number < first + frames; number++) {
        for (size_t at = 0; at < count; at++) fill(memory[at], arrays[at].bytes, number);
        result = count == 1 && !arrays[0].axes ? rb_push(producer, memory[0], arrays[0].bytes, stamp, timeout)
                                               : rb_push_arrays(producer, arrays, count, stamp, timeout);
    }
    for (size_t at = 0; at < count; at++) free(memory[at]);
    return result;
}

static rb_result loan(rb_producer *producer) {
    rb_array arrays[RB_MAX_FIELDS];
    void *memory[RB_MAX_FIELDS];
    int64_t number = whole();
    double timeout = real();
    size_t count = read_arrays(arrays);
    rb_result result = rb_loan_arrays(producer, arrays, count, memory, timeout);
    for (size_t at = 0; !result && at < count; at++) fill(memory[at], arrays[at].bytes, number);
    return result;
}

static rb_result describe(rb_producer *producer, bool is_info) {
    static double values[8000];
    int64_t number = whole();
    size_t count = (size_t)whole();
    for (size_t at = 0; at < count; at++) values[at] = (double)at;
    rb_item items[] = {rb_integer("n", number), rb_real("half", 0.5), rb_reals("K", values, count),
                       rb_text("t", word())};
    return is_info ? rb_set_info(producer, items, 4) : rb_set_meta(producer, items, 4);
}

int main(int count, char **arguments) {
    rb_producer *producer = rb_open(arguments[1], arguments[2], count > 3 ? arguments[3] : NULL);
    char line[4096];
    while (fgets(line, sizeof line, stdin)) {
        const char *call = strtok(line, " \n");
        int result = 0;
        if (!strcmp(call, "close")) return rb_close(producer, real());
        if (!strcmp(call, "connect")) result = rb_connect(producer, real());
        if (!strcmp(call, "push")) result = push(producer);
        if (!strcmp(call, "loan")) result = loan(producer);
        if (!strcmp(call, "commit")) result = rb_commit(producer, whole());
        if (!strcmp(call, "cancel")) rb_cancel(producer);
        if (!strcmp(call, "meta") || !strcmp(call, "info")) result = describe(producer, *call == 'i');
        if (!strcmp(call, "flush")) result = rb_flush(producer, real());
        if (!strcmp(call, "end")) result = rb_end(producer, real());
        if (!strcmp(call, "shorten")) {
            size_t field = (size_t)whole();
            result = rb_shorten(producer, field, (size_t)whole());
        }
        if (!strcmp(call, "dropped"))
            printf("0 %lld\n", (long long)rb_dropped(producer));
        else
            printf("%d %s\n", result, result ? rb_error(producer) : rb_spec(producer));
        fflush(stdout);
    }
    return rb_close(producer, 0);
}

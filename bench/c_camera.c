/* Sends a file's 1080p image to the stream "cam" of the daemon "robot", for good. For cameras.py.
 * It fills its lane during a first lap, and then only hands over loans, as a camera that writes by DMA does. */
#define _DEFAULT_SOURCE
#include <ringbatch.h>

enum { HEIGHT = 1080, WIDTH = 1920, FIRST_LAP = 32 };

int main(int count, char **arguments) {
    static char pixels[HEIGHT * WIDTH];
    FILE *file = count == 2 ? fopen(arguments[1], "rb") : NULL;
    if (!file || fread(pixels, sizeof pixels, 1, file) != 1) return fprintf(stderr, "usage: %s IMAGE\n", *arguments), 2;

    rb_producer *producer = rb_open("robot", "cam", NULL);
    rb_array image = rb_image(NULL, "uint8", HEIGHT, WIDTH, 0);
    void *slot;
    for (int sent = 0; !rb_loan_arrays(producer, &image, 1, &slot, 60); sent++) {
        if (sent < FIRST_LAP) memcpy(slot, pixels, sizeof pixels);
        if (rb_commit(producer, RB_NOW)) break;
    }
    fprintf(stderr, "%s\n", rb_error(producer));
    return 1;
}

/* Named memory that outlives its process. The first run publishes it; later runs find it.
 *
 *     cc segment.c $(pkg-config --cflags --libs carpool) && ./a.out && ./a.out
 *     carpool rm greeting */
#include <carpool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void check(int status) {
    if (status < 0) {
        fprintf(stderr, "%s\n", carpool_error());
        exit(1);
    }
}

int main(void) {
    carpool_segment_options options = {.struct_size = sizeof options, .timeout = 10};
    carpool_segment *segment = NULL;
    check(carpool_segment_claim("greeting", &options, &segment));

    if (carpool_segment_describe(segment)->version == 0) { /* we are the first */
        check(carpool_segment_reserve(segment, 64));
        snprintf(carpool_segment_address(segment), 64, "hello from process %d", getpid());
        check(carpool_segment_publish(segment, false));
    }

    puts(carpool_segment_address(segment));
    carpool_segment_close(segment);
    return 0;
}

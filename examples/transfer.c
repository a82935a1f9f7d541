/* One process writes into another's memory.
 *
 *     cc transfer.c $(pkg-config --cflags --libs carpool)
 *     ./a.out            prints its address, and waits
 *     ./a.out ADDRESS    writes to it */
#include <carpool.h>
#include <stdio.h>
#include <stdlib.h>

#define SIZE 64

static void check(int status) {
    if (status < 0) {
        fprintf(stderr, "%s\n", carpool_error());
        exit(1);
    }
}

static void receive(carpool_engine *engine, const char *memory) {
    puts(carpool_engine_address(engine));
    fflush(stdout);
    carpool_notification *notification = NULL;
    check(carpool_notification_receive(engine, CARPOOL_FOREVER, &notification));
    printf("received \"%.*s\"\n", SIZE, memory);
    carpool_notification_close(notification);
}

static void send_to(const char *address, carpool_engine *engine, carpool_region *mine) {
    carpool_peer *peer = NULL;
    carpool_remote *theirs = NULL;
    check(carpool_peer_connect(engine, address, NULL, &peer));
    check(carpool_remote_open(peer, "box", 10, &theirs));

    carpool_span span = {.local_offset = 0, .remote_offset = 0, .length = SIZE};
    carpool_request_options options = {sizeof options, .notify = "done", .notify_size = 4};
    carpool_request *request = NULL;
    check(carpool_peer_write(peer, mine, theirs, &span, 1, &options, &request));
    check(carpool_request_wait(request, CARPOOL_FOREVER));
    printf("sent by %s\n", carpool_remote_transport(theirs));

    carpool_request_close(request);
    carpool_remote_close(theirs);
    carpool_peer_close(peer);
}

int main(int count, char **words) {
    carpool_buffer *buffer = NULL;
    carpool_engine *engine = NULL;
    carpool_region *region = NULL;
    carpool_region_options options = {sizeof options, .name = "box", .access = CARPOOL_READ_WRITE};
    check(carpool_buffer_alloc(SIZE, NULL, &buffer));
    char *memory = carpool_buffer_address(buffer);
    check(carpool_engine_create(NULL, &engine));
    check(carpool_region_register(engine, memory, SIZE, &options, &region));

    if (count < 2) {
        receive(engine, memory);
    } else {
        snprintf(memory, SIZE, "hello");
        send_to(words[1], engine, region);
    }

    check(carpool_region_close(region));
    check(carpool_engine_close(engine));
    carpool_buffer_close(buffer);
    return 0;
}

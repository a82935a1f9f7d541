/* delay MICROSECONDS NAMESPACE NAMESPACE: joins two network namespaces by a device called "cable",
 * on which each packet takes that long. Unlike netem, it needs nothing of the kernel but TAP. It
 * prints a line once the devices exist. */
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

#define LARGEST_PACKET 65536
#define SLOTS 4096

typedef struct packet {
    long due;
    ssize_t size;
    char *bytes;
} packet;

/* Buffers are used again newest first, so that they are in the cache. */
static struct way {
    int fd;
    size_t first, next;
    packet packets[SLOTS];
} ways[2];
static char *spares[2 * SLOTS + 1];
static size_t spare_count;

static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static int open_cable(const char *namespace) {
    struct ifreq request = {.ifr_name = "cable", .ifr_flags = IFF_TAP | IFF_NO_PI};
    int place = open(namespace, O_RDONLY);
    int fd = setns(place, CLONE_NEWNET) ? -1 : open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    if (fd < 0 || ioctl(fd, TUNSETIFF, &request)) {
        perror(namespace);
        exit(1);
    }
    close(place);
    return fd;
}

static void take_packets(struct way *way, long delay) {
    for (; way->next - way->first < SLOTS; way->next++) {
        char *bytes = spare_count ? spares[--spare_count] : malloc(LARGEST_PACKET);
        ssize_t size = bytes ? read(way->fd, bytes, LARGEST_PACKET) : -1;
        if (size < 0) {
            spares[spare_count++] = bytes;
            return;
        }
        way->packets[way->next % SLOTS] = (packet){now() + delay, size, bytes};
    }
}

/* Gives the time until the next is due, at most `wait`. A packet that a device refuses is lost. */
static long deliver_packets(struct way *way, int to, long wait) {
    for (; way->first < way->next; way->first++) {
        const packet *first = &way->packets[way->first % SLOTS];
        long left = first->due - now();
        if (left > 0)
            return left < wait ? left : wait;
        (void)!write(to, first->bytes, (size_t)first->size);
        spares[spare_count++] = first->bytes;
    }
    return wait;
}

int main(int argc, char **argv) {
    if (argc != 4)
        return 2;
    long delay = strtol(argv[1], NULL, 10) * 1000;
    struct pollfd fds[2];
    for (int i = 0; i < 2; i++)
        fds[i] = (struct pollfd){ways[i].fd = open_cable(argv[2 + i]), POLLIN, 0};
    /* The contenders spin, and would otherwise keep it waiting. */
    if (sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){1}))
        perror("the delay will vary");
    puts("ready");
    fflush(stdout);
    for (;;) {
        long wait = 999999999;
        for (int i = 0; i < 2; i++) {
            take_packets(&ways[i], delay);
            wait = deliver_packets(&ways[i], ways[!i].fd, wait);
        }
        ppoll(fds, 2, &(struct timespec){.tv_nsec = wait}, NULL);
    }
}

/* What a client tells 'carpool ps' of its launches: the level and reason in its seat, and the table
 * by kernel. */
#include "base/file.h"
#include "base/fork.h"
#include "base/log.h"
#include "base/text.h"
#include "device/host.h"
#include "preempt/client_state.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* At the same level, a lasting cause is told rather than one launch's. */
void client_publish_level(scheduler_client *client) {
    unsigned grade = account_verdict(&client->launches);
    preempt_level level = client->level;
    const char *reason = client->reason;
    if (grade != NO_GRADE &&
        (grade_level(grade) < level || (grade_level(grade) == level && !*reason))) {
        level = grade_level(grade);
        reason = history_reason(&client->launches.process, grade);
    }
    if (strncmp(client->seat->reason, reason, REASON_CAPACITY) != 0) {
        text_copy(client->seat->reason, REASON_CAPACITY, reason);
        if (*reason)
            LOG(WARNING, PREEMPT, "the process gets %s, since %s",
                level_name(MAX(level, LEVEL_GATE)), reason);
    }
    WRITE(client->seat->level, MAX(level, LEVEL_GATE));
}

void client_fall_back(scheduler_client *client, preempt_level level, const char *format, ...) {
    pthread_mutex_lock(&client->lock);
    if (level < client->level) {
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(client->reason, sizeof client->reason, format, arguments);
        va_end(arguments);
        client->level = level;
        client_publish_level(client);
    }
    pthread_mutex_unlock(&client->lock);
}

void client_record_launch(scheduler_client *client, const launch_outcome *outcome) {
    pthread_mutex_lock(&client->lock);
    account_add(&client->launches, outcome);
    if (outcome->level != LEVEL_NONE)
        client_publish_level(client);
    pthread_mutex_unlock(&client->lock);
}

void client_record_unrivalled(scheduler_client *client, const char *kernel, uint64_t launches,
                              instant time) {
    pthread_mutex_lock(&client->lock);
    account_add_unrivalled(&client->launches, kernel, launches, time);
    pthread_mutex_unlock(&client->lock);
}

/* Moving the table for each daemon saves keeping an fd, which the program could close. */
int client_share_table(scheduler_client *client) {
    void *memory = NULL;
    uint64_t size = round_up(sizeof(kernel_table), host_page_size());
    int fd = file_is_allowed(size) ? memfd_sized("carpool-kernels", size) : -1;
    if (fd < 0 || host_map_part(fd, 0, sizeof(kernel_table), CARPOOL_READ_WRITE, &memory) != 0) {
        fd_close(&fd);
        return -1;
    }
    pthread_mutex_lock(&client->lock);
    kernel_table *old = client->launches.table, *fresh = memory;
    uint32_t count = old ? MIN(READ(old->count), KERNEL_ROWS) : 0;
    if (count)
        memcpy(fresh->rows, old->rows, count * sizeof *old->rows);
    WRITE(fresh->count, count);
    client->launches.table = fresh;
    pthread_mutex_unlock(&client->lock);
    if (old)
        host_unmap_part(old, sizeof *old);
    return fd;
}

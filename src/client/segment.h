/* What the files that implement segments share. */
#pragma once

#include "client/connection.h"
#include "protocol/table.h"

struct carpool_segment {
    hold *hold;
    table table;
    segment_record record; /* owns the strings in `info` */
    carpool_segment_info info;
    double timeout;
};

/* The strings in the result point into the record. */
carpool_segment_info segment_info_from(const segment_record *record);

/* Puts the caller's namespace into a request. */
int request_set_namespace(daemon_request *request);

/* Fails unless this process may still change the segment. */
int segment_require_draft(const carpool_segment *segment);

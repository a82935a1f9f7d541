/* A request on an elastic buffer moves nothing unless every page that it names is committed. It
 * looks as it begins: in the page set where this process has that, and otherwise by asking the
 * owner. Each copy is checked again, since a page may go meanwhile. */
#pragma once

#include "transfer/request/request.h"

extern service page_check_service;

/* For a request that begins. It fails it, or sets `asks_for_pages`, or finds nothing to do. */
void request_check_pages(carpool_request *request);
void request_check_local_pages(carpool_request *request);

/* While it has `asks_for_pages`. */
void page_checks_submit(carpool_request *request);

/* Needs no lock. */
bool chunk_has_remote_pages(const chunk *chunk);

/* For the owner, of ranges that are within the region. */
bool region_has_pages(const carpool_region *region, const frame_range *ranges, size_t count);

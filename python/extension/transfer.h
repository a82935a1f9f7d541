/* The kinds of handle that engines, requests and mailboxes share. */
#pragma once

#include "extension.h"

handle_closer close_peer, close_remote, close_request;

/* "O&" converters. */
int as_peer(PyObject *object, void *pointer);
int as_region(PyObject *object, void *pointer);
int as_remote(PyObject *object, void *pointer);
int as_request(PyObject *object, void *pointer);

/* The double's stream capture and graphs. A process has one capture at a time, and a graph is a
 * list of commands, which is never freed. */
#include "cuda_double.h"

#include <stdatomic.h>
#include <stdlib.h>

#define MOST_JOINED 64

struct CUgraph_st {
    SLIST_ENTRY(CUgraph_st) link;
    command *commands;
    size_t count;
};

static SLIST_HEAD(, CUgraph_st) graphs; /* the first may be under capture */
static _Atomic(const void *)
    joined[MOST_JOINED]; /* its streams and events; it began on the first */
static _Atomic size_t joined_count;
static _Atomic bool is_global, is_broken;
static _Atomic int ordinal;
static _Atomic cuuint64_t last_id;

static size_t place_of(const void *thing) {
    size_t at = 0, count = joined_count;
    while (at < count && joined[at] != thing)
        at++;
    return at < count ? at : MOST_JOINED;
}

static verdict join(const void *thing) {
    if (place_of(thing) == MOST_JOINED && joined_count < MOST_JOINED)
        joined[joined_count++] = thing;
    return REQUIRE(place_of(thing) < MOST_JOINED, CARD_OK);
}

bool capture_has(const card_stream *stream) {
    return place_of(stream) < MOST_JOINED;
}

bool capture_is_global(void) {
    return joined_count && is_global;
}

verdict capture_check_wait(const card_stream *stream) {
    if (stream ? !capture_has(stream) : !joined_count || ordinal != current())
        return CARD_OK;
    is_broken = true;
    return card_violation("nothing waits for a stream that is being captured");
}

static verdict carry_out(card_stream *stream, const command *command) {
    return command->kind == COMMAND_LAUNCH ? kernel_start(stream, command)
           : command->kind == COMMAND_ALLOCATE
               ? graph_memory_map(command)
               : card_queue(stream, command->to, command->from, command->value, command->size);
}

verdict command_give(card_stream *stream, const command *given) {
    if (!capture_has(stream))
        return carry_out(stream, given);
    CUgraph graph = SLIST_FIRST(&graphs);
    if (!(graph->commands = reallocarray(graph->commands, graph->count + 1, sizeof *given)))
        abort();
    graph->commands[graph->count++] = *given;
    return CARD_OK;
}

verdict capture_record(card_stream *stream, card_event *event) {
    return capture_has(stream) ? join(event) : card_event_record(event, stream);
}

verdict capture_follow(card_stream *stream, const card_event *event) {
    return place_of(event) < MOST_JOINED ? join(stream) : card_event_follow(event, stream);
}

static verdict begin(card_stream *stream, CUstreamCaptureMode mode) {
    CUgraph fresh = calloc(1, sizeof *fresh);
    if (!fresh)
        abort();
    SLIST_INSERT_HEAD(&graphs, fresh, link);
    is_global = mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
    is_broken = false;
    ordinal = current();
    last_id++;
    return join(stream);
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    return IN_CONTEXT(CARD_CALL(REQUIRE(!joined_count, begin(stream_for(stream), mode))));
}

static verdict end(CUgraph *made) {
    *made = SLIST_FIRST(&graphs);
    joined_count = 0;
    return CARD_OK;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *made) {
    return IN_CONTEXT(CARD_CALL(REQUIRE(place_of(stream_for(stream)) == 0, end(made))))
               ?: is_broken ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
                            : CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    card_entries++;
    *status = !capture_has((card_stream *)stream) ? CU_STREAM_CAPTURE_STATUS_NONE
              : is_broken                         ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                                  : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id,
                                CUgraph *graph, const CUgraphNode **last_nodes,
                                const CUgraphEdgeData **edges, size_t *last_count) {
    (void)last_nodes, (void)edges;
    if (id)
        *id = last_id;
    if (graph && capture_has((card_stream *)stream))
        *graph = SLIST_FIRST(&graphs);
    if (last_count)
        *last_count = 0;
    return cuStreamIsCapturing(stream, status);
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) {
    for (size_t i = 0; nodes && i < MIN(*count, graph->count); i++)
        nodes[i] = (CUgraphNode)&graph->commands[i];
    *count = nodes ? MIN(*count, graph->count) : graph->count;
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph made,
                                     unsigned long long flags) {
    (void)flags;
    *executable = (CUgraphExec)made;
    return IN_CONTEXT(REQUIRE(made, CARD_OK));
}

CUresult cuGraphDestroy(CUgraph graph) {
    return code(REQUIRE(graph, CARD_OK));
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    return cuGraphDestroy((CUgraph)executable);
}

static verdict replay(CUgraph graph, CUstream stream, bool only_memory) {
    verdict result = CARD_OK;
    for (size_t i = 0; i < graph->count && !result; i++)
        if (!only_memory || graph->commands[i].kind == COMMAND_ALLOCATE)
            result =
                command_give(stream_for(stream ? stream : CU_STREAM_LEGACY), &graph->commands[i]);
    return result;
}

CUresult cuGraphUpload(CUgraphExec executable, CUstream stream) {
    return IN_CONTEXT(CARD_CALL(replay((CUgraph)executable, stream, true)));
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    return IN_CONTEXT(CARD_CALL(replay((CUgraph)executable, stream, false)));
}

/* Commands on the device. An event is recorded behind each, and polled. What a command will take is
 * guessed from the last that was like it, of which one in several is timed. */
#pragma once

#include "preempt/cuda/kernels.h"

/* How much work a stream may have in flight while its job has rivals. */
#define WINDOW MILLISECOND

/* Commands this short are timed only now and then, and without a busy rival get an event as rarely.
 */
#define SHORT (100 * MICROSECOND)

/* What is in flight may be waiting for something that the program does after this call. */
#define GATE_TIMEOUT (100 * MILLISECOND)

/* Where a command goes, and what it is like. */
typedef struct submission {
    context *context;
    cu_stream stream;
    uint64_t likeness;
    cu_event start; /* NULL unless it is being timed */
    launch_note note;
} submission;

/* NEVER if it is not known. */
instant cost_of(uint64_t likeness);
void cost_record(uint64_t likeness, instant took);

/* These bracket the driver's call. The second sees to it that the launch in `note` is counted. */
void flight_prepare(submission *submission);
void flight_add(submission *submission, instant expected, const launch_note *note);

/* What is thought to be left of the stream's work; 0 only if it has none. */
instant flights_remaining(const submission *submission);

/* Counts a thread that waits for the client to open, or no longer does. */
void flights_count_held(card *card, int change);

/* Whether this process has work on any card. */
bool flights_exist(void);

/* For the client's thread. Gives when to call it again. */
instant flights_tend(card *card);

/* gate.c. The first returns when the command may be given; the second follows unless that failed.
 */
cu_result gate_enter(const submission *submission);
void gate_leave(const submission *submission);
/* In place of the second: makes the call, follows it, and leaves. */
cu_result gate_submit(const intercepted *call, submission *submission);
/* Waits until less than `room` is in flight. False if the client closes first, or the limit passes,
 * which it sets if that is 0. */
bool gate_await_room(const submission *submission, instant room, instant *limit);
void pause_briefly(unsigned *round);

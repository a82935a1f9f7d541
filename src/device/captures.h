/* Waiting for a card breaks a graph that is being captured on it. No driver says whether there is
 * one, so the program's streams are noted as their captures begin. */
#pragma once

#include "device/device.h"

#define CAPTURE_ADVICE "a graph is being captured, and waiting for the device would break that"

void captures_note(const device *card, void *stream);

/* Whether a noted stream of the device, or of a peer that reaches it, is still being captured. */
bool captures_involve(const device *device);

/* Where old programs look for it. */
#include "../shmemx.h"

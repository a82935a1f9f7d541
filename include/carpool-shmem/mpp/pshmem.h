/* Where old programs look for it. */
#include "../pshmem.h"

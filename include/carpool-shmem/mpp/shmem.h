/* Where old programs look for it. */
#include "../shmem.h"

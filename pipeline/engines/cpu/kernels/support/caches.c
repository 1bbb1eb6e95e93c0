#include "caches.h"
#include "probe.h"

#define KILOBYTE_FLOATS 256

int64_t kiln_cache_floats = 1024 * KILOBYTE_FLOATS; /* As on Arm's Neoverse cores. */

#ifdef __x86_64__

/* Intel and AMD both answer this leaf. An emulator may answer anything. */
__attribute__((constructor)) static void find_cache(void) {
    int64_t kilobytes = cpuid(0x80000006, 0, 2) >> 16;
    if (kilobytes >= 256 && kilobytes <= 4096) kiln_cache_floats = kilobytes * KILOBYTE_FLOATS;
}

#endif

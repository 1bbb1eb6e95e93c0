#include "traits.h"
#include "probe.h"

#if TRAIT_COUNT

int32_t kiln_traits[TRAIT_COUNT];

__attribute__((constructor)) static void find_traits(void) {
    const kiln_probe probes[] = TRAIT_PROBES;
    for (int n = 0; n < TRAIT_COUNT; n++) kiln_traits[n] = cpu_has(probes[n]);
}

#endif

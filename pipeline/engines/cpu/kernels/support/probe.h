/* Asks the CPU about features, as runtime/cpu.py does. The probes come from runtime/features.py. */
#pragma once

#include "kiln.h"

typedef struct {
    uint32_t leaf, subleaf, word, mask, value, state;
} kiln_probe;

#ifdef __x86_64__

static inline uint32_t cpuid(uint32_t leaf, uint32_t subleaf, uint32_t word) {
    uint32_t words[4];
    __asm__("cpuid"
            : "=a"(words[0]), "=b"(words[1]), "=c"(words[2]), "=d"(words[3])
            : "a"(leaf), "c"(subleaf));
    return words[word];
}

/* The registers that the system saves, as bits of XCR0. */
static inline uint32_t saved_state(void) {
    uint32_t low = 0, high, has_xgetbv = cpuid(1, 0, 2) >> 27 & 1;
    if (has_xgetbv) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

static inline int cpu_has(kiln_probe p) {
    if (p.leaf > cpuid(p.leaf & 0x80000000, 0, 0)) return 0; /* It would answer for another leaf. */
    if ((cpuid(p.leaf, p.subleaf, p.word) & p.mask) != p.value) return 0;
    return !p.state || !(p.state & ~saved_state());
}

#elif defined __linux__

unsigned long getauxval(unsigned long);

static inline int cpu_has(kiln_probe p) { return (getauxval(p.leaf) & p.mask) == p.value; }

#else

static inline int cpu_has(kiln_probe p) { return 0; }

#endif

#include "traits.h"

kiln_traits kiln_cpu;

#ifdef __AVX512F__

static uint32_t cpuid_ecx(uint32_t leaf) {
    uint32_t a, b, c, d;
    __asm__("cpuid" : "=a"(a), "=b"(b), "=c"(c), "=d"(d) : "a"(leaf), "c"(0));
    return c;
}

__attribute__((constructor)) static void find_traits(void) {
    kiln_cpu.spare_adders = cpuid_ecx(0) == 0x444D4163; /* The end of "AuthenticAMD". */
    kiln_cpu.byte_dots = cpuid_ecx(7) >> 11 & 1;
}

#endif

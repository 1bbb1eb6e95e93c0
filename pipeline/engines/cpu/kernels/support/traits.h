/* What some CPUs with AVX-512 can do beyond their target. Kernels for other targets do not ask. */
#ifndef KILN_TRAITS_H
#define KILN_TRAITS_H

#include "kiln.h"

typedef struct {
    int32_t spare_adders; /* Additions have their own units, beside those that multiply. */
    int32_t byte_dots;    /* AVX-512 VNNI. */
} kiln_traits;

/* Set as the library is loaded, since asking the CPU is slow in a virtual machine. */
extern kiln_traits kiln_cpu;

#endif

/* What the pool, the services and the driver import from the system's C library.
 *
 * No system headers are at hand when cross-compiling, so the opaque types are plain storage,
 * larger than on any supported system, and always set up by their `init` functions.
 */
#pragma once

#include "kiln.h"

typedef __SIZE_TYPE__ size_t;
typedef void *pthread_t;
typedef struct {
    int64_t storage[16];
} pthread_attr_t, pthread_cond_t, pthread_mutex_t;

int pthread_attr_init(pthread_attr_t *);
int pthread_attr_setstacksize(pthread_attr_t *, size_t);
int pthread_attr_destroy(pthread_attr_t *);
int pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);
int pthread_join(pthread_t, void **);
int pthread_mutex_init(pthread_mutex_t *, const void *);
int pthread_mutex_lock(pthread_mutex_t *);
int pthread_mutex_unlock(pthread_mutex_t *);
int pthread_mutex_destroy(pthread_mutex_t *);
int pthread_cond_init(pthread_cond_t *, const void *);
int pthread_cond_wait(pthread_cond_t *, pthread_mutex_t *);
int pthread_cond_signal(pthread_cond_t *);
int pthread_cond_destroy(pthread_cond_t *);
int sched_yield(void);

void *calloc(size_t, size_t);
void *realloc(void *, size_t);
int posix_memalign(void **, size_t, size_t);
void free(void *);
int madvise(void *, size_t, int);
#define HUGE_PAGE (2 << 20)

struct timespec {
    int64_t seconds, nanoseconds;
};
int clock_gettime(int, struct timespec *);

#ifdef __APPLE__
enum { CLOCK_MONOTONIC = 6, CLOCK_MONOTONIC_COARSE = 5 /* Its CLOCK_MONOTONIC_RAW_APPROX. */ };
enum { MADV_HUGEPAGE = 0 }; /* There is no such advice; this is MADV_NORMAL. */
int pthread_atfork(void (*)(void), void (*)(void), void (*)(void));
#else
enum { CLOCK_MONOTONIC = 1, CLOCK_MONOTONIC_COARSE = 6, MADV_HUGEPAGE = 14 };
/* glibc keeps pthread_atfork in a static archive, as a wrapper like this one. */
int __register_atfork(void (*)(void), void (*)(void), void (*)(void), void *);
static inline int pthread_atfork(void (*before)(void), void (*parent)(void), void (*child)(void)) {
    return __register_atfork(before, parent, child, 0);
}
#endif

static inline int64_t read_clock(int clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.seconds * 1000000000 + now.nanoseconds;
}

static inline int64_t monotonic_nanoseconds(void) { return read_clock(CLOCK_MONOTONIC); }

/* One turn of a spin-wait. Now and then it gives way, in case the thread that we wait for is
 * waiting for this core. */
static inline void spin(int64_t turn) {
    if (turn % 512 == 511) sched_yield();
#ifdef __x86_64__
    __builtin_ia32_pause();
#else
    __asm__ volatile("isb");
#endif
}

static inline void spin_lock(int32_t *lock) {
    for (int64_t turn = 0; __atomic_exchange_n(lock, 1, __ATOMIC_ACQUIRE); turn++) spin(turn);
}

static inline void spin_unlock(int32_t *lock) { __atomic_store_n(lock, 0, __ATOMIC_RELEASE); }

/* A caller offers tickets for its loop to idle workers and starts on the loop itself. Threads that
 * finish their own share steal from the ends of the others, and the caller takes back the tickets
 * that nobody picked up. So it never waits for a worker that is asleep, busy or lost in a fork.
 */
#include "pool.h"

#include "float_mode.h"
#include "system.h"

/* Waking a parked worker takes 30-70 us, against 0.3 us for one that spins. */
#define SPIN_NANOSECONDS 1000000
/* Long loops are dealt in chunks, to bound the number of atomic operations. */
#define CHUNKS_PER_THREAD 128
#define STACK_BYTES (8 << 20)

#define LOAD(place) __atomic_load_n(place, __ATOMIC_SEQ_CST)
#define STORE(place, value) __atomic_store_n(place, value, __ATOMIC_SEQ_CST)
#define OWN_CACHE_LINE __attribute__((aligned(128)))

typedef struct Loop Loop;

/* One thread's part in a loop. */
typedef struct OWN_CACHE_LINE {
    uint64_t chunks; /* Those left of its share: the first in the low half, the end in the high. */
    const Loop *loop;
    struct Worker *worker;
    int32_t thread;
    int32_t done;
} Ticket;

struct Loop {
    kiln_work *work;
    const void *arguments;
    int64_t count, chunk_items;
    int32_t threads;
    Ticket *tickets;
    uint64_t float_mode; /* The caller's. */
};

typedef struct OWN_CACHE_LINE Worker {
    Ticket *mailbox; /* IDLE, BUSY, QUIT, or a ticket on offer. */
    int32_t parked;
    pthread_t thread;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
} Worker;

#define IDLE ((Ticket *)0)
#define BUSY ((Ticket *)1)
#define QUIT ((Ticket *)2)

static Worker workers[POOL_MAX_THREADS - 1];
static int32_t started, users, watching_forks;
static int32_t roster_lock; /* Held to change the three above. */

static int replace_mail(Worker *worker, Ticket *expected, Ticket *mail) {
    return __atomic_compare_exchange_n(&worker->mailbox, &expected, mail, 0, __ATOMIC_SEQ_CST,
                                       __ATOMIC_SEQ_CST);
}

/* Returns a chunk from one end of a share, or -1 when it is used up. */
static int64_t take_chunk(Ticket *share, int from_back) {
    uint64_t left = __atomic_load_n(&share->chunks, __ATOMIC_RELAXED);
    for (;;) {
        uint32_t first = left, end = left >> 32;
        if (first == end) return -1;
        uint64_t rest = from_back ? left - (1ull << 32) : left + 1;
        if (__atomic_compare_exchange_n(&share->chunks, &left, rest, 1, __ATOMIC_RELAXED,
                                        __ATOMIC_RELAXED))
            return from_back ? end - 1 : first;
    }
}

static void work_on(const Loop *loop, int32_t thread) {
    for (int32_t step = 0; step < loop->threads; step++) {
        Ticket *share = &loop->tickets[(thread + step) % loop->threads];
        for (int64_t chunk; (chunk = take_chunk(share, step > 0)) >= 0;) {
            int64_t item = chunk * loop->chunk_items, end = item + loop->chunk_items;
            if (end > loop->count) end = loop->count;
            for (; item < end; item++) loop->work(loop->arguments, item, thread);
        }
    }
}

/* The sender writes the mailbox and then reads `parked`; the worker does the opposite. So at least
 * one of them sees the other, and no wake-up is lost. */
static void park(Worker *worker) {
    pthread_mutex_lock(&worker->mutex);
    STORE(&worker->parked, 1);
    if (LOAD(&worker->mailbox) == IDLE) pthread_cond_wait(&worker->wake, &worker->mutex);
    STORE(&worker->parked, 0);
    pthread_mutex_unlock(&worker->mutex);
}

static int send(Worker *worker, Ticket *mail) {
    if (!replace_mail(worker, IDLE, mail)) return 0;
    if (LOAD(&worker->parked) && __atomic_exchange_n(&worker->parked, 0, __ATOMIC_SEQ_CST)) {
        /* Once the mutex is free, the worker is either waiting or on its way back. */
        pthread_mutex_lock(&worker->mutex);
        pthread_mutex_unlock(&worker->mutex);
        pthread_cond_signal(&worker->wake);
    }
    return 1;
}

static Ticket *receive(Worker *worker) {
    for (;; park(worker)) {
        int64_t deadline = monotonic_nanoseconds() + SPIN_NANOSECONDS;
        for (int64_t turn = 1; turn % 256 || monotonic_nanoseconds() < deadline; turn++) {
            Ticket *mail = LOAD(&worker->mailbox);
            if (mail != IDLE && replace_mail(worker, mail, BUSY)) return mail;
            spin(turn);
        }
    }
}

static void *serve(void *self) {
    Worker *worker = self;
    for (Ticket *ticket; (ticket = receive(worker)) != QUIT;) {
        set_float_mode(ticket->loop->float_mode);
        work_on(ticket->loop, ticket->thread);
        /* Idle first, so that the caller's next loop finds this worker free. */
        __atomic_store_n(&worker->mailbox, IDLE, __ATOMIC_RELEASE);
        __atomic_store_n(&ticket->done, 1, __ATOMIC_RELEASE);
    }
    return 0;
}

static void start_worker(Worker *worker) {
    pthread_attr_t attributes;
    worker->mailbox = IDLE;
    worker->parked = 0;
    pthread_mutex_init(&worker->mutex, 0);
    pthread_cond_init(&worker->wake, 0);
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    if (pthread_create(&worker->thread, &attributes, serve, worker) == 0)
        STORE(&started, started + 1);
    pthread_attr_destroy(&attributes);
}

/* Returns whether worker `number` exists, after starting it if it is the next one. */
static int ensure_worker(int32_t number) {
    if (number < LOAD(&started)) return 1;
    spin_lock(&roster_lock);
    if (number == started) start_worker(&workers[number]);
    spin_unlock(&roster_lock);
    return number < LOAD(&started);
}

void pool_run(kiln_work *work, const void *arguments, int64_t count, int32_t threads,
              int32_t cores) {
    int32_t most_workers = (threads > cores ? threads : cores) - 1;
    if (threads > count) threads = count;
    int64_t chunk_items = (count - 1) / (threads * CHUNKS_PER_THREAD) + 1;
    uint64_t chunks = (count - 1) / chunk_items + 1;
    Ticket tickets[threads];
    Loop loop = {work, arguments, count, chunk_items, threads, tickets, get_float_mode()};
    for (int32_t thread = 0; thread < threads; thread++) {
        uint64_t first = chunks * thread / threads, end = chunks * (thread + 1) / threads;
        tickets[thread].chunks = first | end << 32;
        tickets[thread].loop = &loop;
        tickets[thread].thread = thread;
        tickets[thread].done = 0;
    }

    int32_t offered = 1;
    for (int32_t next = 0; offered < threads && next < most_workers && ensure_worker(next); next++)
        if (send(&workers[next], &tickets[offered])) tickets[offered++].worker = &workers[next];

    work_on(&loop, 0);

    for (Ticket *ticket = tickets + 1; ticket < tickets + offered; ticket++) {
        if (LOAD(&ticket->done) || replace_mail(ticket->worker, ticket, IDLE)) continue;
        for (int64_t turn = 0; !LOAD(&ticket->done); turn++) spin(turn);
    }
}

/* Threads do not survive a fork. The child starts its own when it needs them. */
static void forget_workers(void) { started = roster_lock = 0; }

void pool_join(void) {
    spin_lock(&roster_lock);
    if (!watching_forks) watching_forks = pthread_atfork(0, 0, forget_workers) == 0;
    users++;
    spin_unlock(&roster_lock);
}

void pool_leave(void) {
    spin_lock(&roster_lock);
    if (--users == 0) {
        for (Worker *worker = workers; worker < workers + started; worker++) send(worker, QUIT);
        for (Worker *worker = workers; worker < workers + started; worker++) {
            pthread_join(worker->thread, 0);
            pthread_cond_destroy(&worker->wake);
            pthread_mutex_destroy(&worker->mutex);
        }
        STORE(&started, 0);
    }
    spin_unlock(&roster_lock);
}

/* The guest program. It lets guest.py read and write its memory and call its functions, by
 * messages on its standard input and output. */
#include "services.h"

long read(int, void *, unsigned long);
long write(int, const void *, unsigned long);
void _exit(int);
void *dlsym(void *, const char *);

enum { READ, WRITE, CALL, RESUME }; /* Commands. */
enum { RETURNED, REQUESTED };       /* Events. */

typedef int64_t Function(int64_t, int64_t, int64_t, int64_t, int64_t, int64_t);

static void transfer(int sending, void *place, int64_t bytes) {
    for (long moved; bytes > 0; bytes -= moved, place = (char *)place + moved) {
        moved = sending ? write(1, place, bytes) : read(0, place, bytes);
        if (moved <= 0) _exit(0);
    }
}

static void report(int64_t event, int64_t value) { transfer(1, (int64_t[]){event, value}, 16); }

static void obey(void) {
    for (;;) {
        int64_t words[8]; /* A command, an address, and a size or six arguments. */
        transfer(0, words, sizeof words);
        if (words[0] == RESUME) return;
        if (words[0] == CALL) {
            Function *function = (Function *)words[1];
            report(RETURNED, function(words[2], words[3], words[4], words[5], words[6], words[7]));
        } else {
            transfer(words[0] == READ, (void *)words[1], words[2]);
        }
    }
}

static void answer(kiln_request *request) {
    report(REQUESTED, (int64_t)request);
    obey();
}

#ifdef __x86_64__
__attribute__((force_align_arg_pointer)) /* No return address is on the stack. */
#endif
void start(void) {
    static char notepad[4096];
    transfer(1, (void *[]){dlsym, answer, notepad}, 24);
    obey();
    _exit(0);
}

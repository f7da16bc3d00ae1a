/* Keeps signals waiting while the main thread changes the task graph.
 *
 * Python runs a signal's handler between any two statements, and the handler may raise, as Ctrl-C's does. The graph itself is
 * compiled code, which runs no handlers, but it calls Python: to post a message, say. An exception between posting a request and
 * noting it would leave a buffer in MPI's hands that nobody tracks.
 *
 * Two simpler ways do not work. Blocking signals in the main thread only has another thread receive them, which marks the Python
 * handler as due all the same. And wrapping the handlers with signal.signal would be noticed: asyncio and trio handle Ctrl-C only
 * while they find the default one there.
 *
 * So ours goes in front of Python's at the level of C, where no program sees it. What is left: signal.signal puts Python's back,
 * and until the progress thread's next tick that signal is not deferred. Its exception then fails the task that it lands in.
 */
#include <signal.h>

#include "runtime.h"

static atomic_int holds;
static _Atomic uint64_t deferred, interrupts;
/* Python has one C function for all signals. */
static void (*pythons_handler)(int);
static uint64_t replaced;

static uint64_t bit_of(int number) { return UINT64_C(1) << (number - 1); }

static void on_signal(int number) {
    uint64_t bit = bit_of(number);
    interrupts += number == SIGINT;
    /* A second Ctrl-C gets through, in case the code that holds the first one back is stuck. */
    bool is_insistent = (atomic_fetch_or(&deferred, bit) & bit) && number == SIGINT;
    if ((is_insistent || !holds) && (atomic_fetch_and(&deferred, ~bit) & bit)) pythons_handler(number);
}

static bool replace_handler(int number, void (*expected)(int), void (*handler)(int)) {
    struct sigaction action;
    if (sigaction(number, NULL, &action) || (action.sa_flags & SA_SIGINFO) || action.sa_handler != expected) return false;
    action.sa_handler = handler;
    return sigaction(number, &action, NULL) == 0;
}

bool aa_knows_pythons_handler(void) { return pythons_handler != NULL; }

bool aa_has_plain_handler(int number) {
    struct sigaction action;
    if (sigaction(number, NULL, &action) || (action.sa_flags & SA_SIGINFO)) return false;
    return action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;
}

void aa_learn_pythons_handler(int number) {
    struct sigaction action;
    if (sigaction(number, NULL, &action) == 0) pythons_handler = action.sa_handler;
}

/* Only Python's own handler is replaced: another library's may call the one that it found, which could be ours. */
void aa_defer_signal(int number) {
    if (pythons_handler && replace_handler(number, pythons_handler, on_signal)) replaced |= bit_of(number);
}

void aa_restore_signals(void) {
    for (int number = 1; number <= 64; number++)
        if (replaced & bit_of(number)) replace_handler(number, on_signal, pythons_handler);
    replaced = 0;
}

void aa_hold_signals(void) { holds++; }

uint64_t aa_release_signals(void) { return --holds || !deferred ? 0 : atomic_exchange(&deferred, 0); }

void aa_signals_reset(void) {
    holds = 0;
    deferred = 0;
}

uint64_t aa_interrupts(void) { return interrupts; }

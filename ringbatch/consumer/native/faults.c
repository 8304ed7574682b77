/* Prints one line before a segmentation fault in a watched range ends the process. Python can't do that: its signal
   handlers don't get the address, and a ctypes callback needs the GIL, which the faulting thread may never get. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <signal.h>
#include <stdatomic.h>
#include <ucontext.h>
#include <unistd.h>

/* Changed only under the GIL, and reused instead of freed, so a handler on any thread can walk the list. */
typedef struct Range {
    _Atomic uintptr_t start, size;
    struct Range *next;
    char line[512];
} Range;

static Range *_Atomic ranges;
enum { SILENT, PRINTING, PRINTED };
static atomic_int progress;

/* A later handler, such as faulthandler's, passes a fault on by raising the signal again, without its address.
   The kernel still gives the thread's last fault in the context. */
static uintptr_t fault_address(const siginfo_t *info, const ucontext_t *context) {
    if (info->si_code > 0) return (uintptr_t)info->si_addr;
#if defined(__x86_64__)
    return (uintptr_t)context->uc_mcontext.gregs[REG_CR2];
#elif defined(__aarch64__)
    return (uintptr_t)context->uc_mcontext.fault_address;
#else
    (void)context;
    return 0;
#endif
}

static int explain(uintptr_t address) {
    Range *range = ranges;
    while (range && address - range->start >= range->size) range = range->next;
    if (!range) return 0;
    int expected = SILENT;
    if (atomic_compare_exchange_strong(&progress, &expected, PRINTING)) {
        while (write(STDERR_FILENO, range->line, strlen(range->line)) < 0 && errno == EINTR) {}
        progress = PRINTED;
    }
    while (progress != PRINTED) {} /* OpenMP threads fault together, and none may end the process before the line. */
    return 1;
}

static void handle(const struct sigaction *earlier, siginfo_t *info, void *context) {
    int fatal = explain(fault_address(info, context)), sent = info->si_code <= 0;
    if (earlier->sa_handler == SIG_DFL) fatal = 1;
    else if (earlier->sa_handler == SIG_IGN) fatal |= !sent;
    else if (earlier->sa_flags & SA_SIGINFO) earlier->sa_sigaction(SIGSEGV, info, context);
    else earlier->sa_handler(SIGSEGV);
    if (!fatal) return;
    signal(SIGSEGV, SIG_DFL);
    if (sent) raise(SIGSEGV); /* A real fault comes again on return, so a core dump shows its place. */
}

/* Some handlers replace ours for good, as in a DataLoader's worker, so ours goes on top again with each new range.
   Others pass faults back to ours. To make no loop with those, each turn has a function of its own. */
enum { TURNS = 4 };
static struct sigaction earlier[TURNS];
#define HANDLER(n) \
    static void handler##n(int Py_UNUSED(number), siginfo_t *info, void *at) { handle(&earlier[n], info, at); }
HANDLER(0) HANDLER(1) HANDLER(2) HANDLER(3)
static void (*const handlers[TURNS])(int, siginfo_t *, void *) = {handler0, handler1, handler2, handler3};

static void install(void) {
    static int turn;
    struct sigaction action;
    if (turn == TURNS || sigaction(SIGSEGV, NULL, &action)) return;
    for (int n = 0; n < turn; n++)
        if (action.sa_sigaction == handlers[n]) return;
    earlier[turn] = action;
    action.sa_sigaction = handlers[turn++];
    action.sa_flags |= SA_SIGINFO; /* The earlier handler keeps its mask, its stack and its other flags. */
    sigaction(SIGSEGV, &action, NULL);
}

static PyObject *watch(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long start, size;
    const char *line;
    if (!PyArg_ParseTuple(args, "kks", &start, &size, &line)) return NULL;
    Range *range = ranges;
    while (range && range->size) range = range->next;
    if (!range) {
        if (!(range = calloc(1, sizeof *range))) return PyErr_NoMemory();
        range->next = ranges;
        ranges = range;
    }
    snprintf(range->line, sizeof range->line, "%s\n", line);
    range->start = start;
    range->size = size;
    install();
    Py_RETURN_NONE;
}

static PyObject *forget(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long start;
    if (!PyArg_ParseTuple(args, "k", &start)) return NULL;
    for (Range *range = ranges; range; range = range->next)
        if (range->start == start) range->size = 0;
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"watch", watch, METH_VARARGS, NULL}, {"forget", forget, METH_VARARGS, NULL}, {0}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModule_Create(&module); }

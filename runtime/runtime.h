/* What the C files of minidynamo._runtime share. Read them in this order:
 *
 *   hook.c        the PEP 523 frame hook, and the callable that switches it on
 *   trampoline.c  runs one frame: cache lookup, rewritten frame, hand-offs at graph breaks
 *   guards.c      a cache entry, and the small machine that checks its guards
 *   commit.c      makes the writes of a segment all at once, and keeps Ctrl-C waiting meanwhile
 *   tensor.c      the guard on a tensor's metadata
 *   stack.c       turns the end of the C stack into a RecursionError
 *   module.c      the table of what Python can call, and a few small accessors
 *   cpython.h     everything that differs between CPython versions
 *
 * Dynamo's counterparts are eval_frame.c, extra_state.cpp and guards.cpp in torch/csrc/dynamo.
 */
#ifndef MINIDYNAMO_RUNTIME_H
#define MINIDYNAMO_RUNTIME_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <structmember.h>

#ifdef _MSC_VER
#define _Thread_local __declspec(thread)
#endif
#ifdef __GNUC__
#pragma GCC visibility push(hidden) /* so that these files call each other directly */
#endif

/* A callable that runs `function` with the hook on, or with it off if `compiler` is None. For
 * a method of a compiled module, `compiler` is a tuple of what the hook waits for instead: the
 * module's `__call__`, what to call in its place, and a Hooked of its `forward`. */
typedef struct {
    PyObject_HEAD
    PyObject *function;
    PyObject *compiler;  /* called on a cache miss */
    PyObject *key;       /* only cache entries with this key are tried */
    PyObject *root_code; /* compiled even if it belongs to a library */
    vectorcallfunc vectorcall;
} Hooked;

/* The compiled versions of one place in the code: a function's start, or a resume point. */
typedef struct {
    PyObject_HEAD
    PyObject *entries; /* a list of Entry, tried in order */
    char is_library;   /* the hook does not start on such code */
    char is_off_limits; /* nor on anything that such code calls */
} Cache;

typedef struct Instruction Instruction;
typedef int32_t Register;

/* One compiled version: guards, and the rewritten frame that they protect. */
typedef struct {
    PyObject_HEAD
    PyObject *key;
    PyObject *rewritten; /* None means: run uncompiled */
    PyObject *program;   /* owns the constants that `instructions` borrow */
    Instruction *instructions;
    Py_ssize_t instruction_count;
    Register *outputs; /* the registers that `rewritten` takes as its arguments */
    Py_ssize_t output_count;
} Entry;

/* The one instruction that runs natively at a graph break, and the caches of its ways out. */
typedef struct {
    PyObject_HEAD
    PyObject *code;
    PyObject *exits;
    char is_unhooked; /* whether what it calls runs uncompiled */
} BreakStub;

/* What guards can see of a frame. All borrowed. */
typedef struct {
    PyObject *function;
    PyObject *const *values;
    Py_ssize_t count;
} Inputs;

/* One frame, on its way through its segments. */
typedef struct {
    Hooked *hooked;
    PyObject *function;
    PyObject *witness; /* NULL, or while somebody watches, a `Call` of minidynamo/views/watching.py */
} Call;

typedef struct TensorSpec TensorSpec;

extern PyTypeObject HookedType, CacheType, EntryType, BreakStubType;
extern PyObject *MISSING, *RUN_UNCOMPILED, *this_module;
extern PyObject *RUN_UNHOOKED; /* like RUN_UNCOMPILED, and what the frame calls is not compiled either */
extern PyObject *observer; /* a context variable */

/* hook.c */
int hook_init(void);
Hooked *switch_hook(Hooked *hooked);
PyObject *call_unhooked(PyObject *object, const char *method, const char *format, ...);
Cache *cache_of(PyObject *code);
PyObject *after_fork(PyObject *module, PyObject *unused);
PyObject *set_cache_factory(PyObject *module, PyObject *factory);

/* trampoline.c */
PyObject *run_segment(Call *call, Cache *cache, Inputs inputs);
bool is_handoff(PyObject *result);
PyObject *follow_handoffs(Call *call, PyObject *handoff);

/* guards.c */
int run_if_guards_pass(Entry *entry, Inputs inputs, PyObject **result);

/* commit.c */
extern unsigned long interrupts_held_by;
PyObject *commit(PyObject *module, PyObject *args);
PyObject *hold_interrupts(PyObject *module, PyObject *unused);
void release_interrupts(void);

/* module.c */
int traverse_members(PyObject *self, visitproc visit, void *arg);
void dealloc_members(PyObject *self);

/* stack.c */
bool stack_has_room(void);

/* tensor.c */
PyObject *set_tensor_type(PyObject *module, PyObject *args);
TensorSpec *tensor_spec_new(PyObject *description);
int tensor_matches(TensorSpec *spec, PyObject *tensor);

#ifdef __GNUC__
#pragma GCC visibility pop
#endif
#endif

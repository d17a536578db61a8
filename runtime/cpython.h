/* Everything in the C runtime that depends on the version of CPython. Include it first. */
#ifndef MINIDYNAMO_CPYTHON_H
#define MINIDYNAMO_CPYTHON_H

/* The layout of a frame is private to CPython, so we build as one of its own modules would. */
#define Py_BUILD_CORE_MODULE
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#if PY_VERSION_HEX < 0x030B0000 || PY_VERSION_HEX >= 0x030F0000 || defined(Py_GIL_DISABLED)
#error "minidynamo supports CPython 3.11, 3.12, 3.13 and 3.14 with the GIL"
#endif

#define PYTHON_3_12 (PY_VERSION_HEX >= 0x030C0000)
#define PYTHON_3_13 (PY_VERSION_HEX >= 0x030D0000)
#define PYTHON_3_14 (PY_VERSION_HEX >= 0x030E0000)

#ifdef __GNUC__
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter" /* in CPython's private headers */
#pragma GCC diagnostic ignored "-Wsign-compare"
#endif
#include <internal/pycore_frame.h>
#include <internal/pycore_runtime.h>
#if PYTHON_3_14
#include <internal/pycore_interpframe.h>
#include <internal/pycore_stackref.h>
#endif
#ifdef __GNUC__
#pragma GCC diagnostic pop
#endif

/* The identity of the one thread in which Python runs signal handlers. */
#define MAIN_THREAD (_PyRuntime.main_thread)

#if PYTHON_3_13
PyAPI_FUNC(void) _PyEval_FrameClearAndPop(PyThreadState *, _PyInterpreterFrame *);
#endif

#if !PYTHON_3_12
#define PyUnstable_Eval_RequestCodeExtraIndex _PyEval_RequestCodeExtraIndex
#define PyUnstable_Code_GetExtra _PyCode_GetExtra
#define PyUnstable_Code_SetExtra _PyCode_SetExtra

static inline PyObject *PyErr_GetRaisedException(void) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    if (traceback) PyException_SetTraceback(value, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return value;
}
#endif

/* A new reference to the target of a weak reference, or NULL if it is dead. */
static inline PyObject *weak_target(PyObject *reference) {
#if PYTHON_3_13
    PyObject *target;
    return PyWeakref_GetRef(reference, &target) == 1 ? target : NULL;
#else
    PyObject *target = PyWeakref_GET_OBJECT(reference);
    return target == Py_None ? NULL : Py_NewRef(target);
#endif
}

static inline PyCodeObject *frame_code(_PyInterpreterFrame *frame) {
#if PYTHON_3_13
    return _PyFrame_GetCode(frame);
#else
    return frame->f_code;
#endif
}

static inline PyObject *frame_function(_PyInterpreterFrame *frame) {
#if PYTHON_3_14
    return PyStackRef_AsPyObjectBorrow(frame->f_funcobj);
#elif PYTHON_3_12
    return frame->f_funcobj;
#else
    return (PyObject *)frame->f_func;
#endif
}

static inline PyObject *frame_argument(_PyInterpreterFrame *frame, int index) {
#if PYTHON_3_14
    return PyStackRef_AsPyObjectBorrow(frame->localsplus[index]);
#else
    return frame->localsplus[index];
#endif
}

static inline void frame_release_argument(_PyInterpreterFrame *frame, int index) {
#if PYTHON_3_14
    PyStackRef_CLEAR(frame->localsplus[index]);
#else
    Py_CLEAR(frame->localsplus[index]);
#endif
}

/* Dispose of a fresh frame that will not run. Keeps any pending exception. */
static inline void frame_discard(PyThreadState *thread, _PyInterpreterFrame *frame) {
#if PYTHON_3_13
    _PyEval_FrameClearAndPop(thread, frame);
#elif PYTHON_3_12
    /* The callee must pop the frame, but the function for that is not exported. So have the
     * interpreter throw into it, unseen by debuggers. On 3.13 the same trick leaks. */
    PyObject *pending = PyErr_GetRaisedException();
    PyErr_SetNone(PyExc_GeneratorExit);
    PyThreadState_EnterTracing(thread);
    Py_XDECREF(_PyEval_EvalFrameDefault(thread, frame, 1));
    PyThreadState_LeaveTracing(thread);
    PyErr_SetRaisedException(pending);
#else
    (void)thread, (void)frame; /* The caller pops it. */
#endif
}

/* What tells one greenlet from another: the first block of memory for its frames, which it keeps
 * until it ends. NULL before its first frame. */
static inline const void *frame_stack(PyThreadState *thread) {
    _PyStackChunk *chunk = thread->datastack_chunk;
    while (chunk && chunk->previous) chunk = chunk->previous;
    return chunk;
}

/* Let this thread's Python calls nest deeper (or, with a negative number, less deep). */
static inline void extend_recursion_limit(PyThreadState *thread, int frames) {
#if PYTHON_3_12
    thread->py_recursion_remaining += frames;
#else
    thread->recursion_remaining += frames;
#endif
}

#endif

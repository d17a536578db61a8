/* Makes the writes of a segment, all at once. minidynamo/rewrite/commit.py prints the calls.
 *
 * This is C because CPython lets other threads and signal handlers run between any two calls that
 * Python code makes, and nothing may come between the check of a value and the write over it.
 */
#include "cpython.h"
#include "runtime.h"

/* Python runs signal handlers only in its main thread. So while no thread counts as that, Ctrl-C
 * waits. This is the main thread if it is waiting so, and else 0. */
unsigned long interrupts_held_by;

PyObject *hold_interrupts(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    if (MAIN_THREAD == PyThread_get_thread_ident()) {
        interrupts_held_by = MAIN_THREAD;
        MAIN_THREAD = 0;
    }
    Py_RETURN_NONE;
}

static int handle_signals(void *Py_UNUSED(argument)) { return PyErr_CheckSignals(); }

/* When the rewritten frame has returned. A signal that came meanwhile is handled by the next Python
 * code that runs, which has the right `finally` blocks open. */
void release_interrupts(void) {
    if (interrupts_held_by != PyThread_get_thread_ident()) return;
    MAIN_THREAD = interrupts_held_by;
    interrupts_held_by = 0;
    Py_AddPendingCall(handle_signals, NULL);
}

/* Make the call (function, *arguments) that a tuple holds from `start` on. */
static PyObject *call_from(PyObject *tuple, Py_ssize_t start) {
    if (!PyTuple_Check(tuple) || PyTuple_GET_SIZE(tuple) <= start) {
        return PyErr_Format(PyExc_TypeError, "expected a tuple with a function, not %R", tuple);
    }
    PyObject **items = PySequence_Fast_ITEMS(tuple) + start;
    return PyObject_Vectorcall(items[0], items + 1, PyTuple_GET_SIZE(tuple) - start - 1, NULL);
}

/* Whether (expected, function, *arguments) still holds. A load that fails gives MISSING. */
static int holds(PyObject *premise) {
    PyObject *found = call_from(premise, 1);
    if (!found && (PyErr_ExceptionMatches(PyExc_TypeError) || !PyErr_ExceptionMatches(PyExc_Exception))) return -1;
    PyErr_Clear();
    PyObject *expected = PyTuple_GET_ITEM(premise, 0);
    bool are_ints = found && PyLong_CheckExact(found) && PyLong_CheckExact(expected);
    int result = are_ints ? PyObject_RichCompareBool(found, expected, Py_EQ) : (found ? found : MISSING) == expected;
    Py_XDECREF(found);
    return result;
}

/* commit(writes, premises=()) makes the writes and returns True, unless a premise has failed. */
PyObject *commit(PyObject *module, PyObject *args) {
    PyObject *writes, *premises = NULL;
    if (!PyArg_ParseTuple(args, "O!|O!", &PyList_Type, &writes, &PyList_Type, &premises)) return NULL;
    for (Py_ssize_t i = 0; premises && i < PyList_GET_SIZE(premises); i++) {
        int status = holds(PyList_GET_ITEM(premises, i));
        if (status != 1) return status ? NULL : Py_NewRef(Py_False);
    }
    Py_DECREF(hold_interrupts(module, NULL));
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(writes); i++) {
        PyObject *result = call_from(PyList_GET_ITEM(writes, i), 0);
        if (!result) return NULL;
        Py_DECREF(result);
    }
    Py_RETURN_TRUE;
}

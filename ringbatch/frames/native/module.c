/* The streaming copy of ringbatch_copy.h, and a memory fence, for Python. */
#include <Python.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "../../include/ringbatch_copy.h"

static PyObject *copy(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    Py_buffer target, source;
    if (count != 2) return PyErr_Format(PyExc_TypeError, "copy takes a target and a source");
    if (PyObject_GetBuffer(arguments[0], &target, PyBUF_WRITABLE)) return NULL;
    if (PyObject_GetBuffer(arguments[1], &source, PyBUF_SIMPLE)) {
        PyBuffer_Release(&target);
        return NULL;
    }
    if (target.len == source.len) {
        Py_BEGIN_ALLOW_THREADS;
        if (target.buf != source.buf) rb_copy(target.buf, source.buf, (size_t)source.len);
        Py_END_ALLOW_THREADS;
    } else {
        PyErr_Format(PyExc_ValueError, "can't copy %zd bytes to %zd", source.len, target.len);
    }
    PyBuffer_Release(&source);
    PyBuffer_Release(&target);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *fence(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    Py_RETURN_NONE;
}

/* On the Xeons of family 6, model 85 (Skylake and its heirs), a core streams no faster than it copies. */
static PyObject *streams_slowly(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
#ifdef __x86_64__
    unsigned signature, b, c, d;
    if (__get_cpuid(1, &signature, &b, &c, &d) && (signature & 0x0fff0ff0) == 0x00050650) Py_RETURN_TRUE;
#endif
    Py_RETURN_FALSE;
}

static PyMethodDef functions[] = {
    {"copy", (PyCFunction)(void (*)(void))copy, METH_FASTCALL, NULL},
    {"fence", fence, METH_NOARGS, NULL},
    {"streams_slowly", streams_slowly, METH_NOARGS, NULL},
    {0},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) { return PyModule_Create(&definition); }

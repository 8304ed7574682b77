/* ringbatch.transform._native. It checks that a plan stays inside the arrays that it is given, and runs a kernel. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernels.h"

static Kernel kernels[MAX_KERNELS];
static int kernel_count;

static bool box_fits(const int size[2], const int start[2], const int box[2]) {
    for (int axis = 0; axis < 2; axis++)
        if (size[axis] < 1 || size[axis] > 1 << 28 || start[axis] < 0 || box[axis] < 1 ||
            box[axis] > size[axis] - start[axis])
            return false;
    return true;
}

static bool plan_fits(const Plan *plan, Py_ssize_t planes) {
    int flags = plan->halved[0] | plan->halved[1] | plan->red_site[0] | plan->red_site[1] | plan->mirrored[0] |
                plan->mirrored[1] | plan->cubic | plan->antialias;
    return !(flags & ~1) && (unsigned)plan->kind <= BAYER && (unsigned)plan->sample_type <= FLOAT32 &&
           (unsigned)plan->frame_type <= BFLOAT16 && planes == (plan->kind == RGB || plan->kind == YUV ? 3 : 1) &&
           (plan->channels == 3 || (plan->channels == 1 && !plan->reversed)) &&
           (plan->kind != BAYER || (plan->size[DOWN] > 1 && plan->size[ACROSS] > 1)) &&
           box_fits(plan->size, plan->source_start, plan->source_size) &&
           box_fits(plan->resized, plan->skip, plan->target_size) &&
           box_fits(plan->frame_size, plan->target_start, plan->target_size);
}

static bool take_plane(Job *job, int index, const Py_buffer *view) {
    const Plan *plan = &job->plan;
    if (view->ndim != 2 || view->itemsize != bytes_of(plan->sample_type)) return false;
    for (int axis = 0; axis < 2; axis++) {
        int halved = index && plan->kind == YUV && plan->halved[axis];
        if (view->shape[axis] != (plan->size[axis] + halved) >> halved) return false;
    }
    job->in[index] = (Plane){view->buf, view->strides[0], view->strides[1]};
    return true;
}

static bool take_frame(Job *job, const Py_buffer *view) {
    const Plan *plan = &job->plan;
    if (view->ndim != 3 || view->itemsize != bytes_of(plan->frame_type) || view->shape[0] != plan->channels ||
        view->shape[1] != plan->frame_size[DOWN] || view->shape[2] != plan->frame_size[ACROSS])
        return false;
    job->out = (Plane){view->buf, view->strides[1], view->strides[2]};
    job->channel_step = view->strides[0];
    return true;
}

static PyObject *convert(PyObject *Py_UNUSED(module), PyObject *given) {
    const char *plan;
    Py_ssize_t plan_bytes;
    PyObject *planes, *frame;
    int kernel, streaming;
    if (!PyArg_ParseTuple(given, "y#O!Oip", &plan, &plan_bytes, &PyTuple_Type, &planes, &frame, &kernel, &streaming))
        return NULL;
    Job job = {0};
    Py_buffer views[4];
    int held = 0, count = (int)PyTuple_GET_SIZE(planes);
    bool fits = plan_bytes == sizeof job.plan && kernel >= 0 && kernel < kernel_count &&
                plan_fits(memcpy(&job.plan, plan, sizeof job.plan), PyTuple_GET_SIZE(planes));
    for (; fits && held <= count; held++) {
        PyObject *array = held < count ? PyTuple_GET_ITEM(planes, held) : frame;
        if (PyObject_GetBuffer(array, &views[held], held < count ? PyBUF_STRIDED_RO : PyBUF_STRIDED)) break;
        fits = held < count ? take_plane(&job, held, &views[held]) : take_frame(&job, &views[held]);
    }
    if (!fits) {
        PyErr_SetString(PyExc_ValueError, "the plan doesn't fit the arrays");
    } else if (held > count) {
        PyThreadState *state = PyEval_SaveThread();
        bool done = kernels[kernel].convert(&job, streaming);
        PyEval_RestoreThread(state);
        if (!done) PyErr_NoMemory();
    }
    while (held) PyBuffer_Release(&views[--held]);
    if (PyErr_Occurred()) return NULL;
    Py_RETURN_NONE;
}

static PyObject *kernel_names(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(given)) {
    PyObject *names = PyList_New(kernel_count);
    for (int index = 0; names && index < kernel_count; index++) {
        PyObject *name = PyUnicode_FromString(kernels[index].name);
        if (name) PyList_SET_ITEM(names, index, name);
        else Py_CLEAR(names);
    }
    return names;
}

static PyMethodDef functions[] = {
    {"convert", convert, METH_VARARGS, NULL},
    {"kernels", kernel_names, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "ringbatch.transform._native", .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) {
    kernel_count = list_kernels(kernels);
    return PyModule_Create(&module);
}

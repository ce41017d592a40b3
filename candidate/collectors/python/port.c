/* CPython 3.10 or later as a collector port, through its stable interface.
 *
 * An object is an instance of a class written in Python, whose base class here holds its id and its data and sees it
 * freed. A reference is a borrowed pointer. The cycle collector is off, except where the trace lets it work. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <dlfcn.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../link.h"
#include "code.h"
#include "lma_port.h"

struct python_slot { int number; void *function; };
struct python_spec { const char *name; int size, item_size; unsigned flags; struct python_slot *slots; };
struct python_method { const char *name; void *(*function)(void *, void *); int flags; const char *doc; };

#define PYTHON_FUNCTIONS(X) \
    X(void, Py_InitializeEx, (int)) \
    X(const char *, Py_GetVersion, (void)) \
    X(void, Py_IncRef, (void *)) \
    X(void, Py_DecRef, (void *)) \
    X(int, PyGC_Enable, (void)) \
    X(int, PyGC_Disable, (void)) \
    X(void *, PyType_FromSpec, (struct python_spec *)) \
    X(void *, PyType_GetSlot, (void *, int)) \
    X(void *, PyObject_Type, (void *)) \
    X(void *, PyCFunction_NewEx, (struct python_method *, void *, void *)) \
    X(void *, PyImport_AddModule, (const char *)) \
    X(int, PyObject_SetAttrString, (void *, const char *, void *)) \
    X(void *, PyObject_CallMethod, (void *, const char *, const char *, ...)) \
    X(void *, PyModule_GetDict, (void *)) \
    X(void *, Py_CompileString, (const char *, const char *, int)) \
    X(void *, PyEval_EvalCode, (void *, void *, void *)) \
    X(void *, Py_BuildValue, (const char *, ...)) \
    X(void *, PyUnicode_AsUTF8AndSize, (void *, size_t *)) \
    X(void, PyErr_Print, (void))
PYTHON_FUNCTIONS(LMA_DECLARE)

/* From Python.h. */
enum { PY_TP_DEALLOC = 52, PY_TP_FREE = 74, PY_TPFLAGS_BASETYPE = 1 << 10, PY_METH_O = 8, PY_FILE_INPUT = 257 };

struct python_object {
    void *head[4]; /* room for a PyObject of any build */
    uint64_t id;
    void *data;
};

static struct {
    const struct lma_host *host;
    const struct lma_runtime_host *runtime;
    void *module, *none;
    int *skips_site;
    int way, is_eager;
} python;

const char *lma_python_link(lma_find find, void *library)
{
    PYTHON_FUNCTIONS(LMA_LINK)
    python.skips_site = find(library, "Py_NoSiteFlag");
    return NULL;
}

static void python_deallocate(struct python_object *object)
{
    void *type = PyObject_Type(object);
    if (object->id)
        python.host->freed(object->id);
    free(object->data);
    ((void (*)(void *))PyType_GetSlot(type, PY_TP_FREE))(object);
    /* One is the object's own. */
    Py_DecRef(type), Py_DecRef(type);
}

static void *python_finalized(void *unused, void *object)
{
    (void)unused;
    python.host->finalized(((struct python_object *)object)->id);
    return Py_BuildValue("");
}

static void *python_fail(void *unused, void *text)
{
    (void)unused;
    python.runtime->failed(PyUnicode_AsUTF8AndSize(text, NULL));
    return Py_BuildValue("");
}

/* Gives a call's result as a borrowed reference, which something else has to be holding. */
static lma_ref python_borrow(void *result)
{
    if (!result) {
        PyErr_Print();
        python.runtime->failed("Python code has raised an exception");
    }
    Py_DecRef(result);
    return result == python.none ? NULL : result;
}

#define PYTHON_CALL(...) PyObject_CallMethod(python.module, __VA_ARGS__)

/* Makes a call in which the cycle collector may work of its own accord. */
#define PYTHON_CHANGE(call) ({ \
    if (python.is_eager) \
        python.host->worked(), PyGC_Enable(); \
    void *result = call; \
    PyGC_Disable(); \
    result; \
})

static void python_open_runtime(const struct lma_runtime_host *host)
{
    python.runtime = host;
}

/* CPython looks for its standard library beside a program on the PATH, which may belong to another installation. */
static void python_find_home(void)
{
    Dl_info library;
    char *folder = dladdr((void *)Py_GetVersion, &library) ? realpath(library.dli_fname, NULL) : NULL, landmark[4200];
    int major = 0, minor = 0;
    sscanf(Py_GetVersion(), "%d.%d", &major, &minor);
    for (char *slash; folder && (slash = strrchr(folder, '/')) && slash > folder;) {
        *slash = 0;
        snprintf(landmark, sizeof landmark, "%s/lib/python%d.%d/os.py", folder, major, minor);
        if (access(landmark, R_OK) == 0)
            setenv("PYTHONHOME", folder, 0);
    }
    free(folder);
}

/* Python exits if it cannot start, as without its standard library. That is no fault of its collector. */
static jmp_buf *python_is_starting;

static void python_catch_exit(void)
{
    if (python_is_starting)
        longjmp(*python_is_starting, 1);
}

static int python_start(void)
{
    static jmp_buf start;
    atexit(python_catch_exit);
    if (setjmp(start))
        return python_is_starting = NULL, 0;
    python_is_starting = &start;
    Py_InitializeEx(0);
    return python_is_starting = NULL, 1;
}

static int python_open(const struct lma_host *host)
{
    static struct python_slot slots[] = {{PY_TP_DEALLOC, (void *)python_deallocate}, {0, NULL}};
    static struct python_spec base = {"lma.Base", sizeof(struct python_object), 0, PY_TPFLAGS_BASETYPE, slots};
    static struct python_method finalized = {"finalized", python_finalized, PY_METH_O, NULL};
    static struct python_method fail = {"fail", python_fail, PY_METH_O, NULL};
    python.host = host;
    setenv("PYTHONHASHSEED", "0", 0);
    /* Poisons what is freed, and checks for writes past the end of a block. */
    if (python.runtime->is_checked)
        setenv("PYTHONMALLOC", "debug", 0);
    if (python.skips_site)
        *python.skips_site = 1;
    python_find_home();
    if (!python_start())
        return LMA_EINVAL;
    PyGC_Disable();
    python.none = Py_BuildValue("");
    python.module = PyImport_AddModule("__main__");
    PyObject_SetAttrString(python.module, "Base", PyType_FromSpec(&base));
    PyObject_SetAttrString(python.module, "finalized", PyCFunction_NewEx(&finalized, NULL, NULL));
    PyObject_SetAttrString(python.module, "fail", PyCFunction_NewEx(&fail, NULL, NULL));
    void *code = Py_CompileString(python_code, "adapter", PY_FILE_INPUT), *globals = PyModule_GetDict(python.module);
    return code && PyEval_EvalCode(code, globals, globals) ? LMA_OK : (PyErr_Print(), LMA_EINVAL);
}

static void python_set_root(uint32_t root, lma_ref target)
{
    python_borrow(PYTHON_CHANGE(PYTHON_CALL("set_root", "IO", root, target ? target : python.none)));
}

static lma_ref python_get_root(uint32_t root)
{
    return python_borrow(PYTHON_CALL("get_root", "(I)", root));
}

static lma_ref python_allocate(const struct lma_request *request)
{
    struct python_object *object =
        PYTHON_CHANGE(PYTHON_CALL("allocate", "iii", request->form, request->slots, request->hold == LMA_WEAK));
    if (!object || !(object->data = malloc(request->size + 1)))
        return python_borrow(object), NULL;
    object->id = request->id;
    memcpy(object->data, request->data, request->size);
    if (request->root != LMA_NO_ROOT)
        python_set_root(request->root, object);
    return object;
}

static void python_collect(int work, uint32_t steps)
{
    enum { OLDEST = 2 };
    python_borrow(PYTHON_CALL("collect", "(i)", work == LMA_FULL ? OLDEST : steps > 0));
}

static lma_ref python_load(lma_ref object, uint16_t slot)
{
    return python_borrow(PYTHON_CALL("load", "Oi", object, slot));
}

static int python_store(lma_ref object, uint16_t slot, lma_ref target)
{
    python_borrow(PYTHON_CHANGE(PYTHON_CALL("store", "OiOi", object, slot, target ? target : python.none, python.way)));
    return LMA_OK;
}

static void python_view(lma_ref reference, struct lma_view *out)
{
    struct python_object *object = reference;
    *out = (struct lma_view){object->id, object, object->data};
}

/* CPython finalizes an object only once in its life, so a second finalizer is declined. */
static int python_set_finalizer(lma_ref object, uint32_t root)
{
    long long number = root == LMA_NO_ROOT ? -1 : (long long)root;
    return python_borrow(PYTHON_CALL("set_finalizer", "OLi", object, number, python.way)) ? LMA_OK : LMA_EINVAL;
}

static void python_set_way(uint8_t way)
{
    python.way = way;
}

/* The parameters are the thresholds of the three generations. */
static void python_tune(uint8_t parameter, uint8_t value)
{
    if (parameter % 3 == 0)
        python.is_eager = value > 0;
    python_borrow(PYTHON_CALL("tune", "ii", parameter, value));
}

static void python_retain(lma_ref object)
{
    Py_IncRef(object);
}

static void python_release(lma_ref object)
{
    Py_DecRef(object);
}

const struct lma_port_collector lma_python_table = {
    .abi_version = LMA_PORT_VERSION,
    .capabilities = LMA_GENERATIONAL | LMA_WEAK_SLOTS | LMA_FINALIZERS | LMA_PINS | LMA_RAW_DATA | LMA_WAYS |
                    LMA_TUNING | LMA_COUNTED,
    .cycles = 1,
    .open = python_open,
    .allocate = python_allocate,
    .collect = python_collect,
    .get_root = python_get_root,
    .set_root = python_set_root,
    .load = python_load,
    .store = python_store,
    .view = python_view,
    .set_finalizer = python_set_finalizer,
};

const struct lma_port_runtime lma_python_runtime = {
    .abi_version = LMA_PORT_VERSION,
    .open = python_open_runtime,
    .set_way = python_set_way,
    .tune = python_tune,
    .retain = python_retain,
    .release = python_release,
};

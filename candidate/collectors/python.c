/* CPython 3.10 or later as a collector port, through its stable interface.
 *
 * An object is an instance of a class written in Python, whose base class here holds its id and its data and sees it
 * freed. A reference is a borrowed pointer. The cycle collector is off, except where the trace lets it work. */
#include <stdlib.h>
#include <string.h>

#include "link.h"
#include "lma_port.h"

struct python_slot { int number; void *function; };
struct python_spec { const char *name; int size, item_size; unsigned flags; struct python_slot *slots; };
struct python_method { const char *name; void *(*function)(void *, void *); int flags; const char *doc; };

#define PYTHON_FUNCTIONS(X) \
    X(void, Py_InitializeEx, (int)) \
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

/* Each class keeps its slots in another of CPython's containers. */
static const char python_code[] =
    "import gc\n"
    "from _weakref import ref\n"
    "roots = {}\n"
    "class InList(Base):\n"
    "    def __init__(self, slots): self.held = [None] * slots\n"
    "    def get(self, slot): return self.held[slot]\n"
    "    def put(self, slot, value): self.held[slot] = value\n"
    "class InDict(InList):\n"
    "    def __init__(self, slots): self.held = dict.fromkeys(range(slots))\n"
    "class InTuple(InList):\n"
    "    def __init__(self, slots): self.held = (None,) * slots\n"
    "    def put(self, slot, value): self.held = (*self.held[:slot], value, *self.held[slot + 1:])\n"
    "class InAttributes(Base):\n"
    "    def __init__(self, slots): pass\n"
    "    def get(self, slot): return getattr(self, f's{slot}', None)\n"
    "    def put(self, slot, value): setattr(self, f's{slot}', value)\n"
    "class InCells(InList):\n"
    "    def get(self, slot): return self.held[slot] and self.held[slot]()\n"
    "    def put(self, slot, value): self.held[slot] = lambda: value\n"
    "def finalize(self):\n"
    "    finalized(self)\n"
    "    if self.root is not None: roots[self.root] = self\n"
    "    if self.deed == 1: cycle = [[] for _ in range(50)]; cycle.append(cycle)\n"
    "    if self.deed == 2: gc.collect()\n"
    "forms = [InList, InDict, InTuple, InAttributes, InCells]\n"
    "finalizing = {form: type('Finalizing', (form,), {'__del__': finalize}) for form in forms}\n"
    "def allocate(form, slots, is_weak):\n"
    "    made = forms[form % len(forms) if slots < 64 else 0](slots)\n"
    "    made.is_weak = is_weak\n"
    "    return made\n"
    "def load(holder, slot):\n"
    "    value = holder.get(slot)\n"
    "    return value() if type(value) is ref else value\n"
    "def store(holder, slot, target, way):\n"
    "    if holder.is_weak and target is not None: target = ref(target, (lambda _: [[]]) if way % 2 else None)\n"
    "    holder.put(slot, target)\n"
    "def set_root(root, target): roots[root] = target\n"
    "def get_root(root): return roots[root]\n"
    "def set_finalizer(holder, root, way):\n"
    "    if type(holder) not in finalizing: return None\n"
    "    holder.root, holder.deed = root if root >= 0 else None, way % 3\n"
    "    holder.__class__ = finalizing[type(holder)]\n"
    "    return holder\n"
    "def collect(generation): gc.collect(generation)\n"
    "def tune(parameter, value):\n"
    "    thresholds = list(gc.get_threshold())\n"
    "    thresholds[parameter % 3] = 256 // max(value, 1) if parameter % 3 == 0 else value\n"
    "    gc.set_threshold(*thresholds)\n"
    "gc.freeze()\n";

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

static int python_open(const struct lma_host *host)
{
    static struct python_slot slots[] = {{PY_TP_DEALLOC, (void *)python_deallocate}, {0, NULL}};
    static struct python_spec base = {"lma.Base", sizeof(struct python_object), 0, PY_TPFLAGS_BASETYPE, slots};
    static struct python_method finalized = {"finalized", python_finalized, PY_METH_O, NULL};
    python.host = host;
    setenv("PYTHONHASHSEED", "0", 0);
    /* Poisons what is freed, and checks for writes past the end of a block. */
    if (python.runtime->is_checked)
        setenv("PYTHONMALLOC", "debug", 0);
    if (python.skips_site)
        *python.skips_site = 1;
    Py_InitializeEx(0);
    PyGC_Disable();
    python.none = Py_BuildValue("");
    python.module = PyImport_AddModule("__main__");
    PyObject_SetAttrString(python.module, "Base", PyType_FromSpec(&base));
    PyObject_SetAttrString(python.module, "finalized", PyCFunction_NewEx(&finalized, NULL, NULL));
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

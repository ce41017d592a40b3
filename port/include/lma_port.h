/* The lma-lab port: the interface for an allocator that does not look like malloc. C99 or later, or C++.
 *
 * Define lma_port_v1, and any of the extension tables. A published table never changes: a new version gets a new
 * name. Each function gets the context of lma_port_v1, and none may be null. */
#ifndef LMA_PORT_H
#define LMA_PORT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined(__GNUC__)
#define LMA_PORT_EXPORT extern __attribute__((visibility("default")))
#else
#define LMA_PORT_EXPORT extern
#endif

/* The abi_version of each table below. */
#define LMA_PORT_VERSION 1

/* A status. The values are those of errno on Linux. */
enum {
    LMA_OK = 0,
    LMA_ENOMEM = 12,   /* there is no memory for it now */
    LMA_EINVAL = 22,   /* this size or alignment is not supported */
    LMA_EOVERFLOW = 75 /* the size overflows when it is rounded up */
};

struct lma_port {
    uint32_t abi_version;
    void *context;
    /* alignment is a power of two, and size may be 0. On failure, sets *out to null. */
    int (*allocate)(void *context, size_t size, size_t alignment, void **out);
    /* address is a live block, never null. */
    void (*deallocate)(void *context, void *address);
};
LMA_PORT_EXPORT const struct lma_port lma_port_v1;

struct lma_port_realloc {
    uint32_t abi_version;
    /* Keeps the contents up to the smaller size. On failure, sets *out to null and leaves the block as it was. */
    int (*reallocate)(void *context, void *address, size_t size, size_t alignment, void **out);
};
LMA_PORT_EXPORT const struct lma_port_realloc lma_port_realloc_v1;

struct lma_port_zeroed {
    uint32_t abi_version;
    /* As allocate, and the block is all zeros. */
    int (*allocate_zeroed)(void *context, size_t size, size_t alignment, void **out);
};
LMA_PORT_EXPORT const struct lma_port_zeroed lma_port_zeroed_v1;

struct lma_port_batch {
    uint32_t abi_version;
    void (*deallocate_all)(void *context, void *const *addresses, size_t count);
};
LMA_PORT_EXPORT const struct lma_port_batch lma_port_batch_v1;

struct lma_port_threads {
    uint32_t abi_version;
    /* Called on each thread before its first call. */
    void (*attach)(void *context);
    /* Called on a thread that exits. Its blocks stay live. */
    void (*detach)(void *context);
};
LMA_PORT_EXPORT const struct lma_port_threads lma_port_threads_v1;

struct lma_port_maintenance {
    uint32_t abi_version;
    /* Tidies up or gives memory back. Live blocks keep their places and contents. */
    void (*maintain)(void *context);
};
LMA_PORT_EXPORT const struct lma_port_maintenance lma_port_maintenance_v1;

struct lma_port_statistics {
    uint32_t abi_version;
    /* How many bytes of a live block may be used: at least those that were asked for. */
    size_t (*usable_size)(void *context, void *address);
};
LMA_PORT_EXPORT const struct lma_port_statistics lma_port_statistics_v1;

/* A garbage collector defines lma_port_collector_v1 in place of all the tables above.
 *
 * The lab is its mutator. Calls overlap only with LMA_CONCURRENT or LMA_OVERLAPPING, and a process has one heap. */

/* A reference to an object, or null. It need only stay valid until the next allocate or collect, which are the only
 * calls that may move or free objects. Across those the lab keeps references in roots alone. */
typedef void *lma_ref;

/* Capabilities. What a collector lacks is never asked of it. */
enum {
    LMA_INCREMENTAL = 1 << 0, /* LMA_START, LMA_MARK and LMA_FINISH */
    LMA_GENERATIONAL = 1 << 1, /* LMA_MINOR */
    LMA_WEAK_SLOTS = 1 << 2,  /* LMA_WEAK */
    LMA_EPHEMERONS = 1 << 3,  /* LMA_EPHEMERON */
    LMA_WEAK_MODES = 1 << 4,  /* set_weak */
    LMA_FINALIZERS = 1 << 5,  /* set_finalizer */
    LMA_CLASSES = 1 << 6,     /* the slot LMA_CLASS */
    LMA_BULK_COPY = 1 << 7,   /* copy */
    LMA_PINS = 1 << 8,        /* pin, which may be null if nothing ever moves */
    LMA_HANDLES = 1 << 9,     /* find */
    LMA_RAW_DATA = 1 << 10,   /* the lab may write to an object's data */
    LMA_THREADS = 1 << 11,    /* calls may come from several threads; publish, attach and detach may be null */
    /* These need lma_port_runtime_v1. */
    LMA_PRESSURE = 1 << 12,   /* it asks may_allocate before it takes memory for itself */
    LMA_WAYS = 1 << 13,       /* set_way */
    LMA_TUNING = 1 << 14,     /* tune */
    LMA_COUNTED = 1 << 15,    /* an object that nothing refers to is freed within the call that made it so, and once */
    /* The end of this file describes these two. Both need LMA_THREADS and retain. */
    LMA_CONCURRENT = 1 << 16, /* it may work beside the mutator */
    LMA_OVERLAPPING = 1 << 17 /* the calls of several mutators may overlap */
};

enum { LMA_START, LMA_MARK, LMA_FINISH, LMA_MINOR, LMA_FULL };

/* How slots hold their targets. An ephemeron has two: a weak key, and a value that is held while the key is
 * reachable. The lab stores a value only under a key, and empties it before it changes the key. */
enum { LMA_STRONG, LMA_WEAK, LMA_EPHEMERON };

/* A strong reference outside the numbered slots: a class or a metatable. */
#define LMA_CLASS UINT16_MAX
#define LMA_NO_ROOT UINT32_MAX

/* What the collector tells the lab, from inside allocate and collect. */
struct lma_host {
    /* The object is gone. Telling twice does no harm. */
    void (*freed)(uint64_t id);
    void (*finalized)(uint64_t id);
    /* This allocate has done some of the work of collecting. */
    void (*worked)(void);
};

struct lma_request {
    uint64_t id;
    const void *data; /* the size bytes that the object starts with */
    uint32_t size;
    uint32_t root;  /* the root that gets the object, or LMA_NO_ROOT */
    uint16_t slots; /* they start as null */
    uint8_t hold;
    uint8_t form; /* any number, by which a collector with several kinds of object chooses one */
};

struct lma_view {
    uint64_t id;
    const void *address; /* the same for all references to one object, until it moves */
    void *data;
};

/* A function that returns a status may decline an object with LMA_EINVAL, and the lab then skips the event. */
struct lma_port_collector {
    uint32_t abi_version;
    uint32_t capabilities;
    /* Garbage is gone after this many LMA_FULL collections. 0 promises nothing, as a conservative collector does. */
    uint32_t cycles;

    int (*open)(const struct lma_host *host);
    /* Null if there is no memory. */
    lma_ref (*allocate)(const struct lma_request *request);
    /* Work that makes no sense now, such as LMA_FINISH outside a cycle, may be left undone. */
    void (*collect)(int work, uint32_t steps);
    /* Roots are numbered from 0 and start as null. One is only read after it was set. */
    lma_ref (*get_root)(uint32_t root);
    void (*set_root)(uint32_t root, lma_ref target);
    lma_ref (*load)(lma_ref object, uint16_t slot);
    int (*store)(lma_ref object, uint16_t slot, lma_ref target);
    void (*view)(lma_ref object, struct lma_view *out);

    /* Each of the others may be null unless a capability names it. */

    /* What load would give, without its barrier. The lab checks the heap through it. */
    lma_ref (*peek)(lma_ref object, uint16_t slot);
    /* The first store to a slot of a strong object, to which nothing else has happened since it was allocated. */
    int (*initialise)(lma_ref object, uint16_t slot, lma_ref target);
    /* Between strong objects. The ranges may overlap. */
    int (*copy)(lma_ref object, uint16_t slot, lma_ref source, uint16_t from, uint16_t count);
    /* An object that no root need reach. Null once the collector has given up on it or on anything that it holds. */
    lma_ref (*find)(uint64_t id);
    int (*pin)(lma_ref object, int is_pinned);
    /* The change may take until the end of the next LMA_FULL. */
    int (*set_weak)(lma_ref object, int is_weak);
    /* The finalizer calls the host's finalized, and puts the object into the root unless that is LMA_NO_ROOT. */
    int (*set_finalizer)(lma_ref object, uint32_t root);
    /* Other threads are about to use the object. */
    int (*publish)(lma_ref object);
    /* For each thread but the one that called open. */
    void (*attach)(void);
    void (*detach)(void);
};
LMA_PORT_EXPORT const struct lma_port_collector lma_port_collector_v1;

/* A collector that is part of a runtime may define lma_port_runtime_v1 as well.
 *
 * It may then collect, and tell the host so, in every call that changes the heap. Such a call leaves valid the
 * references that the lab has retained, or all references if there is no retain. */
struct lma_runtime_host {
    /* 0 if this request for memory is to fail. A call that fails for that reason returns LMA_ENOMEM or null. It leaves
     * its slots all as they were or all as they were to be, and changes nothing else. A finalizer that is due in such
     * a call may be dropped. */
    int (*may_allocate)(void);
    /* One of the runtime's checks of itself has failed. */
    void (*failed)(const char *what);
    /* 0 in a replay that only measures, where costly checks should be left out. */
    int is_checked;
};

/* Each function may be null unless a capability names it. */
struct lma_port_runtime {
    uint32_t abi_version;
    /* Is called before the collector's own open. */
    void (*open)(const struct lma_runtime_host *host);
    /* Any number up to 31, by which the following calls of allocate, set_root, store and set_finalizer choose among the
     * runtime's ways of doing the same thing. It starts as 0. Those that collect, or take long, belong from 16 on. */
    void (*set_way)(uint8_t way);
    /* Any numbers. Parameter 0 is how eagerly it collects of its own accord, and starts as 0. As after collect, no
     * reference need stay valid. */
    void (*tune)(uint8_t parameter, uint8_t value);
    /* The lab retains a reference that it goes on using as soon as it has got it, and once for each object. The one
     * from allocate comes retained. That keeps the object alive. All are released before allocate, collect and tune. */
    void (*retain)(lma_ref object);
    void (*release)(lma_ref object);
};
LMA_PORT_EXPORT const struct lma_port_runtime lma_port_runtime_v1;

/* With LMA_CONCURRENT, the collector works on threads that it has started, or on threads that the lab lends it. Those
 * only call collect, which may overlap any call of a mutator. Between two calls a mutator is at a safepoint, and it
 * holds only what it has retained and the result of its latest call.
 *
 * The lab may check the heap while such a thread is stopped anywhere. So get_root, peek and view must never wait for
 * one, a collector with a read barrier needs peek, and a finalizer sets its root before it tells the host. Only a
 * collection that a mutator asks for counts among the cycles, and that call returns when the collection is over. */

/* With LMA_OVERLAPPING, several mutators may be inside calls at once. No two use the same root, or the slots of the
 * same object, unless both only read. set_way applies to the thread that calls it. A thread releases what it has
 * retained itself, and those references stay valid whatever the others do. The lab checks the heap only while no
 * other mutator is inside an event. */

#ifdef __cplusplus
}
#endif

#endif

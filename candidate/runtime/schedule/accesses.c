/* The functions that -fsanitize=thread makes the compiler call. Each shared access and atomic is a scheduling point. */

/* No other thread looks at the latest frames of this one's stack. */
#define ACCESS(kind, address) if ((uintptr_t)address - (uintptr_t)__builtin_frame_address(0) > 16384) AT(kind, address)

/* Sources that see __SANITIZE_THREAD__ also call the sanitizer's annotations, and some define them. */
#define IGNORED(name) __attribute__((weak)) long name(void) { return 0; }
IGNORED(__tsan_init) IGNORED(__tsan_func_entry) IGNORED(__tsan_func_exit) IGNORED(__tsan_vptr_read)
IGNORED(__tsan_vptr_update) IGNORED(__tsan_ignore_thread_begin) IGNORED(__tsan_ignore_thread_end)
IGNORED(__tsan_acquire) IGNORED(__tsan_release) IGNORED(__tsan_mutex_create) IGNORED(__tsan_mutex_destroy)
IGNORED(__tsan_mutex_pre_lock) IGNORED(__tsan_mutex_post_lock) IGNORED(__tsan_mutex_pre_unlock)
IGNORED(__tsan_mutex_post_unlock) IGNORED(__tsan_mutex_pre_signal) IGNORED(__tsan_mutex_post_signal)
IGNORED(__tsan_mutex_pre_divert) IGNORED(__tsan_mutex_post_divert)
IGNORED(AnnotateHappensBefore) IGNORED(AnnotateHappensAfter) IGNORED(AnnotateBenignRace) IGNORED(AnnotateBenignRaceSized)
IGNORED(AnnotateIgnoreReadsBegin) IGNORED(AnnotateIgnoreReadsEnd) IGNORED(AnnotateIgnoreWritesBegin)
IGNORED(AnnotateIgnoreWritesEnd) IGNORED(AnnotateIgnoreSyncBegin) IGNORED(AnnotateIgnoreSyncEnd)
IGNORED(AnnotateRWLockCreate) IGNORED(AnnotateRWLockCreateStatic) IGNORED(AnnotateRWLockDestroy)
IGNORED(AnnotateRWLockAcquired) IGNORED(AnnotateRWLockReleased) IGNORED(AnnotateNewMemory) IGNORED(AnnotateThreadName)

void __tsan_read_range(void *address, size_t size) { ACCESS(READ, address); }
void __tsan_write_range(void *address, size_t size) { ACCESS(WRITE, address); }
void *__tsan_memcpy(void *to, const void *from, size_t size) { ACCESS(WRITE, to); return memcpy(to, from, size); }
void *__tsan_memmove(void *to, const void *from, size_t size) { ACCESS(WRITE, to); return memmove(to, from, size); }
void *__tsan_memset(void *to, int byte, size_t size) { ACCESS(WRITE, to); return memset(to, byte, size); }
void __tsan_atomic_thread_fence(int order) { AT(WITH(ATOMIC, order), NULL); }
void __tsan_atomic_signal_fence(int order) {}

#define PLAIN(name, kind) void __tsan_##name(void *address) { ACCESS(kind, address); }
#define ACCESSES(bytes) \
    PLAIN(read##bytes, WITH(READ, bytes)) PLAIN(unaligned_read##bytes, WITH(READ, bytes)) PLAIN(volatile_read##bytes, WITH(READ, bytes)) \
    PLAIN(write##bytes, WITH(WRITE, bytes)) PLAIN(unaligned_write##bytes, WITH(WRITE, bytes)) PLAIN(volatile_write##bytes, WITH(WRITE, bytes)) \
    PLAIN(unaligned_volatile_read##bytes, WITH(READ, bytes)) PLAIN(unaligned_volatile_write##bytes, WITH(WRITE, bytes)) \
    PLAIN(read_write##bytes, WITH(WRITE, bytes)) PLAIN(unaligned_read_write##bytes, WITH(WRITE, bytes))
ACCESSES(1) ACCESSES(2) ACCESSES(4) ACCESSES(8) ACCESSES(16)

/* An order that does what a compare-and-swap does when it succeeds, and what it does when it fails. */
static inline int stronger(int success, int failure)
{
    return !failure ? success : success >= __ATOMIC_RELEASE ? __ATOMIC_ACQ_REL : __ATOMIC_ACQUIRE;
}

/* Everything is built on one compare-and-swap, which also exists for 16 bytes. */
#define UPDATE(bits, type, name, result) CHANGE(ATOMIC, bits, type, name, result)
#define CHANGE(kind, bits, type, name, result) \
    type __tsan_atomic##bits##_##name(volatile type *address, type value, int order) { \
        AT(WITH(kind, order), address); \
        for (type old = *address;; old = *address) \
            if (__sync_bool_compare_and_swap(address, old, result)) \
                return old; \
    }
#define SWAP(bits, type, name) \
    int __tsan_atomic##bits##_compare_exchange_##name(volatile type *address, type *expected, type value, int order, int other) { \
        AT(WITH(COMPARE_AND_SWAP, stronger(order, other)), address); \
        type wanted = *expected; \
        return (*expected = __sync_val_compare_and_swap(address, wanted, value)) == wanted; \
    }
#define ATOMICS(bits, type) \
    type __tsan_atomic##bits##_load(const volatile type *address, int order) { \
        typedef char one_instruction __attribute__((vector_size(sizeof(type)), may_alias)); \
        AT(WITH(LOAD, order), address); \
        return (type)*(const volatile one_instruction *)address; \
    } \
    type __tsan_atomic##bits##_compare_exchange_val(volatile type *address, type expected, type value, int order, int other) { \
        AT(WITH(COMPARE_AND_SWAP, stronger(order, other)), address); \
        return __sync_val_compare_and_swap(address, expected, value); \
    } \
    SWAP(bits, type, strong) SWAP(bits, type, weak) \
    CHANGE(STORE, bits, type, store, value) UPDATE(bits, type, exchange, value) UPDATE(bits, type, fetch_add, old + value) \
    UPDATE(bits, type, fetch_sub, old - value) UPDATE(bits, type, fetch_and, old & value) UPDATE(bits, type, fetch_or, old | value) \
    UPDATE(bits, type, fetch_xor, old ^ value) UPDATE(bits, type, fetch_nand, ~(old & value))
ATOMICS(8, uint8_t) ATOMICS(16, uint16_t) ATOMICS(32, uint32_t) ATOMICS(64, uint64_t) ATOMICS(128, unsigned __int128)

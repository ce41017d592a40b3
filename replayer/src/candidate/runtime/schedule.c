/* Linked into a candidate that was compiled with -fsanitize=thread, in place of that sanitizer's runtime. Each shared
 * access, atomic and lock becomes a point at which the controlled scheduler can switch threads. */
#define _GNU_SOURCE
#include <errno.h>
#include <linux/futex.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdint.h>
#include <string.h>
#include <sys/syscall.h>
#include <threads.h>
#include <time.h>
#include <unistd.h>

/* Mirrors Point in observe.rs. */
enum { READ, WRITE, LOAD, STORE, ATOMIC, COMPARE_AND_SWAP, CALL, UNLOCKED, BLOCKED, YIELD };

/* Says whether this thread is under control. One that is not must really wait. */
__attribute__((visibility("default"))) int (*lma_schedule_hook)(int point, uint32_t site, const void *address);

extern const char __ehdr_start[] __attribute__((visibility("hidden")));

#define AT(kind, address) \
    (lma_schedule_hook && lma_schedule_hook(kind, (const char *)__builtin_return_address(0) - __ehdr_start, address))
#define POINT(kind) AT(kind, NULL)
/* No other thread looks at the latest frames of this one's stack. */
#define ACCESS(kind, address) if ((uintptr_t)address - (uintptr_t)__builtin_frame_address(0) > 16384) AT(kind, address)

void __tsan_init(void) {}
void __tsan_func_entry(void *caller) {}
void __tsan_func_exit(void) {}
void __tsan_vptr_read(void *address) {}
void __tsan_vptr_update(void *address, void *value) {}
void __tsan_ignore_thread_begin(void) {}
void __tsan_ignore_thread_end(void) {}
void __tsan_read_range(void *address, size_t size) { ACCESS(READ, address); }
void __tsan_write_range(void *address, size_t size) { ACCESS(WRITE, address); }
void *__tsan_memcpy(void *to, const void *from, size_t size) { ACCESS(WRITE, to); return memcpy(to, from, size); }
void *__tsan_memmove(void *to, const void *from, size_t size) { ACCESS(WRITE, to); return memmove(to, from, size); }
void *__tsan_memset(void *to, int byte, size_t size) { ACCESS(WRITE, to); return memset(to, byte, size); }
void __tsan_atomic_thread_fence(int order) { POINT(ATOMIC); }
void __tsan_atomic_signal_fence(int order) {}

#define PLAIN(name, kind) void __tsan_##name(void *address) { ACCESS(kind, address); }
#define ACCESSES(bytes) \
    PLAIN(read##bytes, READ) PLAIN(unaligned_read##bytes, READ) PLAIN(volatile_read##bytes, READ) \
    PLAIN(write##bytes, WRITE) PLAIN(unaligned_write##bytes, WRITE) PLAIN(volatile_write##bytes, WRITE)
ACCESSES(1) ACCESSES(2) ACCESSES(4) ACCESSES(8) ACCESSES(16)

/* Everything is built on one compare-and-swap, which also exists for 16 bytes. */
#define UPDATE(bits, type, name, result) CHANGE(ATOMIC, bits, type, name, result)
#define CHANGE(kind, bits, type, name, result) \
    type __tsan_atomic##bits##_##name(volatile type *address, type value, int order) { \
        AT(kind, (const void *)address); \
        for (type old = *address;; old = *address) \
            if (__sync_bool_compare_and_swap(address, old, result)) \
                return old; \
    }
#define SWAP(bits, type, name) \
    int __tsan_atomic##bits##_compare_exchange_##name(volatile type *address, type *expected, type value, int order, int other) { \
        AT(COMPARE_AND_SWAP, (const void *)address); \
        type wanted = *expected; \
        return (*expected = __sync_val_compare_and_swap(address, wanted, value)) == wanted; \
    }
#define ATOMICS(bits, type) \
    type __tsan_atomic##bits##_load(const volatile type *address, int order) { AT(LOAD, (const void *)address); return *address; } \
    type __tsan_atomic##bits##_compare_exchange_val(volatile type *address, type expected, type value, int order, int other) { \
        AT(COMPARE_AND_SWAP, (const void *)address); \
        return __sync_val_compare_and_swap(address, expected, value); \
    } \
    SWAP(bits, type, strong) SWAP(bits, type, weak) \
    CHANGE(STORE, bits, type, store, value) UPDATE(bits, type, exchange, value) UPDATE(bits, type, fetch_add, old + value) \
    UPDATE(bits, type, fetch_sub, old - value) UPDATE(bits, type, fetch_and, old & value) UPDATE(bits, type, fetch_or, old | value) \
    UPDATE(bits, type, fetch_xor, old ^ value) UPDATE(bits, type, fetch_nand, ~(old & value))
ATOMICS(8, uint8_t) ATOMICS(16, uint16_t) ATOMICS(32, uint32_t) ATOMICS(64, uint64_t) ATOMICS(128, unsigned __int128)

/* The build wraps each function that has a __wrap_ definition below. */

#define LOCK(type, wrapper, real, attempt, busy) \
    int real(type *); \
    int wrapper(type *lock) { \
        for (int is_controlled = AT(CALL, (const void *)lock); is_controlled; is_controlled = AT(BLOCKED, (const void *)lock)) { \
            int outcome = attempt(lock); \
            if (outcome != busy) \
                return outcome; \
        } \
        return real(lock); \
    }
LOCK(pthread_mutex_t, __wrap_pthread_mutex_lock, __real_pthread_mutex_lock, pthread_mutex_trylock, EBUSY)
LOCK(pthread_spinlock_t, __wrap_pthread_spin_lock, __real_pthread_spin_lock, pthread_spin_trylock, EBUSY)
LOCK(pthread_rwlock_t, __wrap_pthread_rwlock_rdlock, __real_pthread_rwlock_rdlock, pthread_rwlock_tryrdlock, EBUSY)
LOCK(pthread_rwlock_t, __wrap_pthread_rwlock_wrlock, __real_pthread_rwlock_wrlock, pthread_rwlock_trywrlock, EBUSY)
LOCK(mtx_t, __wrap_mtx_lock, __real_mtx_lock, mtx_trylock, thrd_busy)
LOCK(sem_t, __wrap_sem_wait, __real_sem_wait, sem_trywait, -1)

/* What follows an unlock may be a system call or a memcpy, which has no point of its own. */
#define UNLOCK(wrapper, real) int real(void *); int wrapper(void *lock) { int outcome = real(lock); AT(UNLOCKED, lock); return outcome; }
UNLOCK(__wrap_pthread_mutex_unlock, __real_pthread_mutex_unlock)
UNLOCK(__wrap_pthread_spin_unlock, __real_pthread_spin_unlock)
UNLOCK(__wrap_pthread_rwlock_unlock, __real_pthread_rwlock_unlock)
UNLOCK(__wrap_mtx_unlock, __real_mtx_unlock)

/* A call that changes memory must not come after the atomic that hands that memory on. */
#define MAPPING(wrapper, real) \
    long real(long, long, long, long, long, long); \
    long wrapper(long a, long b, long c, long d, long e, long f) { POINT(CALL); return real(a, b, c, d, e, f); }
MAPPING(__wrap_mmap, __real_mmap)
MAPPING(__wrap_mmap64, __real_mmap64)
MAPPING(__wrap_mremap, __real_mremap)
MAPPING(__wrap_munmap, __real_munmap)
MAPPING(__wrap_mprotect, __real_mprotect)
MAPPING(__wrap_madvise, __real_madvise)
MAPPING(__wrap_sbrk, __real_sbrk)

/* glibc sets bit 0 while the routine runs, and libstdc++ the guard's second byte. */
int __real_pthread_once(volatile int *, void (*)(void));
int __wrap_pthread_once(volatile int *once, void (*routine)(void))
{
    for (int is_controlled = AT(CALL, (const void *)once); is_controlled && *once & 1;)
        is_controlled = POINT(BLOCKED);
    return __real_pthread_once(once, routine);
}

void __wrap_call_once(volatile int *once, void (*routine)(void))
{
    __wrap_pthread_once(once, routine);
}

__attribute__((weak)) int __real___cxa_guard_acquire(volatile char *);
int __wrap___cxa_guard_acquire(volatile char *guard)
{
    for (int is_controlled = AT(CALL, (const void *)guard); is_controlled && guard[1];)
        is_controlled = POINT(BLOCKED);
    return __real___cxa_guard_acquire(guard);
}

/* Waking without cause is allowed. */
int __real_pthread_cond_wait(pthread_cond_t *, pthread_mutex_t *);
int __wrap_pthread_cond_wait(pthread_cond_t *condition, pthread_mutex_t *lock)
{
    if (!AT(CALL, lock))
        return __real_pthread_cond_wait(condition, lock);
    __real_pthread_mutex_unlock(lock);
    POINT(YIELD);
    return __wrap_pthread_mutex_lock(lock);
}

#define SLEEP(wrapper, real) int real(long, long); int wrapper(long first, long second) { return POINT(YIELD) ? 0 : real(first, second); }
SLEEP(__wrap_sched_yield, __real_sched_yield)
SLEEP(__wrap_thrd_yield, __real_thrd_yield)
SLEEP(__wrap_usleep, __real_usleep)
SLEEP(__wrap_sleep, __real_sleep)
SLEEP(__wrap_nanosleep, __real_nanosleep)

int __real_pthread_create(void *, void *, void *, void *);
static int has_own_threads;
int __wrap_pthread_create(void *thread, void *attributes, void *routine, void *argument)
{
    has_own_threads = 1;
    return __real_pthread_create(thread, attributes, routine, argument);
}

__attribute__((visibility("default"))) int lma_schedule_has_own_threads(void)
{
    return has_own_threads;
}

/* Chance and time are pinned, so that a schedule means the same in every run. */
ssize_t __wrap_getrandom(void *buffer, size_t size, unsigned flags)
{
    static uint64_t state;
    for (size_t index = 0; index < size; index++)
        ((uint8_t *)buffer)[index] = (state = state * 6364136223846793005u + 1442695040888963407u) >> 56;
    return size;
}

int __wrap_getentropy(void *buffer, size_t size)
{
    return __wrap_getrandom(buffer, size, 0) < 0;
}

int __wrap_clock_gettime(clockid_t clock, struct timespec *now)
{
    static long microseconds = 1000000;
    microseconds += 250;
    *now = (struct timespec){microseconds / 1000000, microseconds % 1000000 * 1000};
    return 0;
}

long __real_syscall(long, long, long, long, long, long, long);
long __wrap_syscall(long number, long a, long b, long c, long d, long e, long f)
{
    int operation = b & FUTEX_CMD_MASK;
    if (number == SYS_getrandom)
        return __wrap_getrandom((void *)a, b, c);
    if (number == SYS_futex && (operation == FUTEX_WAIT || operation == FUTEX_WAIT_BITSET) && POINT(YIELD))
        return 0;
    return __real_syscall(number, a, b, c, d, e, f);
}

/* The blocks that a program holds, and what its assertion can ask about them. */
//: o
static struct {
    char *_Atomic live, *latest, is_constant, constant, has_left;
    size_t size, usable, align;
} o[OBJECTS + 1];
//: is_live
#define is_live(id) (o[id].live != NULL)
//: size_of_object
#define size_of_object(id) o[id].size
//: content
#define content(id, at) (o[id].is_constant ? o[id].constant : (char)((id * 37 + at % 251) << 1 | 1))
//: fill
static void fill(int id) {
    for (size_t at = 0; o[id].latest && at < o[id].usable; at = NEXT(at, o[id].size))
        o[id].latest[at] = content(id, at);
}
//: extent
static size_t extent(char *block, size_t size) {
    size_t usable = USABLE(block);
    return usable < size ? size : usable < size + (4 << 20) ? usable : size + (4 << 20);
}
//: keep
/* Notes a new block and fills it. Null is no fault. */
static void keep(int id, char *block, size_t size) {
    o[id].latest = block, o[id].size = size, o[id].usable = block ? extent(block, size) : 0;
    fill(id);
    o[id].live = block;
}
//: resized
/* After a failure the old block is still live. */
static void resized(int id, char *block, size_t size) {
    block ? keep(id, block, size) : (void)(o[id].live = o[id].latest);
}
//: take
static char *take(int id) { return __atomic_exchange_n(&o[id].live, NULL, __ATOMIC_SEQ_CST); }
//: forget
/* The next call frees the block, along with others. */
static void forget(int id) { o[id].live = o[id].latest = NULL; }
//: has_stayed
#define has_stayed(block, id) (!(block) || (block) == o[id].latest)
//: usable_size_of_object
#define usable_size_of_object(id) (is_live(id) && usable_size(o[id].live) > o[id].size ? usable_size(o[id].live) : o[id].size)
//: overwrite
static void overwrite(int id, char byte) { o[id].is_constant = 1, o[id].constant = byte, fill(id); }
//: FREE_BATCH
static void free_batch(size_t length, char **block) {
    size_t count = 0;
    for (size_t index = 0; index < length; index++)
        count += (block[count] = block[index]) != NULL;
    RELEASE_ALL(block, count);
}
#define FREE_BATCH(...) free_batch(sizeof (char *[]){__VA_ARGS__} / sizeof(char *), (char *[]){__VA_ARGS__})
//: holds
/* Whether the block starts with the object's contents. */
static int holds(const char *block, int id, size_t end) {
    for (size_t at = 0; block && at < end && at < o[id].usable; at = NEXT(at, o[id].size))
        if (block[at] != content(id, at))
            return 0;
    return 1;
}
//: is_intact
#define is_intact(id) holds(o[id].live, id, -1)
//: is_intact_everywhere
static int is_intact_everywhere(void) {
    for (int id = 1; id <= OBJECTS; id++)
        if (!is_intact(id))
            return 0;
    return 1;
}
//: is_zero
static int is_zero(const char *block, size_t size) {
    for (size_t at = 0; block && at < size; at++)
        if (block[at])
            return 0;
    return 1;
}
//: is_zero_from
static int is_zero_from(const char *block, size_t start, size_t size) {
    while (block && start < size && !block[start])
        start++;
    return !block || start >= size;
}
//: is_apart
/* It takes no lock, which would hide a race, and passes over a block that moves while it is looked at. */
static int is_apart(char *block, size_t size) {
    size_t ours = block && (size || IS_ZERO_SIZE_UNIQUE) ? extent(block, size) ?: 1 : 0;
    for (int id = 1; ours && id <= OBJECTS; id++) {
        char *other = o[id].live;
        size_t theirs = o[id].size || IS_ZERO_SIZE_UNIQUE ? o[id].usable ?: 1 : 0;
        if (other && theirs && other < block + ours && block < other + theirs && other == o[id].live)
            return 0;
    }
    return 1;
}
//: is_refused_again
static int is_refused_again(char *block) {
    static int was_served;
    was_served |= block != NULL;
    return was_served && !block;
}
//: use_in_a_child
/* The child uses every size class, since any of them may have been left locked. */
static void use_in_a_child(void) {
    int ending = 0;
    pid_t child = fork();
    if (child == 0) {
        alarm(5);
        for (size_t size = 8, count = 1; size <= LARGEST; size += size < 128 ? 8 * count : size / 8)
            if ((block = ALLOCATE(size)))
                RELEASE(block, size);
        _exit(0);
    }
    while (child > 0 && waitpid(child, &ending, 0) < 0 && errno == EINTR)
        continue;
    EXPECT(ending == 0);
}

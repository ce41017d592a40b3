/* Compiles and runs Lua code. Each function here may raise an error. */

/* In the registry, where a finalizer finds them too. */
enum { ROOTS_KEY = 100, COMPANIONS_KEY, REGISTRY_ROOT_KEY, DETOUR_KEY, LATEST_CHUNK_KEY };

/* Lua reads a chunk whole, or in pieces between which the collector works, as it may in a reader written in Lua. */
struct reading {
    enum { WHOLE, COLLECTING_ONCE, STEPPING_ONCE, STEPPING } pace;
    /* The piece before which it collects or steps once, or one less than the steps before each. */
    int number;
    const char *next;
    size_t left, piece;
};
enum { PIECES = 36 };

static void lua_raise_if(State *state, int has_failed)
{
    if (has_failed)
        lua_error(state);
}

static void lua_make_room(State *state, State *thread, int values)
{
    if (!lua_checkstack(thread, values))
        lua_pushnil(state), lua_error(state);
}

static int lua_step(State *state)
{
    blocks.host->worked();
    lua_gc(state, LUA_GCSTEP, (size_t)0);
    return 0;
}

static int lua_collect_all(State *state)
{
    blocks.host->worked();
    lua_gc(state, LUA_GCCOLLECT);
    return 0;
}

static const char *lua_read(State *state, void *data, size_t *size)
{
    struct reading *reading = data;
    if (reading->pace == COLLECTING_ONCE && reading->number-- == 0)
        lua_collect_all(state);
    if (reading->pace == STEPPING_ONCE && reading->number-- == 0)
        lua_step(state);
    for (int step = 0; reading->pace == STEPPING && step <= reading->number % 8; step++)
        lua_step(state);
    *size = reading->left < reading->piece ? reading->left : reading->piece;
    reading->left -= *size, reading->next += *size;
    return reading->next - *size;
}

static void lua_push_chunk(State *state, const char *bytes, size_t size, const char *name, struct reading reading)
{
    reading.next = bytes, reading.left = size, reading.piece = reading.pace == WHOLE ? size : size / PIECES + 1;
    lua_raise_if(state, lua_load(state, lua_read, &reading, name, NULL));
}

/* The chunk stays until the next one, since a barrier that the compiler lacks shows only in later collections. It has a
 * name, a variable and a constant that nothing else refers to. */
static void lua_compile(State *state, const char *source, struct reading reading)
{
    static int count;
    char name[32], text[strlen(source) + 64];
    sprintf(name, "=code%d", ++count);
    int length = sprintf(text, "do local n%d = 'c%d' end %s", count, count, source);
    lua_push_chunk(state, text, length, name, reading);
    lua_pushvalue(state, -1);
    lua_rawseti(state, LUA_REGISTRYINDEX, LATEST_CHUNK_KEY);
}

static void lua_push_code(State *state, const char *source)
{
    lua_compile(state, source, (struct reading){.pace = WHOLE});
}

/* Takes its arguments from the stack. It is compiled anew each time, so that the compiler is tested too. */
static void lua_run(State *state, const char *source, int arguments, int results)
{
    lua_push_code(state, source);
    lua_insert(state, -arguments - 1);
    lua_call(state, arguments, results);
}

struct dumped {
    size_t size;
    char bytes[1 << 14];
};

static int lua_write(State *state, const void *bytes, size_t size, void *data)
{
    (void)state;
    struct dumped *dumped = data;
    /* Lua 5.5 ends with a piece that is null. */
    if (!bytes || size > sizeof dumped->bytes - dumped->size)
        return bytes != NULL;
    memcpy(dumped->bytes + dumped->size, bytes, size);
    dumped->size += size;
    return 0;
}

/* Replaces the function on top by a copy that is loaded from its binary form. The copy shares no string with anything
 * that is still reachable. */
static void lua_reload(State *state, int strips, struct reading reading)
{
    struct dumped dumped;
    dumped.size = 0;
    lua_raise_if(state, lua_dump(state, lua_write, &dumped, strips));
    lua_pop(state, 1);
    if (reading.pace != WHOLE)
        lua_collect_all(state);
    lua_push_chunk(state, dumped.bytes, dumped.size, "=binary", reading);
}

static int lua_pause(State *state)
{
    return lua_yieldk(state, lua_gettop(state), 0, NULL);
}

/* Passes this many values to a coroutine, and pushes the first that it yields or returns. */
static void lua_continue(State *state, State *coroutine, int values, int is_start)
{
    int results;
    lua_make_room(state, coroutine, values + 1);
    lua_xmove(state, coroutine, values);
    int ending = lua_resume(coroutine, state, values - is_start, &results);
    if (ending <= LUA_YIELD)
        lua_settop(coroutine, lua_gettop(coroutine) - results + 1);
    lua_xmove(coroutine, state, 1);
    lua_raise_if(state, ending > LUA_YIELD);
}

/* Runs the function below the arguments in a new coroutine. Leaves that, and above it the first result. */
static State *lua_start(State *state, int arguments)
{
    State *coroutine = lua_newthread(state);
    lua_insert(state, -arguments - 2);
    lua_continue(state, coroutine, arguments + 1, 1);
    return coroutine;
}

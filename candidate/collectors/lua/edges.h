/* Every way to store a reference: in a table, an upvalue, a metatable and a root. Each place in Lua's sources that has
 * a barrier is reached by one of them, or by the loading of a chunk.
 *
 * A store that fails has changed no slot, unless its comment says otherwise. */

/* The ways after these take a detour, and then store plainly. */
enum { STORE_WAYS = 16 };
enum { PLAIN, RAW, GENERIC, TYPED, BY_CODE, BY_CONSTANT, BY_UPVALUE, BY_PROXY, BY_ITSELF, AFTER_WEAK_PROXY, AFTER_REHASH };

/* Pushes a table that passes new keys on to the value at this index. Its metatable may be weak. */
static void lua_push_proxy(State *state, int index, int is_weak)
{
    lua_createtable(state, 0, 0);
    lua_createtable(state, 0, 1);
    lua_pushvalue(state, index);
    lua_setfield(state, -2, "__newindex");
    if (is_weak) {
        lua_createtable(state, 0, 1);
        lua_pushstring(state, "v");
        lua_setfield(state, -2, "__mode");
        lua_setmetatable(state, -2);
    }
    lua_setmetatable(state, -2);
}

/* Assigns in Lua code, with the key as a constant if it can be one. */
static void lua_assign_by_code(State *state, int key, int way)
{
    char constant[64] = "k", source[160];
    if (way != BY_CODE && lua_isinteger(state, key))
        sprintf(constant, "%lld", lua_tointegerx(state, key, NULL));
    else if (way != BY_CODE && lua_type(state, key) == LUA_TSTRING)
        sprintf(constant, "'%s'", lua_tolstring(state, key, NULL));
    sprintf(source, way == BY_UPVALUE ? "local t, k, v = ...; (function() t[%s] = v end)()" : "local t, k, v = ... t[%s] = v",
            constant);
    lua_pushvalue(state, OBJECT);
    lua_insert(state, key);
    lua_run(state, source, 3, 0);
}

/* Assigns in the OBJECT, a table. It takes the key and the value from the stack. */
static void lua_assign(State *state, const struct header *header, int way)
{
    enum { UNUSED_KEYS = -(1 << 20) };
    int key = lua_gettop(state) - 1, value = key + 1, type = lua_type(state, key), table = OBJECT;
    if (way == AFTER_WEAK_PROXY) {
        /* Nothing holds the table that gets this assignment, and it has to grow. */
        lua_createtable(state, 0, 0);
        lua_push_proxy(state, value + 1, 1);
        lua_replace(state, value + 1);
        lua_pushvalue(state, key);
        lua_pushvalue(state, value);
        lua_settable(state, value + 1);
    } else if (way == AFTER_REHASH || (way > AFTER_REHASH && header->key != NEWINDEX_KEY)) {
        for (int round = 0; round < 2; round++)
            for (int extra = 0; extra < 5; extra++)
                round == 0 ? lua_pushboolean(state, 1) : lua_pushnil(state), lua_rawseti(state, OBJECT, UNUSED_KEYS - extra);
    } else if (way >= BY_PROXY && header->key == NEWINDEX_KEY && type == LUA_TSTRING) {
        /* The assignment overwrites the very field that has led it to the table. */
        lua_createtable(state, 0, 0);
        lua_pushvalue(state, OBJECT);
        lua_setmetatable(state, table = value + 1);
        lua_pushvalue(state, key);
        lua_pushvalue(state, OBJECT);
        lua_rawset(state, OBJECT);
    } else if (way == BY_PROXY || way == BY_ITSELF) {
        lua_push_proxy(state, OBJECT, way == BY_ITSELF);
        table = value + 1;
    }
    if (table != OBJECT) {
        lua_insert(state, key);
        lua_settable(state, key);
    } else if (lua_settop(state, value), way >= BY_CODE && way <= BY_UPVALUE) {
        lua_assign_by_code(state, key, way);
    } else if (lua_isinteger(state, key) && (way == PLAIN || way == TYPED)) {
        (way == PLAIN ? lua_rawseti : lua_seti)(state, OBJECT, lua_tointegerx(state, key, NULL));
    } else if (way == PLAIN && type == LUA_TLIGHTUSERDATA) {
        lua_rawsetp(state, OBJECT, lua_topointer(state, key));
    } else if (way == TYPED && type == LUA_TSTRING) {
        lua_setfield(state, OBJECT, lua_tolstring(state, key, NULL));
    } else {
        (way == GENERIC || way == TYPED ? lua_settable : lua_rawset)(state, OBJECT);
    }
    lua_settop(state, key - 1);
}

/* Makes the TARGET the table's one key that is no integer, with true for its value. */
static void lua_store_as_key(State *state, const struct header *header, int way)
{
    int has_old = lua_push_entry(state);
    if (lua_type(state, TARGET) != LUA_TNIL) {
        lua_pushvalue(state, TARGET);
        lua_pushboolean(state, 1);
        lua_assign(state, header, way);
    }
    if (has_old && !lua_rawequal(state, -2, TARGET)) {
        lua_pop(state, 1);
        lua_pushnil(state);
        lua_rawset(state, OBJECT);
    }
}

/* An ephemeron is a table with weak keys and one entry, in which true stands for null. */
static void lua_store_in_table(State *state, const struct header *header, int slot, int way)
{
    State *constructor;
    if (slot == 0 && (header->form == EPHEMERON || header->key == TARGET_KEY)) {
        lua_store_as_key(state, header, way);
    } else if (header->form == EPHEMERON) {
        if (lua_push_entry(state)) {
            lua_pop(state, 1);
            lua_type(state, TARGET) == LUA_TNIL ? lua_pushboolean(state, 1) : lua_pushvalue(state, TARGET);
            lua_assign(state, header, way);
        }
    } else if (header->key == UNFINISHED && way % 2 && (constructor = lua_take_companion(state))) {
        lua_make_room(state, state, header->slots + 4);
        for (int value = 0; value <= header->slots; value++)
            value == slot ? lua_pushvalue(state, TARGET) : lua_push_value(state, header, value);
        lua_continue(state, constructor, header->slots + 1, 0);
    } else {
        lua_push_key(state, header, slot);
        lua_pushvalue(state, TARGET);
        lua_assign(state, header, way);
    }
}

static void lua_call_with_target(State *state, int slot)
{
    lua_pushvalue(state, OBJECT);
    lua_pushinteger(state, slot);
    lua_pushvalue(state, TARGET);
    lua_call(state, 2, 0);
}

/* The coroutine whose variables are the upvalues assigns to one, for which there is no barrier. Then it lives on, is
 * left to the collector, returns, or is reset. This can fail after the assignment. */
static void lua_store_by_coroutine(State *state, State *coroutine, int slot, int way)
{
    enum { LIVES_ON, IS_DROPPED, RETURNS, IS_RESET };
    lua_pushinteger(state, slot);
    lua_pushvalue(state, TARGET);
    lua_pushboolean(state, way == RETURNS);
    lua_continue(state, coroutine, 3, 0);
    lua_pop(state, 1);
    if (way == LIVES_ON)
        lua_set_companion(state);
    else if (way == IS_RESET)
        lua_closethread(coroutine, state);
}

static void lua_store_in_closure(State *state, const struct header *header, int slot, int way)
{
    enum { BY_SETUPVALUE, BY_CALL, BY_JOINING_CLOSED, BY_JOINING_OPEN, WITHOUT_COROUTINE };
    State *coroutine = way >= WITHOUT_COROUTINE ? lua_take_companion(state) : NULL;
    way %= WITHOUT_COROUTINE;
    if (coroutine) {
        lua_store_by_coroutine(state, coroutine, slot, way);
    } else if (way == BY_SETUPVALUE) {
        lua_pop_value(state, header, slot);
    } else if (way == BY_CALL || header->form == C_CLOSURE) {
        lua_call_with_target(state, slot);
    } else {
        /* Its variable would keep the old target alive. */
        lua_take_companion(state);
        lua_push_plain_closure(state, 1, way == BY_JOINING_OPEN);
        lua_pushvalue(state, TARGET);
        lua_setupvalue(state, -2, 1);
        lua_upvaluejoin(state, OBJECT, slot + 1, -1, 1);
    }
}

/* The TARGET is on top. */
static void lua_store_in_slot(State *state, const struct header *header, int slot, int way)
{
    switch (header->form) {
    case C_CLOSURE: case LUA_CLOSURE: case OPEN_CLOSURE: lua_store_in_closure(state, header, slot, way); break;
    case USERDATA: case COROUTINE: lua_pop_value(state, header, slot); break;
    default: lua_store_in_table(state, header, slot, way);
    }
}

/* A root is a slot of one table, but for one root in each of these places. */
enum { IN_TABLE, ON_STACK, IN_REGISTRY, IN_GLOBAL, IN_METATABLE_OF_NUMBERS, ROOT_PLACES };
/* For each place, one more than the number of the root that is there. */
static uint64_t lua_placed_roots[ROOT_PLACES];

static int lua_place_of(uint32_t root)
{
    int place = ROOT_PLACES - 1;
    while (place > IN_TABLE && lua_placed_roots[place] != root + 1ULL)
        place--;
    return place;
}

/* Takes the value from the top. No request for memory is refused meanwhile. */
static void lua_pop_root(State *state, uint32_t root, int place)
{
    int could_refuse = blocks.may_refuse, top = lua_gettop(state);
    blocks.may_refuse = 0;
    switch (place) {
    case ON_STACK: lua_copy(state, top, STACK_ROOT); break;
    case IN_REGISTRY: lua_rawseti(state, LUA_REGISTRYINDEX, REGISTRY_ROOT_KEY); break;
    case IN_GLOBAL: lua_setglobal(state, "root"); break;
    case IN_METATABLE_OF_NUMBERS:
        lua_pushinteger(state, 0);
        lua_createtable(state, 1, 0);
        lua_pushvalue(state, top);
        lua_rawseti(state, -2, 1);
        lua_setmetatable(state, -2);
        break;
    default:
        lua_rawgeti(state, LUA_REGISTRYINDEX, ROOTS_KEY);
        lua_insert(state, top);
        lua_rawseti(state, top, root + 1LL);
    }
    lua_settop(state, top - 1);
    blocks.may_refuse = could_refuse;
}

static void lua_push_root(State *state, uint32_t root)
{
    switch (lua_place_of(root)) {
    case ON_STACK: lua_pushvalue(state, STACK_ROOT); break;
    case IN_REGISTRY: lua_rawgeti(state, LUA_REGISTRYINDEX, REGISTRY_ROOT_KEY); break;
    case IN_GLOBAL: lua_getglobal(state, "root"); break;
    case IN_METATABLE_OF_NUMBERS:
        lua_pushinteger(state, 0);
        lua_getmetatable(state, -1);
        lua_rawgeti(state, -1, 1);
        break;
    default:
        lua_rawgeti(state, LUA_REGISTRYINDEX, ROOTS_KEY);
        lua_rawgeti(state, -1, root + 1LL);
    }
}

static int lua_can_have_metatable(const struct header *header)
{
    return header->form <= USERDATA || header->form == EPHEMERON;
}

/* This may leave another value below it. */
static void lua_push_class(State *state, const struct header *header)
{
    if (!lua_can_have_metatable(header) || !lua_getmetatable(state, OBJECT))
        lua_pushnil(state);
    else if (lua_header(state, -1)->form == METATABLE)
        lua_rawgeti(state, -1, 1);
}

/* A table is still strong under a mode that applies only to its numbers and strings. */
static const char *lua_mode(const struct header *header)
{
    if (header->form == EPHEMERON)
        return "k";
    if (header->is_weak)
        return header->form == HASH || header->key == TARGET_KEY ? "kv" : "v";
    if (header->has_mode_while_strong && header->key == TARGET_KEY)
        return header->slots == 1 ? "v" : NULL;
    return header->has_mode_while_strong ? "k" : NULL;
}

static int lua_finalize(State *state);

/* Makes the value on top the object's class, and gives the object the mode and the finalizer of `wanted`. A table is
 * the metatable itself where that will do. Otherwise a new metatable holds it, and counts as a part of the object. */
static void lua_set_class(State *state, struct header *header, struct header wanted)
{
    int class = lua_gettop(state), type = lua_type(state, class), had_finalizer = header->has_finalizer;
    const char *mode = lua_mode(&wanted);
    int is_metatable = type == LUA_TNIL || (type == LUA_TTABLE && lua_header(state, class)->key != NEWINDEX_KEY);
    int needs_holder = mode || wanted.has_finalizer || !is_metatable;
    if (needs_holder) {
        lua_createtable(state, 1, 2);
        lua_pushvalue(state, class);
        lua_rawseti(state, -2, 1);
        if (mode) {
            lua_pushstring(state, mode);
            lua_setfield(state, -2, "__mode");
        }
    }
    if (wanted.has_finalizer) {
        lua_pushcclosure(state, lua_finalize, 0);
        if (wanted.finalizer_way >= 16)
            lua_run(state, "local f = ... return function(o) f(o) end", 1, 1);
        /* The finalizer may have run by now, and must not be set again. From here on none can run. */
        wanted.has_finalizer = header->has_finalizer || !had_finalizer;
        wanted.has_finalizer ? lua_setfield(state, -2, "__gc") : lua_pop(state, 1);
    }
    if (lua_getmetatable(state, OBJECT)) {
        if (lua_header(state, -1)->form == METATABLE)
            lua_header(state, -1)->id = 0;
        lua_pop(state, 1);
    }
    if (needs_holder)
        *lua_header(state, -1) = (struct header){.id = header->id, .form = METATABLE};
    lua_setmetatable(state, OBJECT);
    *header = wanted;
}

static int lua_is_generational;

/* After it has told the lab, a finalizer does one of these things. Ways from 16 on are called from Lua code. Since
 * 5.4.4, Lua answers each call of lua_gc in a finalizer with -1. */
static int lua_finalize(State *state)
{
    enum { NOTHING, ALLOCATES, STEPS, COLLECTS, SWITCHES_MODE, FAILS, RENEWS_METATABLE, TAKES_DETOUR,
           ENTERS_GENERATIONAL, ENTERS_INCREMENTAL, TAKES_MANY_STEPS, RESTARTS, DEEDS };
    lua_settop(state, OBJECT);
    lua_copy(state, 1, OBJECT);
    struct header *header = lua_header(state, OBJECT);
    header->has_finalizer = 0;
    blocks.host->finalized(header->id);
    /* A root in another place has this object already. */
    if (header->root != LMA_NO_ROOT && lua_place_of(header->root) == IN_TABLE) {
        lua_pushvalue(state, OBJECT);
        lua_pop_root(state, header->root, IN_TABLE);
    }
    switch (header->finalizer_way % 16 % DEEDS) {
    case RESTARTS: lua_gc(state, LUA_GCRESTART); /* fall through */
    case ALLOCATES: lua_run(state, "local t = {} for i = 1, 8 do t[i] = {'d' .. i} end", 0, 0); break;
    case STEPS: lua_step(state); break;
    case TAKES_MANY_STEPS:
        for (int step = 0; step <= header->variant; step++)
            lua_step(state);
        break;
    case ENTERS_GENERATIONAL: lua_is_generational |= lua_gc(state, LUA_GCGEN, 0, 0) >= 0; break;
    case ENTERS_INCREMENTAL: lua_is_generational &= lua_gc(state, LUA_GCINC, 0, 0, 0) < 0; break;
    case COLLECTS: lua_collect_all(state); break;
    case SWITCHES_MODE:
        if (lua_gc(state, LUA_GCINC, 0, 0, 0) == LUA_GCGEN)
            lua_gc(state, LUA_GCGEN, 0, 0);
        break;
    case FAILS: lua_run(state, "local t = {} return t.missing.field", 0, 0); break;
    case RENEWS_METATABLE:
        lua_push_class(state, header);
        lua_set_class(state, header, *header);
        break;
    case TAKES_DETOUR: lua_take_detour(state, header->variant, 0);
    }
    return 0;
}

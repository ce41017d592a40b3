/* Lua 5.4 or 5.5 as a collector port, through its public interface alone.
 *
 * The collector is stopped, so that it works only when the trace says so. A reference is an index into a table that is
 * emptied before each allocation and each step. */
#include "library.h"
#include "memory.h"
#include "code.h"
#include "detours.h"
#include "objects.h"
#include "edges.h"

enum { EAGERNESS, PAUSE, STEP_MULTIPLIER, STEP_SIZE, MINOR_MULTIPLIER, MAJOR_MULTIPLIER, PARAMETERS };

static struct {
    State *state;
    intptr_t references;
    int is_in_cycle, way;
    /* For all but the first, 0 leaves it as it is. */
    int parameters[PARAMETERS];
    /* The arguments of the current protected call. */
    const struct lma_request *request;
    struct header wanted;
    uint16_t slot;
    int adds_finalizer;
} lua;

/* Begins a call: puts the operands in their places, and gives the object's header. */
static struct header *lua_enter(lma_ref object, lma_ref target)
{
    lua_settop(lua.state, OBJECT - 1);
    lua_rawgeti(lua.state, REFERENCES, (intptr_t)object);
    lua_rawgeti(lua.state, REFERENCES, (intptr_t)target);
    return object ? lua_header(lua.state, OBJECT) : NULL;
}

/* Gives a reference to the value on top. */
static lma_ref lua_refer(void)
{
    if (lua_type(lua.state, -1) < LUA_TTABLE)
        return NULL;
    lua_rawseti(lua.state, REFERENCES, ++lua.references);
    return (lma_ref)lua.references;
}

static void lua_forget_references(void)
{
    lua_settop(lua.state, OBJECT - 1);
    for (; lua.references > 0; lua.references--) {
        lua_pushnil(lua.state);
        lua_rawseti(lua.state, REFERENCES, lua.references);
    }
}

/* Calls a function with a copy of the stack, and pushes its result. Only here may memory be refused, or the collector
 * work of its own accord. */
static int lua_protect(lua_CFunction function)
{
    State *state = lua.state;
    int values = lua_gettop(state);
    lua_pushcclosure(state, function, 0);
    for (int index = 1; index <= values; index++)
        lua_pushvalue(state, index);
    if (lua.parameters[EAGERNESS]) {
        blocks.host->worked();
        lua_gc(state, LUA_GCRESTART);
    }
    blocks.may_refuse = 1, blocks.has_refused = 0;
    int has_failed = lua_pcall(state, values, 1);
    blocks.may_refuse = 0;
    lua_gc(state, LUA_GCSTOP);
    if (has_failed && !blocks.has_refused)
        blocks.runtime->failed(lua_type(state, -1) == LUA_TSTRING ? lua_tolstring(state, -1, NULL) : "an error in Lua");
    return has_failed ? LMA_ENOMEM : LMA_OK;
}

static void lua_set_parameter(int parameter, int value)
{
    if (lua_is_55 && value > 0)
        lua_gc(lua.state, LUA_GCPARAM, parameter, value);
}

/* Lua 5.4 takes its parameters along with the mode, and 5.5 one at a time. */
static void lua_enter_mode(int is_generational)
{
    const int *given = lua.parameters;
    lua_set_parameter(LUA_GCPMINORMUL, given[MINOR_MULTIPLIER]);
    lua_set_parameter(LUA_GCPMINORMAJOR, given[MAJOR_MULTIPLIER]);
    lua_set_parameter(LUA_GCPMAJORMINOR, given[MAJOR_MULTIPLIER] % 97);
    lua_set_parameter(LUA_GCPPAUSE, given[PAUSE]);
    lua_set_parameter(LUA_GCPSTEPMUL, given[STEP_MULTIPLIER]);
    lua_set_parameter(LUA_GCPSTEPSIZE, given[STEP_SIZE] ? (int)sizeof(void *) << (given[STEP_SIZE] - 1) : 0);
    if ((lua_is_generational = is_generational))
        lua_gc(lua.state, LUA_GCGEN, given[MINOR_MULTIPLIER], given[MAJOR_MULTIPLIER]), lua.is_in_cycle = 0;
    else
        lua_gc(lua.state, LUA_GCINC, given[PAUSE], given[STEP_MULTIPLIER], given[STEP_SIZE]);
}

static void lua_open_runtime(const struct lma_runtime_host *host)
{
    blocks.runtime = host;
}

static int lua_open_port(const struct lma_host *host)
{
    blocks.host = host;
    if (!(lua.state = lua_newstate(lua_memory, NULL, 0)))
        return LMA_ENOMEM;
    lua_gc(lua.state, LUA_GCSTOP);
    /* In 5.5, the main thread lies further inside its block than a coroutine does. */
    char *thread = (char *)(lua_is_55 ? lua_newthread(lua.state) : lua.state);
    blocks.thread_offset = (size_t)(thread - (char *)blocks.newest_thread);
    lua_settop(lua.state, 0);
    /* The smallest step: one object, or one change of phase. */
    lua.parameters[STEP_SIZE] = 1;
    lua_enter_mode(0);
    lua_checkstack(lua.state, 2 * MOST_VALUES);
    for (int table = 0; table < 3; table++)
        lua_createtable(lua.state, 0, 0);
    lua_rawseti(lua.state, LUA_REGISTRYINDEX, ROOTS_KEY);
    return LMA_OK;
}

static void lua_set_root(uint32_t root, lma_ref target)
{
    int old = lua_place_of(root), place = lua.way % ROOT_PLACES;
    lua_enter(NULL, target);
    lua_placed_roots[old] = 0;
    if (!target || lua_placed_roots[place])
        place = IN_TABLE;
    lua_pop_root(lua.state, root, place);
    if (place != IN_TABLE)
        lua_placed_roots[place] = root + 1ULL;
    if (place != old)
        lua_pop_root(lua.state, root, old);
}

static lma_ref lua_get_root(uint32_t root)
{
    lua_settop(lua.state, OBJECT - 1);
    lua_push_root(lua.state, root);
    return lua_refer();
}

static int lua_protected_allocate(State *state)
{
    const struct lma_request *request = lua.request;
    struct header *header = lua_make_object(state, &lua.wanted, request->size, lua.way);
    *header = lua.wanted;
    if (header->form == USERDATA) {
        memcpy((struct header **)lua_topointer(state, OBJECT) + 1, request->data, request->size);
    } else if (request->size > 0) {
        lua_pushlstring(state, request->data, request->size);
        if (lua_has_data_as_key(header)) {
            lua_pushboolean(state, 1);
            lua_rawset(state, OBJECT);
        } else {
            lua_pop_value(state, header, header->slots);
        }
    }
    if (lua_mode(header)) {
        lua_pushnil(state);
        lua_set_class(state, header, *header);
    }
    lua_settop(state, OBJECT);
    return 1;
}

/* The `form` chooses the kind of object, and what is left of it one of 37 variants. The way chooses how a function is
 * loaded. For a table it chooses the first key, whether it has a mode while it is strong, and whether code makes it. */
static lma_ref lua_allocate(const struct lma_request *request)
{
    State *state = lua.state;
    enum form form = request->hold == LMA_EPHEMERON ? EPHEMERON : request->form % FORMS;
    if (form != EPHEMERON && (request->hold == LMA_WEAK || request->slots >= MOST_VALUES))
        form = form % 2 ? HASH : ARRAY;
    lua.request = request;
    lua.wanted = (struct header){
        .root = LMA_NO_ROOT,
        .slots = request->slots,
        .form = form,
        .key = form <= HASH && request->slots > 0 && request->slots < MOST_VALUES ? lua.way % KEYS : INTEGER_KEY,
        .variant = request->form / FORMS,
        .is_weak = request->hold == LMA_WEAK,
        .has_mode_while_strong = form <= HASH && lua.way / KEYS % 2,
    };
    lua_forget_references();
    if (lua_protect(lua_protected_allocate) != LMA_OK)
        return NULL;
    /* Only now is it an object that the lab knows. */
    struct header *header = lua_header(state, OBJECT);
    header->id = request->id;
    if (lua_mode(header) && lua_getmetatable(state, OBJECT))
        lua_header(state, -1)->id = request->id;
    if (request->root != LMA_NO_ROOT) {
        lua_pushvalue(state, OBJECT);
        lua_pop_root(state, request->root, IN_TABLE);
    }
    lua_settop(state, OBJECT);
    return lua_refer();
}

static void lua_view(lma_ref object, struct lma_view *out)
{
    State *state = lua.state;
    const struct header *header = lua_enter(object, NULL);
    *out = (struct lma_view){header->id, header, NULL};
    if (header->form == USERDATA) {
        out->data = (struct header **)lua_topointer(state, OBJECT) + 1;
    } else if (!lua_has_data_as_key(header)) {
        lua_push_value(state, header, header->slots);
        out->data = (void *)lua_tolstring(state, -1, NULL);
    } else if (lua_push_entry(state)) {
        out->data = (void *)lua_tolstring(state, -2, NULL);
    }
}

static lma_ref lua_load_slot(lma_ref object, uint16_t slot)
{
    const struct header *header = lua_enter(object, NULL);
    slot == LMA_CLASS ? lua_push_class(lua.state, header) : lua_push_value(lua.state, header, slot);
    return lua_refer();
}

static int lua_protected_store(State *state)
{
    struct header *header = lua_header(state, OBJECT);
    if (lua.way >= STORE_WAYS)
        lua_take_detour(state, lua.way - STORE_WAYS + header->variant / 2 * 4, header->variant % 2);
    if (lua.slot == LMA_CLASS)
        lua_set_class(state, header, *header);
    else
        lua_store_in_slot(state, header, lua.slot, lua.way < STORE_WAYS ? lua.way : PLAIN);
    return 0;
}

static int lua_store(lma_ref object, uint16_t slot, lma_ref target)
{
    const struct header *header = lua_enter(object, target);
    lua.slot = slot;
    return slot == LMA_CLASS && !lua_can_have_metatable(header) ? LMA_EINVAL : lua_protect(lua_protected_store);
}

static int lua_protected_change(State *state)
{
    struct header *header = lua_header(state, OBJECT), wanted = lua.wanted;
    /* Making this call may have run the finalizer that the object had. */
    wanted.has_finalizer = lua.adds_finalizer || header->has_finalizer;
    lua_push_class(state, header);
    lua_set_class(state, header, wanted);
    return 0;
}

static int lua_set_weak(lma_ref object, int is_weak)
{
    lua.wanted = *lua_enter(object, NULL);
    lua.wanted.is_weak = is_weak != 0, lua.adds_finalizer = 0;
    return lua.wanted.form > HASH ? LMA_EINVAL : lua_protect(lua_protected_change);
}

static int lua_set_finalizer(lma_ref object, uint32_t root)
{
    lua.wanted = *lua_enter(object, NULL);
    lua.wanted.root = root, lua.wanted.finalizer_way = lua.way, lua.adds_finalizer = 1;
    return lua_can_have_metatable(&lua.wanted) ? lua_protect(lua_protected_change) : LMA_EINVAL;
}

/* An eager collector starts a cycle as soon as it can, and its eagerness is its speed. */
static void lua_tune(uint8_t parameter, uint8_t value)
{
    int *given = lua.parameters;
    switch (parameter %= PARAMETERS) {
    case EAGERNESS: given[EAGERNESS] = given[STEP_MULTIPLIER] = value, given[PAUSE] = given[MINOR_MULTIPLIER] = 1; break;
    case STEP_SIZE: given[parameter] = value % 16; break;
    case MINOR_MULTIPLIER: given[parameter] = value % 101; break;
    default: given[parameter] = value * 1000 / UINT8_MAX;
    }
    lua_forget_references();
    blocks.host->worked();
    lua_enter_mode(lua_is_generational);
}

/* A minor collection switches to the generational mode, and an incremental step back. */
static void lua_collect(int work, uint32_t steps)
{
    State *state = lua.state;
    lua_forget_references();
    blocks.may_refuse = 1, blocks.has_refused = 0;
    if (work == LMA_FULL) {
        lua_gc(state, LUA_GCCOLLECT);
        lua.is_in_cycle = 0;
        lua_check_quarantine();
    } else if (work == LMA_MINOR) {
        if (!lua_is_generational)
            lua_enter_mode(1);
        else /* The steps are kilobytes of debt, with which it may choose a major collection. */
            lua_gc(state, LUA_GCSTEP, (size_t)(steps & 0xffff) << (lua_is_55 ? 10 : 0));
    } else if (work == LMA_FINISH) {
        while (lua.is_in_cycle && !lua_is_generational)
            lua.is_in_cycle = !lua_gc(state, LUA_GCSTEP, (size_t)0);
    } else {
        if (lua_is_generational)
            lua_enter_mode(0);
        for (steps = work == LMA_START ? !lua.is_in_cycle : steps; steps > 0; steps--)
            if (!(lua.is_in_cycle = !lua_gc(state, LUA_GCSTEP, (size_t)0)))
                break;
    }
    blocks.may_refuse = 0;
}

static void lua_set_way(uint8_t way)
{
    lua.way = way;
}

const struct lma_port_collector lma_lua_table = {
    .abi_version = LMA_PORT_VERSION,
    .capabilities = LMA_INCREMENTAL | LMA_GENERATIONAL | LMA_WEAK_SLOTS | LMA_EPHEMERONS | LMA_WEAK_MODES |
                    LMA_FINALIZERS | LMA_CLASSES | LMA_PINS | LMA_PRESSURE | LMA_WAYS | LMA_TUNING,
    .cycles = 2,
    .open = lua_open_port,
    .allocate = lua_allocate,
    .collect = lua_collect,
    .get_root = lua_get_root,
    .set_root = lua_set_root,
    .load = lua_load_slot,
    .store = lua_store,
    .view = lua_view,
    .set_weak = lua_set_weak,
    .set_finalizer = lua_set_finalizer,
};

const struct lma_port_runtime lma_lua_runtime = {
    .abi_version = LMA_PORT_VERSION,
    .open = lua_open_runtime,
    .set_way = lua_set_way,
    .tune = lua_tune,
};

/* The kinds of object, how each is made, and where it keeps its slots and its data. */

/* What stays on the stack, and above it the operands of the current call. */
enum { REFERENCES = 1, FACTORIES, STACK_ROOT, OBJECT, TARGET };

/* In an OPEN_CLOSURE the slots lie on the stack of a coroutine. */
enum form { ARRAY, HASH, USERDATA, C_CLOSURE, LUA_CLOSURE, COROUTINE, OPEN_CLOSURE, FORMS, EPHEMERON, METATABLE };
/* The key of a table's first slot. The others have integers, since the order of other keys differs from run to run,
 * and with it the order of marking. With TARGET_KEY the target itself is the key. A table that is UNFINISHED has
 * integers too, and its constructor is still waiting for its last values. */
enum key { INTEGER_KEY, SHORT_KEY, LONG_KEY, FLOAT_KEY, POINTER_KEY, NEWINDEX_KEY, TARGET_KEY, UNFINISHED, KEYS };
/* A larger object is always a table with integers for keys. */
enum { MOST_VALUES = 32 };

/* A companion is a coroutine or a chunk that belongs to an object. It is the value of an ephemeron, so it lives as long
 * as the object does, but the collector comes to it late. This takes it from the top of the stack. */
static void lua_set_companion(State *state)
{
    if (lua_rawgeti(state, LUA_REGISTRYINDEX, COMPANIONS_KEY) == LUA_TNIL) {
        lua_pop(state, 1);
        lua_createtable(state, 0, 0);
        lua_createtable(state, 0, 1);
        lua_pushstring(state, "k");
        lua_setfield(state, -2, "__mode");
        lua_setmetatable(state, -2);
        lua_pushvalue(state, -1);
        lua_rawseti(state, LUA_REGISTRYINDEX, COMPANIONS_KEY);
    }
    lua_pushvalue(state, OBJECT);
    lua_pushvalue(state, -3);
    lua_rawset(state, -3);
    lua_pop(state, 2);
}

/* If the object's companion is a coroutine, moves it to the stack. Otherwise the stack stays as it is. */
static State *lua_take_companion(State *state)
{
    int top = lua_gettop(state);
    if (lua_rawgeti(state, LUA_REGISTRYINDEX, COMPANIONS_KEY) != LUA_TNIL) {
        lua_pushvalue(state, OBJECT);
        if (lua_rawget(state, -2) == LUA_TTHREAD) {
            lua_replace(state, -2);
            lua_pushnil(state);
            lua_set_companion(state);
            return (State *)lua_topointer(state, -1);
        }
    }
    lua_settop(state, top);
    return NULL;
}

static int lua_has_special_key(const struct header *header, int slot)
{
    return slot == 0 && header->key != INTEGER_KEY && header->key != UNFINISHED;
}

static long long lua_integer_key(const struct header *header, int slot)
{
    return header->form == HASH && header->key == INTEGER_KEY ? -slot : slot + 1;
}

static void lua_push_key(State *state, const struct header *header, int slot)
{
    switch (lua_has_special_key(header, slot) ? header->key : INTEGER_KEY) {
    case SHORT_KEY: lua_pushstring(state, header->variant % 2 ? "odd" : "even"); break;
    case LONG_KEY: lua_pushstring(state, TEN("long ")); break;
    case FLOAT_KEY: lua_pushnumber(state, 0.5); break;
    case POINTER_KEY: lua_pushlightuserdata(state, (void *)8); break;
    case NEWINDEX_KEY: lua_pushstring(state, "__newindex"); break;
    default: lua_pushinteger(state, lua_integer_key(header, slot));
    }
}

/* Pushes the object's one key that is no integer, and its value, if there is one. Unlike a look-up, this does not make
 * a string, which would revive one that is wrongly dead. */
static int lua_push_entry(State *state)
{
    for (lua_pushnil(state); lua_next(state, OBJECT); lua_pop(state, 1))
        if (!lua_isinteger(state, -2))
            return 1;
    return 0;
}

/* So that strong keys are tested too. */
static int lua_has_data_as_key(const struct header *header)
{
    return header->form == HASH && header->key == INTEGER_KEY && header->slots < MOST_VALUES;
}

/* An object has a value for each slot, and then one for its data. This may leave others below it. */
static void lua_push_value(State *state, const struct header *header, int slot)
{
    switch (header->form) {
    case USERDATA: lua_getiuservalue(state, OBJECT, slot + 1); break;
    case C_CLOSURE: case LUA_CLOSURE: case OPEN_CLOSURE: lua_getupvalue(state, OBJECT, slot + 1); break;
    case COROUTINE:
        lua_pushvalue((State *)lua_topointer(state, OBJECT), slot + 1);
        lua_xmove((State *)lua_topointer(state, OBJECT), state, 1);
        break;
    default:
        if (slot == header->slots && header->form == EPHEMERON)
            lua_rawgeti(state, OBJECT, slot + 1);
        else if (header->form != EPHEMERON && !lua_has_special_key(header, slot))
            lua_rawgeti(state, OBJECT, lua_integer_key(header, slot));
        else if (!lua_push_entry(state))
            lua_pushnil(state);
        else if (slot == 0 && (header->form == EPHEMERON || header->key == TARGET_KEY))
            lua_pop(state, 1);
    }
}

/* The plainest way to store the value on top, under an integer if the object is a table. */
static void lua_pop_value(State *state, const struct header *header, int slot)
{
    State *coroutine;
    switch (header->form) {
    case USERDATA: lua_setiuservalue(state, OBJECT, slot + 1); break;
    case C_CLOSURE: case LUA_CLOSURE: case OPEN_CLOSURE: lua_setupvalue(state, OBJECT, slot + 1); break;
    case COROUTINE:
        lua_xmove(state, coroutine = (State *)lua_topointer(state, OBJECT), 1);
        lua_replace(coroutine, slot + 1);
        break;
    default: lua_rawseti(state, OBJECT, lua_integer_key(header, slot));
    }
}

/* The body of a C closure. It takes a slot and a value. */
static int lua_set_own_upvalue(State *state)
{
    lua_copy(state, 2, LUA_REGISTRYINDEX - 1 - (int)lua_tointegerx(state, 1, NULL));
    return 0;
}

/* Pushes a chunk that makes a function with this many upvalues. The function takes a slot and a value, and assigns it.
 * If the chunk is given a way to pause, it does the same to its own variables each time that it is resumed.
 *
 * With a `number`, the function also has constants, names and an inner function that nothing else refers to.
 * So has the chunk's end, which is compiled after any step that the reader takes. */
static void lua_push_factory(State *state, int values, int number, struct reading reading)
{
    char names[5 * MOST_VALUES] = "v0", cases[32 * MOST_VALUES] = "if slot == 0 then v0 = x ", own[300] = "";
    char source[sizeof names + 2 * sizeof cases + sizeof own + 300];
    for (int value = 1; value < values; value++) {
        sprintf(names + strlen(names), ",v%d", value);
        sprintf(cases + strlen(cases), "elseif slot == %d then v%d = x ", value, value);
    }
    if (number)
        sprintf(own, "else local a%d = 's%d' return function(b%d) return a%d, 't%d' end, '%d" TEN("long ") "' ", number,
                number, number, number, number, number);
    sprintf(source,
            "local pause, %s = ... local function f(slot, x) %s%s end end "
            "while pause do local slot, x, is_last = pause(f) %s end if is_last then break end end "
            "local m%d = 'd%d' return f",
            names, cases, own, cases, number, number);
    lua_compile(state, source, reading);
}

/* Pushes the coroutine that has made a function with this many upvalues, and the function. */
static void lua_push_plain_closure(State *state, int values, int stays_open)
{
    if (lua_rawgeti(state, FACTORIES, values) == LUA_TNIL) {
        lua_pop(state, 1);
        UNREFUSED(lua_push_factory(state, values, 0, (struct reading){.pace = WHOLE}));
        lua_pushvalue(state, -1);
        lua_rawseti(state, FACTORIES, values);
    }
    if (stays_open)
        lua_pushcclosure(state, lua_pause, 0);
    lua_start(state, stays_open);
}

/* Makes a Lua function the OBJECT. Ways below 8 use a chunk that was compiled before, and those from 16 on read it in
 * pieces. The lowest bits choose the pace of that, whether the binary form is used, and whether that is stripped. */
static void lua_make_closure(State *state, const struct header *header, int way)
{
    static int chunks;
    int values = header->slots + 1, stays_open = header->form == OPEN_CLOSURE, is_binary = way >= 8 && way / 4 % 2;
    struct reading reading = {.pace = way < 16 ? WHOLE : way % 2 ? COLLECTING_ONCE : way % 4 ? STEPPING_ONCE : STEPPING,
                              .number = header->variant};
    if (way < 8) {
        lua_push_plain_closure(state, values, stays_open);
    } else {
        if (is_binary)
            UNREFUSED(lua_push_factory(state, values, ++chunks, (struct reading){.pace = WHOLE}));
        else
            lua_push_factory(state, values, ++chunks, reading);
        if (is_binary && stays_open)
            lua_reload(state, way >= 24, reading);
        lua_pushvalue(state, -1);
        if (stays_open)
            lua_pushcclosure(state, lua_pause, 0);
        lua_start(state, stays_open);
        /* That leaves the coroutine as the companion of an open closure, and the chunk as that of a closed one. */
        lua_copy(state, stays_open ? -2 : -3, OBJECT);
        lua_replace(state, -2);
    }
    if (is_binary && !stays_open) {
        lua_replace(state, OBJECT);
        lua_reload(state, way >= 24, reading);
        /* Loading has made the globals its first upvalue. */
        lua_pushnil(state);
        lua_setupvalue(state, OBJECT, 1);
    } else if (way == 0 || (way < 8 && !stays_open)) {
        lua_replace(state, OBJECT);
    } else {
        lua_insert(state, OBJECT);
        lua_set_companion(state);
    }
}

/* Makes a table the OBJECT, and the coroutine that is constructing it its companion. */
static void lua_make_unfinished_table(State *state)
{
    Debug frame;
    lua_push_code(state, "local pause = ... return {pause()}");
    lua_pushcclosure(state, lua_pause, 0);
    State *coroutine = lua_start(state, 1);
    lua_pop(state, 1);
    lua_getstack(coroutine, 1, &frame);
    lua_getlocal(coroutine, &frame, 2);
    lua_xmove(coroutine, state, 1);
    lua_insert(state, OBJECT);
    lua_set_companion(state);
}

/* Lua sweeps a hundred objects in a step, so a small heap is otherwise never seen half swept. */
static void lua_make_garbage(State *state, int count)
{
    for (; count > 0; count--)
        lua_createtable(state, 0, 0), lua_pop(state, 1);
}

/* Puts a new object in the place of the OBJECT, which is above the top. Gives its block's header. */
static struct header *lua_make_object(State *state, const struct header *header, size_t size, int way)
{
    int values = header->slots + 1;
    if (way >= 24 && header->form != LUA_CLOSURE && header->form != OPEN_CLOSURE)
        UNREFUSED(lua_make_garbage(state, 90 + header->variant % 12));
    switch (header->form) {
    case USERDATA: {
        struct header **memory = lua_newuserdatauv(state, sizeof *memory + size, values - 1);
        *memory = blocks.newest_userdata;
        break;
    }
    case C_CLOSURE:
        lua_make_room(state, state, values + 20);
        lua_settop(state, OBJECT - 1 + values);
        lua_pushcclosure(state, lua_set_own_upvalue, values);
        break;
    case LUA_CLOSURE: case OPEN_CLOSURE: lua_make_closure(state, header, way); break;
    case COROUTINE: {
        State *coroutine = lua_newthread(state);
        lua_make_room(state, coroutine, values + 1);
        lua_settop(coroutine, values);
        break;
    }
    default:
        if (header->key == UNFINISHED)
            lua_make_unfinished_table(state);
        else if (way >= 2 * KEYS)
            lua_run(state, header->form == ARRAY ? "return {nil, nil}" : "return {[0] = nil}", 0, 1);
        else
            lua_createtable(state, header->form == ARRAY || header->key != INTEGER_KEY ? values : 0, 0);
    }
    lua_settop(state, OBJECT);
    return lua_header(state, OBJECT);
}

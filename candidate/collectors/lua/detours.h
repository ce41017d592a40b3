/* Detours: pieces of Lua code that take a value through one part of the language and give it back. Under pressure, or
 * with the collector running, that puts a collection at each place where the interpreter allocates.
 *
 * None keeps the value anywhere. An error is allowed only after a request for memory has failed. */

#define TEN(text) text text text text text text text text text text
/* Calls a function at each height of the stack, so that once there is just not enough room. */
#define AT_EACH_HEIGHT "local function heights(n, f, ...) if n > 0 then f() return heights(n - 1, f, n, ...) end end "
/* More than the room that a C function is sure of, so that this frame is the one that comes to the stack's end. */
#define MANY_LOCALS "local " TEN("a,a,") "a,a,a,a "
#define GROW "local function grow(n) return n > 0 and 1 + grow(n - 1) or 0 end "

static const char *const lua_detours[] = {
    /* Tail calls with more and more arguments. */
    "local function f(n, ...) if n == 0 then return ... end return f(n - 1, (...), {}, ...) end return f(24, ...)",
    /* A stack that grows, and shrinks under its frames. */
    "local function f(n, v) local t = {v} if n > 0 then f(n - 1, v) end if n % 16 == 3 then step() end return t[1] end "
    "return f(40, ...)",
    /* Large frames: in a call, in a tail call, and with variable arguments. */
    "local function f(v) local " TEN("a,a,a,a,a,a,a,a,a,") "a; local w = v return w end "
    "local function g(" TEN("a,a,a,a,a,a,a,a,a,") "...) local " TEN("b,b,b,b,b,b,b,b,b,") "b = ... return {} end "
    "local function tail(...) return f(...) end "
    "local v = f(...) collect() g({}) collect() return (tail(v, {}))",
    /* Errors, their messages and their handlers. */
    GROW "local v = ... local _, e = pcall(function() error({v}) end) "
    "pcall(function() local t = {} return t.missing.field end) pcall(function() return {} .. 1.5 end) "
    "xpcall(function() return #grow end, function(m) grow(30) return {m} end) return e[1]",
    /* Values that pass between coroutines, one of which ends by an error. */
    "local co = create() local t = resume(co, function(t) while true do t = {yield(t)} end end, {...}) "
    "for i = 1, 4 do t = resume(co, t)[1] step() end "
    "pcall(resume, create(), function(x) local function f() return x end error(f) end, t) return t[1]",
    /* Variables that are closed on the way out of a block, a function and an error. */
    GROW "local n = 0 local mt = {__close = function(c) grow(c[2]) n = n + #c end} "
    "local function f(...) local c <close> = setmetatable({{}, 40}, mt) return ... end "
    "local t = f({...}, {}) do local c <close> = setmetatable({t, 90}, mt) end step() "
    "pcall(function() local c <close> = setmetatable({t, 60}, mt) error({}) end) return t[1]",
    /* The table of strings grows and shrinks. */
    "local t = {} for i = 1, 150 do t['k' .. i] = i end t['k' .. 7.5] = ... "
    "for i = 1, 150 do check(t['k' .. i] == i) t['k' .. i] = nil end collect() return t['k' .. 7.5]",
    /* Short strings that are made again while they are dead, and long ones. */
    "local t = {} for i = 1, 24 do local dead = #('r' .. i % 5) step() t[i] = 'r' .. (i + 3) % 5 "
    "t[i - 2] = nil t.long = t[i] .. '" TEN("long ") "' .. i check(t[i] == 'r' .. (i + 3) % 5) end return ...",
    /* Open upvalues that die while others are made, and are closed by a loop. */
    "local x, y, z = ..., {}, {}; (function() return z end)(); (function() return y end)() "
    "local fs = {} for i = 1, 4 do local a, b = {}, {x} fs[i] = function() return a, b end step() b = {x} end "
    "for i = 1, 4 do local _, b = fs[i]() check(b[1] == x) end return (function() return x end)()",
    /* Keys that are removed during a traversal. */
    "local co, t, n = create(), {[{}] = 1, [{}] = 2, ['k' .. 1] = 3, [1 .. '" TEN("long ") "'] = 4, [function() end] = 5}, 0 "
    "resume(co, function(t) yield() for k in next, t do t[k] = nil n = n + 1 yield() end end, t) "
    "for i = 1, 6 do resume(co) collect() end check(n == 5) return ...",
    /* Metamethods, at each height of the stack. */
    AT_EACH_HEIGHT "local v = ... local function m() return {v} end "
    "local t = setmetatable({}, {__index = m, __newindex = m, __add = m, __concat = m, __len = m, __lt = m, __call = m}) "
    "local function use() " MANY_LOCALS "t.x = {} return t < t and t.x[1] == (t + 1)[1] and (t .. 2)[1] == t()[1] end "
    "heights(44, function() check(use()) end) "
    "return (#t)[1]",
    /* Metamethods that only a weak metatable holds, and which may therefore be gone. Each is used by itself, right after
     * a table has grown, which leaves the collector a debt. */
    AT_EACH_HEIGHT "local mt = setmetatable({}, {__mode = 'v'}) local t, junk = setmetatable({}, mt) "
    "local function arm() junk = {} mt.__call, mt.__index = function() return t end, function() return t end end "
    "local function call() for i = 1, 17 do junk[i] = i end " MANY_LOCALS "a = t(1, 2) end "
    "local function index() for i = 1, 17 do junk[i] = i end " MANY_LOCALS "a = t.x end "
    "heights(44, function() arm() pcall(call) end) heights(44, function() arm() pcall(index) end) return ...",
    /* Garbage whose finalizers allocate, fail, and come back for more. */
    GROW "local mt = {} function mt.__gc(o) check(o[1][1] == 7) o[2] = o[2] + 1 o[1] = {7} "
    "if o[2] < 3 then setmetatable(o, mt) elseif o[2] == 4 then grow(40) elseif o[2] == 5 then error({}) end end "
    "for i = 1, 6 do setmetatable({{7}, i - 1}, mt) local s, f = 'f' .. i, function() return i end end return ...",
    /* A table that outlives failures to resize it, while its array grows and shrinks. */
    "local t, n = {}, 0 local function set(k, v) t[k] = v end "
    "local function try(k, v) local was = t[k] if pcall(set, k, v) then was = v end check(t[k] == was) return was end "
    "for i = 1, 16 do try(i, {}) end local last = try(16, {...}) for i = 3, 15 do t[i] = nil end "
    "for i = 1, 9 do try(-i, {}) check(t[16] == last) end return last[1]",
    /* Chains through the keys of two weak tables. */
    "local e, first = {setmetatable({{}}, {__mode = 'k'}), setmetatable({}, {__mode = 'k'})}, {} "
    "local function link(k, v) for i = 1, 9 do local n = {v} e[i % 3 % 2 + 1][k], e[1][{}] = n, {} k = n end end "
    "link(first, ...) step() collect() for i = 1, 9 do first = e[i % 3 % 2 + 1][first] end return first[1]",
    /* A constructor during which the table grows old. */
    "local function late(v) collect() return {v}, {v} end local t = {" TEN("1,2,3,4,5,") "x = {}, late(...)} "
    "step() step() return t[52][1]",
    /* Hooks that allocate and move the stack. */
    "local function f(...) local c <close> = setmetatable({}, {__close = function() end}) return {...}, ... end "
    "return hooked(function(v) for i = 1, 3 do v = f(v)[1] end return v end, ...)",
    /* The rest of the C interface that allocates. */
    GROW "return through_c(..., setmetatable({}, {__close = function() grow(60) end}), function() return 1 end)",
    /* Stack slots that were used once, lie above the top for a while, and then belong to a frame again. */
    AT_EACH_HEIGHT "local t = setmetatable({}, {__newindex = function() end}) "
    "local function f() local t, " TEN("a,") "b = t, " TEN("{},") "{} t[{}] = {} end "
    "local function g() local x = {} if not x then local " TEN("a,a,a,") "a end end "
    "heights(12, function() f() collect() g() end) return ...",
    /* The whole life of another state. */
    "another_state([=[local n, mt = 0, {} function mt.__gc(o) check(o[1][1] == 7) n = n + 1 "
    "if n < 9 then setmetatable({{7}}, mt) end end "
    "for i = 1, 4 do kept = setmetatable({{7}, kept}, mt) step() setmetatable({{7}}, mt) end "
    "co = create() resume(co, function(x) f = function() return x end yield() end, {})]=]) return ...",
    /* The table of strings is left too large for a later collection. */
    "local t = {} for i = 1, 260 do t[i] = 1000 + i .. '' end return ...",
    /* Finalizers run in reverse order, after weak values have gone and before weak keys go. */
    "another_state([=[local values, keys, all, last = setmetatable({}, {__mode = 'v'}), setmetatable({}, {__mode = 'k'}), {}, 5 "
    "local mt = {__gc = function(o) check(refused() or o[1] == last - 1 and not values[o[1]] and keys[o] ~= nil) last = o[1] end} "
    "for i = 1, 4 do all[i] = setmetatable({i}, mt) values[i], keys[all[i]] = all[i], {} end "
    "collect() all = nil collect() check(refused() or last == 1) collect() check(refused() or not next(keys))]=]) return ...",
    /* Objects of each age whose finalizers have to wait, since the C stack is full. */
    "another_state([=[local mt = {__gc = function(o) check(o[1][1] == 7) end} "
    "for age = 0, 2 do local o = setmetatable({{7}}, mt) for i = 1, age do step() end o[1] = {7} o = nil "
    "step_at_limit(age % 2) step_at_limit(age) step() end]=]) return ...",
    /* Coroutines whose variables are closed by a reset, after a yield and after an error. */
    GROW "local mt = {__close = function(c) step() grow(30) check(c[1][1] == 7) end} for i = 1, 2 do local co = create() "
    "pcall(resume, co, function(x) local c <close> = setmetatable({x}, mt) if i == 1 then yield(function() return x end) end "
    "error({}) end, {7}) step() reset(co) end return ...",
    /* Coroutines of each age that assign a table of each mode to a variable and die. A closure goes on using it. */
    "for age = 0, 2 do for mode = 1, 4 do local co = create() "
    "local get = resume(co, function() local x x = yield(function() return x end) yield() end) for i = 1, age do step() end "
    "resume(co, setmetatable({0}, {__mode = ({'', 'k', 'v', 'kv'})[mode]})) co = nil step() "
    "get()[1] = {7} step() step() check(mode > 2 or get()[1][1] == 7) end end return ...",
    /* The rest need Lua 5.5. First, tables of variable arguments that are and are not really made. */
    AT_EACH_HEIGHT "local function read(...t) return t[t.n] end local function pass(...t) t[1] = {t[1]} step() return t, ... end "
    "local v = ... heights(12, function() local t, first = pass(v, {}, {}) check(read({}, t)[1] == first) v = first[1] end) return v",
    /* Globals that are declared, which checks that they were nil. */
    "local step, pcall, t = step, pcall, {...} local _ENV = {} global a, b = t, {} step() "
    "pcall(function() global a = {} end) global function f() return a[1] end step() return f()",
    /* Strings whose bytes lie outside Lua's heap, as values and as keys. */
    "local t = {} for i = 1, 6 do local s = external(i % 2 == 0 and 'k' .. i or '" TEN("long ") "' .. i) t[s] = {s} step() end "
    "collect() for k, v in next, t do check(t[k .. ''] == v and v[1] == k) end check(t.k2) return ...",
};
enum { DETOURS_OF_55 = 3, DETOURS = sizeof lua_detours / sizeof *lua_detours };

static int lua_base_check(State *state)
{
    lua_check(lua_toboolean(state, 1), "Lua code has computed a wrong result");
    return 0;
}

static int lua_base_setmetatable(State *state)
{
    lua_setmetatable(state, 1);
    return 1;
}

static int lua_base_next(State *state)
{
    lua_settop(state, 2);
    return lua_next(state, 1) ? 2 : 0;
}

static int lua_base_pcall(State *state)
{
    lua_pushboolean(state, lua_pcall(state, lua_gettop(state) - 1, 1) == LUA_OK);
    lua_insert(state, 1);
    return 2;
}

static int lua_base_xpcall(State *state)
{
    lua_insert(state, 1);
    lua_pcallk(state, 0, 0, 1, 0, NULL);
    return 0;
}

static int lua_base_create(State *state)
{
    lua_newthread(state);
    return 1;
}

/* The first time, it is also given the function to run. */
static int lua_base_resume(State *state)
{
    State *coroutine = (State *)lua_topointer(state, 1);
    lua_continue(state, coroutine, lua_gettop(state) - 1, lua_type(state, 2) == LUA_TFUNCTION);
    return 1;
}

static void lua_hook(State *state, Debug *unused)
{
    (void)unused;
    lua_createtable(state, 0, 0);
    lua_checkstack(state, 100);
    lua_step(state);
}

static int lua_base_hooked(State *state)
{
    enum { CALLS_RETURNS_AND_COUNT = 1 | 2 | 8 };
    lua_sethook(state, lua_hook, CALLS_RETURNS_AND_COUNT, 7);
    int has_failed = lua_pcall(state, 1, 1);
    lua_sethook(state, NULL, 0, 0);
    lua_raise_if(state, has_failed);
    return 1;
}

/* Takes the value, something to close, and a Lua function. */
static int lua_base_through_c(State *state)
{
    Debug debug;
    lua_pushvalue(state, 2);
    lua_toclose(state, -1);
    lua_pushvalue(state, 3);
    lua_getinfo(state, ">L", &debug);
    lua_pushnumber(state, 1.5);
    lua_tolstring(state, -1, NULL);
    lua_pushfstring(state, "%s %d %s", TEN(TEN("abc")), 7, "end");
    lua_pushinteger(state, 12);
    lua_concat(state, 3);
    lua_check(!strcmp(lua_tolstring(state, -1, NULL), "1.5" TEN(TEN("abc")) " 7 end12"), "Lua has joined strings wrongly");
    lua_settop(state, 1);
    return 1;
}

/* Copies a string into a block that Lua has to give back. */
static int lua_base_external(State *state)
{
    size_t size;
    const char *text = lua_tolstring(state, 1, &size);
    char *copy;
    UNREFUSED(copy = lua_memory(NULL, NULL, 0, size + 1));
    lua_pushexternalstring(state, memcpy(copy, text, size + 1), size, lua_memory, NULL);
    return 1;
}

static void lua_open_base(State *state);

static int lua_base_reset(State *state)
{
    lua_closethread((State *)lua_topointer(state, 1), state);
    return 0;
}

static int lua_base_refused(State *state)
{
    lua_pushboolean(state, blocks.has_refused);
    return 1;
}

/* Calls itself until the C stack is full, and takes a step so many calls short of that. Gives its distance from there. */
static int lua_base_step_at_limit(State *state)
{
    lua_gc(state, LUA_GCSTOP);
    lua_pushcclosure(state, lua_base_step_at_limit, 0);
    lua_pushvalue(state, 1);
    long long distance = lua_pcall(state, 1, 1) == LUA_OK ? lua_tointegerx(state, -1, NULL) + 1 : 0;
    if (distance == lua_tointegerx(state, 1, NULL))
        lua_step(state);
    lua_pushinteger(state, distance);
    return 1;
}

static int lua_fill_another_state(State *state)
{
    lua_open_base(state);
    lua_run(state, lua_topointer(state, 1), 0, 0);
    return 0;
}

/* Runs the code in a state of its own, in each mode. */
static int lua_base_another_state(State *outer)
{
    for (int is_generational = 0; is_generational < 2; is_generational++) {
        size_t in_use = blocks.in_use;
        State *state = lua_newstate(lua_memory, NULL, 0);
        if (state) {
            if (is_generational)
                lua_gc(state, LUA_GCGEN, 0, 0);
            lua_pushcclosure(state, lua_fill_another_state, 0);
            lua_pushlightuserdata(state, (void *)lua_tolstring(outer, 1, NULL));
            lua_check(lua_pcall(state, 1, 0) == LUA_OK || blocks.has_refused, "Lua code has failed in a new state");
            lua_close(state);
        }
        lua_check(blocks.in_use == in_use, "a state that was closed has left blocks behind");
    }
    return 0;
}

/* Defines the globals that the detours use, unless they are there. */
static void lua_open_base(State *state)
{
    const struct { const char *name; lua_CFunction function; } all[] = {
        {"step", lua_step}, {"collect", lua_collect_all}, {"error", lua_error}, {"yield", lua_pause},
        {"setmetatable", lua_base_setmetatable}, {"next", lua_base_next}, {"pcall", lua_base_pcall},
        {"xpcall", lua_base_xpcall}, {"create", lua_base_create}, {"resume", lua_base_resume},
        {"hooked", lua_base_hooked}, {"through_c", lua_base_through_c}, {"another_state", lua_base_another_state},
        {"reset", lua_base_reset}, {"refused", lua_base_refused}, {"step_at_limit", lua_base_step_at_limit},
        {"external", lua_is_55 ? lua_base_external : NULL}, {"check", lua_base_check},
    };
    int is_open = lua_getglobal(state, "check") != LUA_TNIL;
    lua_pop(state, 1);
    for (size_t index = 0; !is_open && index < sizeof all / sizeof *all; index++)
        if (all[index].function) {
            lua_pushcclosure(state, all[index].function, 0);
            lua_setglobal(state, all[index].name);
        }
}

/* A trace tends to take one detour many times, so the latest stays compiled. */
static void lua_push_detour(State *state, int number)
{
    static int compiled = -1;
    lua_open_base(state);
    if (compiled != number) {
        lua_push_code(state, lua_detours[number]);
        lua_rawseti(state, LUA_REGISTRYINDEX, DETOUR_KEY);
        compiled = number;
    }
    lua_rawgeti(state, LUA_REGISTRYINDEX, DETOUR_KEY);
}

/* Replaces the value on top by what the detour gives for it. A coroutine has a smaller stack than the main thread. */
static void lua_take_detour(State *state, int number, int is_in_coroutine)
{
    int value = lua_gettop(state), is_nil = lua_type(state, value) == LUA_TNIL;
    UNREFUSED(lua_push_detour(state, number % (DETOURS - DETOURS_OF_55 * !lua_is_55)));
    is_nil ? lua_pushboolean(state, 1) : lua_pushvalue(state, value);
    is_in_coroutine ? (void)lua_start(state, 1) : lua_call(state, 1, 1);
    /* A detour that catches errors may have lost its value to one. */
    int is_same = is_nil ? lua_type(state, -1) == LUA_TBOOLEAN : lua_rawequal(state, -1, value);
    lua_check(is_same || blocks.has_refused, "Lua code has given back another value than it was given");
    lua_settop(state, value);
}

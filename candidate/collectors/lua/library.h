/* The functions and constants of Lua 5.4 and 5.5 that the adapter uses. None is from the standard libraries. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../link.h"
#include "lma_port.h"

typedef struct lua_State State;
typedef int (*lua_CFunction)(State *);
/* Room for a lua_Debug. */
typedef struct { void *words[64]; } Debug;

#define LUA_FUNCTIONS(X) \
    X(State *, lua_newstate, (void *(*)(void *, void *, size_t, size_t), void *, unsigned)) /* 5.5 takes a seed */ \
    X(void, lua_close, (State *)) \
    X(void *, lua_newuserdatauv, (State *, size_t, int)) \
    X(double, lua_version, (State *)) \
    X(int, lua_gc, (State *, int, ...)) \
    X(void, lua_settop, (State *, int)) \
    X(int, lua_gettop, (State *)) \
    X(int, lua_checkstack, (State *, int)) \
    X(void, lua_copy, (State *, int, int)) \
    X(void, lua_rotate, (State *, int, int)) \
    X(void, lua_xmove, (State *, State *, int)) \
    X(int, lua_type, (State *, int)) \
    X(int, lua_isinteger, (State *, int)) \
    X(int, lua_rawequal, (State *, int, int)) \
    X(int, lua_toboolean, (State *, int)) \
    X(long long, lua_tointegerx, (State *, int, int *)) \
    X(const void *, lua_topointer, (State *, int)) \
    X(const char *, lua_tolstring, (State *, int, size_t *)) \
    X(void, lua_pushvalue, (State *, int)) \
    X(void, lua_pushnil, (State *)) \
    X(void, lua_pushboolean, (State *, int)) \
    X(void, lua_pushinteger, (State *, long long)) \
    X(void, lua_pushnumber, (State *, double)) \
    X(void, lua_pushlightuserdata, (State *, void *)) \
    X(const char *, lua_pushstring, (State *, const char *)) \
    X(const char *, lua_pushlstring, (State *, const char *, size_t)) \
    X(const char *, lua_pushfstring, (State *, const char *, ...)) \
    X(void, lua_pushcclosure, (State *, lua_CFunction, int)) \
    X(void, lua_concat, (State *, int)) \
    X(void, lua_toclose, (State *, int)) \
    X(void, lua_createtable, (State *, int, int)) \
    X(int, lua_rawget, (State *, int)) \
    X(int, lua_rawgeti, (State *, int, long long)) \
    X(void, lua_rawset, (State *, int)) \
    X(void, lua_rawseti, (State *, int, long long)) \
    X(void, lua_rawsetp, (State *, int, const void *)) \
    X(void, lua_settable, (State *, int)) \
    X(void, lua_seti, (State *, int, long long)) \
    X(void, lua_setfield, (State *, int, const char *)) \
    X(int, lua_getglobal, (State *, const char *)) \
    X(void, lua_setglobal, (State *, const char *)) \
    X(int, lua_next, (State *, int)) \
    X(int, lua_getmetatable, (State *, int)) \
    X(int, lua_setmetatable, (State *, int)) \
    X(int, lua_getiuservalue, (State *, int, int)) \
    X(int, lua_setiuservalue, (State *, int, int)) \
    X(const char *, lua_getupvalue, (State *, int, int)) \
    X(const char *, lua_setupvalue, (State *, int, int)) \
    X(void, lua_upvaluejoin, (State *, int, int, int, int)) \
    X(int, lua_getstack, (State *, int, Debug *)) \
    X(int, lua_getinfo, (State *, const char *, Debug *)) \
    X(const char *, lua_getlocal, (State *, const Debug *, int)) \
    X(void, lua_sethook, (State *, void (*)(State *, Debug *), int, int)) \
    X(State *, lua_newthread, (State *)) \
    X(int, lua_resume, (State *, State *, int, int *)) \
    X(int, lua_yieldk, (State *, int, intptr_t, void *)) \
    X(void, lua_callk, (State *, int, int, intptr_t, void *)) \
    X(int, lua_pcallk, (State *, int, int, int, intptr_t, void *)) \
    X(int, lua_error, (State *)) \
    X(int, lua_load, (State *, const char *(*)(State *, void *, size_t *), void *, const char *, const char *)) \
    X(int, lua_dump, (State *, int (*)(State *, const void *, size_t, void *), void *, int))
LUA_FUNCTIONS(LMA_DECLARE)
#define LUA_55_FUNCTIONS(X) \
    X(int, lua_closethread, (State *, State *)) \
    X(const char *, lua_pushexternalstring, (State *, const char *, size_t, void *(*)(void *, void *, size_t, size_t), void *))
LUA_55_FUNCTIONS(LMA_DECLARE)
static int lua_is_55;

/* From lua.h. */
enum { LUA_TNIL, LUA_TBOOLEAN, LUA_TLIGHTUSERDATA, LUA_TNUMBER, LUA_TSTRING, LUA_TTABLE, LUA_TFUNCTION };
enum { LUA_TUSERDATA = 7, LUA_TTHREAD };
enum { LUA_GCSTOP, LUA_GCRESTART, LUA_GCCOLLECT, LUA_GCSTEP = 5, LUA_GCPARAM = 9 };
enum { LUA_GCPMINORMUL, LUA_GCPMAJORMINOR, LUA_GCPMINORMAJOR, LUA_GCPPAUSE, LUA_GCPSTEPMUL, LUA_GCPSTEPSIZE };
enum { LUA_MULTRET = -1, LUA_OK, LUA_YIELD };
#define LUA_GCGEN (lua_is_55 ? 7 : 10)
#define LUA_GCINC (LUA_GCGEN + 1)
#define LUA_REGISTRYINDEX (lua_is_55 ? -(0x7fffffff / 2 + 1000) : -1001000)
#define lua_call(state, arguments, results) lua_callk(state, arguments, results, 0, NULL)
#define lua_pcall(state, arguments, results) lua_pcallk(state, arguments, results, 0, 0, NULL)
#define lua_pop(state, count) lua_settop(state, -(count) - 1)
#define lua_insert(state, index) lua_rotate(state, index, 1)
#define lua_replace(state, index) (lua_copy(state, -1, index), lua_pop(state, 1))

const char *lma_lua_link(lma_find find, void *library)
{
    LUA_FUNCTIONS(LMA_LINK)
    if ((lua_is_55 = lua_version(NULL) == 505)) {
        LUA_55_FUNCTIONS(LMA_LINK)
        return NULL;
    }
    /* Of this older form, only 5.4.5 reads the second argument. */
    *(void **)&lua_closethread = find(library, "lua_resetthread");
    /* Each version has functions of the same names, with other arguments and constants. */
    return lua_version(NULL) == 504 && lua_closethread ? NULL : "the interface of Lua 5.4 or 5.5";
}

#!/bin/sh
# Stands before rustc, and adds flags for all but build scripts and macros. RUSTFLAGS would displace the user's own.
case " $* " in
*" --target "*) exec "$@" @FLAGS@ ;;
esac
exec "$@"

// What the stubs in a user's library call in the bridge, of which a process has one.
#pragma once
#include <stdint.h>

typedef uint64_t Word;

// Has Python serve a call. `image` is the address at which the caller's library is loaded.
extern "C" Word workbench_serve(const void* image, const char* name, const Word* arguments);

// Ends the guarded call that this thread is in. It returns if there is none.
extern "C" void workbench_exit(int status);

#pragma once

#include "driver/state.h"

// No CUDA header is needed. An entry point declares only its first parameters, as far as it reads them.
#define DRYFIT_SUCCEEDS(name) \
  DRYFIT_ENTRY int name() { return dryfit::driver::success; }
#define DRYFIT_MAKES_HANDLE(name) \
  DRYFIT_ENTRY int name(void** handle) { return dryfit::driver::answer(handle, dryfit::driver::new_handle()); }
#define DRYFIT_LAUNCHES(name)          \
  DRYFIT_ENTRY int name() {            \
    dryfit::driver::host().launch({}); \
    return dryfit::driver::success;    \
  }
#define DRYFIT_WAITS(name)                \
  DRYFIT_ENTRY int name() {               \
    dryfit::driver::host().synchronize(); \
    return dryfit::driver::success;       \
  }
#define DRYFIT_REFUSES(name) \
  DRYFIT_ENTRY int name() { return dryfit::driver::refuse(#name); }
/// For a function that has a second name, as of a later version or for each thread's own default stream.
#define DRYFIT_ALSO(name, other) DRYFIT_ENTRY int other() __attribute__((alias(#name)));

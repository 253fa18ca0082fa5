#pragma once

#include <dlfcn.h>

#include <atomic>

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and lists of parameters.

/// Defines the C library's function `name`. Its own name in C++ keeps it apart from the library's declaration.
#define DRYFIT_INTERPOSE(Result, name, parameters)                                              \
  extern "C" [[gnu::visibility("default")]] Result interposed_##name parameters __asm__(#name); \
  Result interposed_##name parameters

/// The definition of `name` that ours hides.
#define DRYFIT_NEXT(name)                                                \
  [] {                                                                   \
    static constinit std::atomic<void*> found = nullptr;                 \
    if (found == nullptr) found = ::dlsym(RTLD_NEXT, #name);             \
    return reinterpret_cast<decltype(&interposed_##name)>(found.load()); \
  }()

// NOLINTEND(bugprone-macro-parentheses)

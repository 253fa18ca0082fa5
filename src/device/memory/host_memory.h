#pragma once

#include <c10/core/Storage.h>

#include <cstddef>

#include "dryfit/recording.h"

// An offloaded optimizer makes host tensors that are larger than this machine's memory. They never get contents, but
// Linux refuses such a request outright unless it says that it will not be used in full.
namespace dryfit::device {

class Installation;

void* allocate_on_host(std::size_t bytes);
void free_on_host(void* data);

/// Makes torch take its host memory from the functions above, and counts it for `recording.host`.
void install_host_allocator(Installation& installation, Recording& recording);

/// Counts a tensor of the program's that was made among dryfit's own, which are not counted.
void count_on_host(const c10::Storage& storage);

}  // namespace dryfit::device

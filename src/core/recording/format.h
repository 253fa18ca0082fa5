#pragma once

#include <string_view>

#include "base/json.h"

// The parts of a Recording's file that depend on its version. The two long tables come apart from the rest.
namespace dryfit::recording_format {

/// A CRC-32 for each field, by its path. A field that is added later leaves the others' as they are.
Json checksums(const Json& object, std::string_view allocations, std::string_view events);

/// Throws Error if the file has checksums and a figure has changed.
void verify(const Json& object, std::string_view allocations, std::string_view events);

/// Version 2's form of a file of version 1.
Json migrated_from_first(Json object);

}  // namespace dryfit::recording_format

#pragma once

#include <filesystem>

#include "base/files.h"
#include "dryfit/allocator_settings.h"
#include "dryfit/error.h"
#include "dryfit/gradient_case.h"
#include "dryfit/options.h"
#include "dryfit/replay.h"
#include "dryfit/report.h"
#include "dryfit/units.h"

namespace dryfit::fuzz {

/// Gives a file to every reader, and makes every report of what one accepts. Returns how many did.
/// Refusing with an Error is right; any other exception escapes.
inline int read_every_way(const std::filesystem::path& file) {
  const auto accepts = [](const auto& read) {
    try {
      read();
      return 1;
    } catch (const Error&) {
      return 0;
    }
  };
  const auto report = [&] {
    const AnyResult result = load(file);
    for (const Format format : {Format::text, Format::json, Format::html, Format::markdown, Format::csv,
                                Format::perfetto, Format::snapshot}) {
      accepts([&] { render(result, format); });
    }
    if (const auto* estimate = std::get_if<Estimate>(&result)) to_text(compare(*estimate, *estimate, Growth{0.05}));
  };
  const int files =
      accepts(report) + accepts([&] { to_text(load_gpus(file), true); }) + accepts([&] { to_text(replay(file, {})); });
  return files + accepts([&] { parse_memory(read_file(file)); }) + accepts([&] { parse_shape(read_file(file)); }) +
         accepts([&] { parse_growth(read_file(file)); }) + accepts([&] { parse_case(read_file(file)); }) +
         accepts([&] { AllocatorSettings::parse(read_file(file)); });
}

}  // namespace dryfit::fuzz

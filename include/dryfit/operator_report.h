#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "dryfit/gpu.h"

namespace dryfit {

/// The bytes of one application. The first four are as requested, before the allocator rounds them.
struct OperatorMemory {
  std::int64_t argument = 0;  ///< The operator's tensors and the vector.
  std::int64_t output = 0;
  std::int64_t temp = 0;
  std::int64_t peak = 0;       ///< The three above together.
  std::int64_t workspace = 0;  ///< cuBLAS's, which comes on top.
  std::int64_t needed = 0;     ///< What the card must have: the allocator's reserve and the context.
  bool fits = true;
  std::vector<std::string> assumptions;
};

/// In seconds.
struct OperatorTiming {
  double mean = 0;
  double std = 0;
  double min = 0;
  std::int64_t count = 0;
};

struct OperatorCost {
  OperatorMemory memory_bytes;
  std::optional<OperatorTiming> seconds;
};

struct OperatorRow {
  std::int64_t size = 0;
  OperatorCost value;
  OperatorCost gradient;  ///< Of the sum of the output and its gradient in the operator's parameters, together.
  std::string not_timed;  ///< Why a time that was asked for is missing.
};

/// The options of `dryfit operator`.
struct OperatorOptions {
  std::vector<std::int64_t> sizes;
  std::string method = "mv";
  std::string dtype = "float32";
  std::string solver = "auto";
  std::optional<double> rtol;
  std::optional<std::int64_t> max_iterations;
  std::string gpu{kDefaultGpu};  ///< For memory.
  std::string device = "cpu";    ///< For time.
  bool timing = true;
  std::optional<std::int64_t> samples;  ///< By default 100, or as few as 3 where those would take over a second.
};

struct OperatorReport {
  std::string kind;
  std::string method;
  std::string dtype;
  std::string solver;
  std::string gpu;
  std::string timed_on;           ///< Empty without timing.
  std::vector<OperatorRow> rows;  ///< By size.
  std::vector<std::string> assumptions;
  std::string torch_version;  ///< The one that memory is predicted for; empty in older files.

  void save(const std::filesystem::path& path, bool force = false) const;
  static OperatorReport load(const std::filesystem::path& path);
};

std::vector<std::string> operator_kinds();

/// The memory and time of a built-in kind, or of FILE.py:FUNCTION, and of its gradient, at each size.
OperatorReport analyze_operator(std::string_view kind, const OperatorOptions& options);

std::string to_text(const OperatorReport& report);
std::string to_json(const OperatorReport& report);

}  // namespace dryfit

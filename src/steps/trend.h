#pragma once

#include <cstdint>
#include <optional>

namespace dryfit::steps {

/// One number in a script, looked at now and then. It is a counter if it may yet reach values that it has not had.
class Trend {
 public:
  /// `is_unbroken` says that no loop has been shortened, so that a cycle which is seen is a whole one.
  void note(double value, std::int64_t step, bool is_unbroken);

  [[nodiscard]] bool has_moved() const { return direction_ != 0; }
  /// False for one that has gone through whole cycles, or has stood still for most of the run.
  [[nodiscard]] bool counts(std::int64_t step) const;

 private:
  std::optional<double> last_;
  int direction_ = 0;
  int turns_ = 0;
  std::int64_t moved_step_ = 0;
};

}  // namespace dryfit::steps

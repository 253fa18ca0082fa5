#pragma once

#include <algorithm>
#include <array>
#include <climits>
#include <cstring>
#include <string_view>

namespace dryfit::preload {

/// A path in a fixed buffer. File calls are made in signal handlers and after vfork, where nothing may be allocated.
class Path {  // NOLINT(*-member-init): clearing the whole buffer would slow every file call.
 public:
  Path() { cut(0); }  // NOLINT(*-member-init)
  explicit Path(std::string_view first, std::string_view second = {}) {
    assign(first, second);
  }  // NOLINT(*-member-init)

  /// Too long a path fills the buffer, which is one byte more than the kernel accepts.
  Path& operator+=(std::string_view more) {
    const std::size_t count = std::min(more.size(), PATH_MAX - size_);
    if (count > 0) std::memmove(&text_[size_], more.data(), count);
    cut(size_ + count);
    return *this;
  }
  void assign(std::string_view first, std::string_view second = {}) {
    size_ = 0;
    (*this += first) += second;
  }
  void cut(std::size_t size) {
    size_ = size;
    text_[size] = '\0';
  }
  /// The root is the empty path.
  void go_up() { cut(size_ == 0 ? 0 : view().rfind('/')); }

  [[nodiscard]] std::string_view view() const { return {text_.data(), size_}; }
  [[nodiscard]] const char* c_str() const { return size_ == 0 ? "/" : text_.data(); }
  [[nodiscard]] std::size_t size() const { return size_; }
  char* buffer() { return text_.data(); }

 private:
  std::array<char, PATH_MAX + 1> text_;
  std::size_t size_ = 0;
};

inline bool is_within(std::string_view path, std::string_view folder) {
  return path.starts_with(folder) && (path.size() == folder.size() || path[folder.size()] == '/');
}

}  // namespace dryfit::preload

#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "base/text.h"

namespace dryfit {

/// Writes plain data as a Python pickle, with only the opcodes that the reader in PyTorch's memory viewer knows.
class PickleWriter {
 public:
  void begin_list() { bytes_ += "]("; }
  void end_list() { bytes_ += 'e'; }
  void begin_dict() { bytes_ += "}("; }
  void end_dict() { bytes_ += 'u'; }
  void flag(bool value) { bytes_ += value ? '\x88' : '\x89'; }
  /// Makes a tuple of the last two values.
  void pair() { bytes_ += '\x86'; }

  void add(std::int64_t number) {
    const bool is_short = number == static_cast<std::int32_t>(number);
    bytes_ += is_short ? "J" : "\x8a\x08";
    add_digits(static_cast<std::uint64_t>(number), is_short ? 4 : 8);
  }

  void add(std::string_view text) {
    if (const auto known = texts_.find(text); known != texts_.end()) return repeat(known->second);
    const std::string shown = printable(text);
    bytes_ += 'X';
    add_digits(shown.size(), 4);
    bytes_ += shown;
    texts_.emplace(text, remember());
  }

  /// In a dict, these are keys and values in turn.
  void add_all(const auto&... values) { (add(values), ...); }

  /// Numbers the last value, so that `repeat` can write it again.
  std::uint32_t remember() {
    bytes_ += '\x94';
    return remembered_++;
  }

  void repeat(std::uint32_t number) {
    const bool is_short = number < 256;
    bytes_ += is_short ? 'h' : 'j';
    add_digits(number, is_short ? 1 : 4);
  }

  std::string finish() {
    bytes_ += '.';
    return std::move(bytes_);
  }

 private:
  void add_digits(std::uint64_t number, int count) {
    for (; count > 0; --count, number >>= 8U) bytes_ += static_cast<char>(number & 0xffU);
  }

  std::string bytes_ = "\x80\x04";
  std::map<std::string, std::uint32_t, std::less<>> texts_;
  std::uint32_t remembered_ = 0;
};

}  // namespace dryfit

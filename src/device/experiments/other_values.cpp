#include "device/experiments/other_values.h"

#include <ATen/ATen.h>

#include <cmath>

#include "device/dispatch/shapes.h"

namespace dryfit::experiments {
namespace {

using device::Contents;

// The first overflows a perplexity, and the second still trips a test for a loss that has diverged.
constexpr std::array kMagnitudes = {16384.0, 24.0, 2.0};
constexpr std::array kFurtherMagnitudes = {262144.0, 96.0, 6.0};

bool shares_a_total(const Read& read) {
  return read.bounds.are_counts && read.contents == Contents::typical && read.values.numel() > 1;
}

double largest_of(c10::ScalarType dtype) {
  if (dtype == at::kShort) return 32767;
  return dtype == at::kHalf ? 65504 : dtype == at::kInt ? 2147483647 : 1e18;
}

/// One element gets the whole sum, as one expert may get all tokens.
at::Tensor all_in_one(const at::Tensor& counts, bool is_last) {
  const at::Tensor all = at::zeros({counts.numel()}, counts.options());
  all[is_last ? -1 : 0].copy_(counts.sum());
  return all.view(counts.sizes());
}

/// The end of the range, or on a later rung a value just inside it.
double near_end(const Read& read, double end, double inwards, int rung) {
  const double width = read.bounds.high - read.bounds.low;
  const double step = read.is_whole() || !read.bounds.is_finite() ? 1 : width / 10;
  return end + (inwards * std::min(step * rung, width));
}

// Floats that are never negative have no least value as far as sizes go, since code divides by them.
bool is_open_below(const Read& read) {
  return !read.is_whole() && (read.bounds.low == 0 || std::isinf(read.bounds.low));
}

}  // namespace

Question question_about(const Read& read) {
  if (read.bounds.is_certain() || read.values.is_complex() || (!read.is_whole() && read.values.element_size() == 1))
    return {};
  if (shares_a_total(read)) return {{1}, {1}};
  const device::PlainDispatch plain;
  const auto room_up_to = [&](double end) {
    return Room{(read.values.to(at::kDouble) == end).all().item<bool>() ? 0 : read.is_flag() ? 1 : 2};
  };
  const int rungs = kMagnitudes.size();
  Question question{
      std::isinf(read.bounds.high) ? Room{rungs, true} : room_up_to(read.bounds.high),
      is_open_below(read) ? Room{2, true} : room_up_to(std::isinf(read.bounds.low) ? 0 : read.bounds.low)};
  // Other ranks run the same script on like data, so what they send is not boundlessly larger.
  if (read.contents == Contents::alike && !read.is_flag()) question = {{question.above.rungs}, {}};
  return question;
}

at::Tensor values_for(const Read& read, const Variant& variant) {
  const device::PlainDispatch plain;
  const bool is_above = variant.side == Variant::Side::above;
  if (shares_a_total(read)) return all_in_one(read.values, !is_above);
  const double magnitude = (variant.is_further ? kFurtherMagnitudes : kMagnitudes).at(variant.rung);
  const auto [low, high, are_counts] = read.bounds;
  const c10::ScalarType dtype = read.values.scalar_type();
  if (is_above && std::isinf(high)) {
    const double times = std::max(magnitude / 2048, variant.is_further ? 4.0 : 2.0);
    return (read.values.to(at::kDouble).abs() * times).clamp(std::max(magnitude, low), largest_of(dtype)).to(dtype);
  }
  const double value = is_above ? near_end(read, high, -1, variant.rung)
                       : is_open_below(read)
                           ? (high > 0 ? std::min(high, 1.0) / magnitude : high - magnitude)
                           : near_end(read, std::isinf(low) ? std::min(high, 0.0) : low, 1, variant.rung);
  return at::full({}, value, at::kDouble).to(dtype).expand(read.values.sizes());
}

at::Tensor varied_values(const Read& read, Numbers numbers, std::int64_t reads) {
  const device::PlainDispatch plain;
  const bool is_larger = numbers == Numbers::larger;
  const std::int64_t count = read.values.numel();
  if (shares_a_total(read) || (read.is_flag() && count == 1)) return read.values;
  const auto [low, high, are_counts] = read.bounds;
  const at::Tensor turns = at::arange(count, at::kDouble);
  // Shares of the range. The smaller ones fall from read to read, like a loss, and the larger ones rise.
  const double drift = 1 / (1 + (static_cast<double>(reads) / 100));
  at::Tensor values = (0.6 - (0.3 * (turns * 0.618).frac())) * drift;
  if (is_larger) values = 1 - (values / 2);
  if (!read.bounds.is_finite()) {
    values = (is_larger ? values * 12 : values).clamp(low, high);
  } else if (read.is_whole() && count > 1) {
    values = is_larger ? high - turns.remainder(std::max(high - low, 1.0)) : low + turns.remainder(high - low + 1);
  } else {
    values = low + (values * (high - low));
  }
  return values.to(read.values.scalar_type()).view(read.values.sizes());
}

}  // namespace dryfit::experiments

#include <fmt/format.h>

#include <map>

#include "base/numbers.h"
#include "base/text.h"
#include "command/fakes/fakes.h"
#include "dryfit/units.h"

namespace dryfit::command {
namespace {

struct FakeKind {
  std::vector<std::string> sizes;
  std::vector<std::string> formats;
};

const std::map<std::string, FakeKind>& fake_kinds() {
  static const std::map<std::string, FakeKind> kinds = {
      {"images", {{"count", "size", "classes", "suffix"}, {"jpg", "jpeg", "png"}}},
      {"text", {{"count", "tokens"}, {"txt", "jsonl", "json", "csv"}}},
      {"chat", {{"count", "tokens"}, {"jsonl", "json"}}},
      {"instructions", {{"count", "tokens"}, {"jsonl", "json", "csv"}}},
      {"tokens", {{"count", "tokens", "dtype"}, {"bin", "npy"}}},
      {"weights", {{}, {"safetensors", "pt", "pth", "bin", "ckpt", "tar"}}}};
  return kinds;
}

bool is_among(const std::vector<std::string>& words, const std::string& word) {
  return std::ranges::find(words, word) != words.end();
}

std::string suffix_of(const std::filesystem::path& path) { return lower_case(path.extension().string()).erase(0, 1); }

void read_size(Fake& fake, const std::string& name, const std::string& value) {
  const auto number = [&](std::int64_t least, std::int64_t most) {
    const std::int64_t given = parse_amount(name, value == "0" ? "1" : value) - (value == "0" ? 1 : 0);
    if (given < least || given > most)
      throw UsageError(fmt::format("{} must be between {} and {}.", name, least, format_count(most)));
    return given;
  };
  if (name == "count") fake.count = number(1, fake.kind == "tokens" ? 100'000'000'000 : 100'000'000);
  if (name == "tokens") fake.tokens = number(1, 100'000'000);
  if (name == "classes") fake.classes = number(0, 100'000);
  if (name == "suffix") fake.suffix = value.substr(value.starts_with('.') ? 1 : 0);
  if (name == "dtype") fake.dtype = value;
  if (name == "size") fake.size = parse_shape(value);
}

void check_sizes(const Fake& fake) {
  constexpr std::int64_t kLongestSide = 16384;
  constexpr std::int64_t kMostInAFolder = 2'000'000;
  const std::vector<std::int64_t>& size = fake.size;
  if (size.size() != 3 || (size[0] != 1 && size[0] != 3) || std::ranges::min(size) < 1 ||
      std::ranges::max(size) > kLongestSide)
    throw UsageError(fmt::format("size must be 3xHxW or 1xHxW, with sides of at most {}.", format_count(kLongestSide)));
  if (!is_among(fake_kinds().at("images").formats, lower_case(fake.suffix)))
    throw UsageError("suffix must be jpg, jpeg or png.");
  if (!is_among({"uint16", "uint32", "int32", "int64"}, fake.dtype))
    throw UsageError("dtype must be uint16, uint32, int32 or int64.");
  if (fake.kind == "images" && fake.classes > fake.count) throw UsageError("Each class needs an image. Raise count.");
  if (fake.kind == "images" && fake.count / std::max<std::int64_t>(fake.classes, 1) > kMostInAFolder)
    throw UsageError(fmt::format("A folder has at most {} images. Give more classes.", format_count(kMostInAFolder)));
  const std::int64_t most_tokens = fake.kind == "tokens" ? 100'000'000'000 : 250'000'000;
  if (fake.kind != "images" && (fake.count > most_tokens / fake.tokens || fake.count > 100'000'000))
    throw UsageError(
        fmt::format("That is more than {} tokens, or 100,000,000 rows. Lower count.", format_count(most_tokens)));
}

void check_place(const Fake& fake) {
  const std::vector<std::string> others = {"parquet", "arrow", "gz", "zip", "zst", "tsv", "npz", "h5", "pkl", "gguf"};
  const std::string suffix = suffix_of(fake.path);
  const auto has_it = [&](const auto& kind) { return is_among(kind.second.formats, suffix); };
  if (!fake.is_file() && (is_among(others, suffix) || std::ranges::any_of(fake_kinds(), has_it))) {
    throw UsageError(fmt::format("dryfit writes no {} as .{}. Name a folder, or a file that ends in .{}.", fake.kind,
                                 suffix, join(fake_kinds().at(fake.kind).formats, ", .")));
  }
  // A model's folder keeps its configuration and its tokenizer.
  const auto is_in_the_way = [&](const std::filesystem::path& entry) {
    return fake.kind != "weights" || is_among(fake_kinds().at("weights").formats, suffix_of(entry));
  };
  std::vector<std::filesystem::path> places = fake.places();
  if (fake.kind == "weights") places = {fake.path};
  for (const std::filesystem::path& place : places) {
    const auto type = sandbox::type_of(place);
    const bool is_free = type == std::filesystem::file_type::directory
                             ? std::ranges::none_of(sandbox::entries_of(place), is_in_the_way)
                             : type == std::filesystem::file_type::not_found;
    if (!is_free)
      throw UsageError(fmt::format("{} already holds real files. Use those and drop the option, or name another path.",
                                   printable(place.string())));
  }
  std::filesystem::path above = fake.path.parent_path();
  while (sandbox::type_of(above) == std::filesystem::file_type::not_found) above = above.parent_path();
  if (sandbox::type_of(above) != std::filesystem::file_type::directory)
    throw UsageError(fmt::format("{} is no folder. Name another path.", printable(above.string())));
}

/// A link may lead to data on another machine. The made-up files go where it points.
std::filesystem::path without_links(const std::filesystem::path& given) {
  std::filesystem::path path;
  for (const std::filesystem::path& name : std::filesystem::absolute(given)) {
    if (!name.empty()) path = std::filesystem::weakly_canonical(path / name);
    if (sandbox::type_of(path) == std::filesystem::file_type::symlink)
      path = without_links(path.parent_path() / std::filesystem::read_symlink(path));
  }
  return path.has_filename() ? path : path.parent_path();
}

Fake parse_fake(const std::string& text) {
  // A path may hold an equals sign or a colon, but the sizes hold no slash.
  const std::size_t colon = text.find(':', text.find('=', text.rfind('/') + 1));
  const std::size_t equals = text.rfind('=', colon);
  if (equals == std::string::npos || equals == 0) throw UsageError("It must be PATH=KIND, such as data/train=images.");
  Fake fake{.typed_path = text.substr(0, equals),
            .kind = lower_case(trim(text.substr(equals + 1, colon - equals - 1)))};
  std::vector<std::string> kinds;
  for (const auto& [name, kind] : fake_kinds()) kinds.push_back(name);
  if (!is_among(kinds, fake.kind))
    throw UsageError(
        fmt::format("There is no such KIND. {}The kinds are {}.", did_you_mean(fake.kind, kinds), join(kinds, ", ")));
  try {
    fake.path = without_links(fake.typed_path);
  } catch (const std::system_error& error) {
    throw UsageError(fmt::format("The path cannot be used: {}.", error.code().message()));
  }
  const std::vector<std::string>& sizes = fake_kinds().at(fake.kind).sizes;
  std::vector<std::string> given;
  for (const std::string& part : colon == std::string::npos ? given : split(text.substr(colon + 1), ',')) {
    const std::vector<std::string> pair = split(part, '=');
    if (pair.size() != 2 || !is_among(sizes, given.emplace_back(trim(pair[0])))) {
      throw UsageError(
          fmt::format("'{}' is no size of {}, which has {}. Write each as NAME=VALUE, with commas between.",
                      printable(part), fake.kind, sizes.empty() ? "none" : join(sizes, ", ")));
    }
    read_size(fake, given.back(), std::string(trim(pair[1])));
  }
  if (fake.kind == "images" && !is_among(given, "classes")) fake.classes = std::min(fake.classes, fake.count);
  if (fake.kind == "tokens" && !is_among(given, "tokens")) {
    const std::int64_t total = is_among(given, "count") ? fake.count : 10'000'000;
    fake.tokens = std::min<std::int64_t>(total, 1000);
    fake.count = ceil_div(total, fake.tokens);
  }
  check_sizes(fake);
  check_place(fake);
  return fake;
}

}  // namespace

bool Fake::is_file() const { return is_among(fake_kinds().at(kind).formats, suffix_of(path)); }

std::vector<std::filesystem::path> Fake::places() const {
  const auto with = [](std::filesystem::path start, const char* end) { return start += end; };
  if (kind == "weights" && !is_file()) return {path / "model.safetensors"};
  if (kind == "tokens" && !is_file()) return {path, with(path, ".bin"), with(path, ".idx")};
  if (kind == "tokens" && format() == "bin") return {path, with(path.parent_path() / path.stem(), ".idx")};
  return {path};
}

std::string Fake::description() const {
  std::string what = fmt::format("{} rows of {}, each of {} tokens", format_count(count), kind, format_count(tokens));
  if (kind == "weights") what = "weights that fit the model that loads them";
  if (kind == "tokens") what = fmt::format("{} tokens as {}", format_count(count * tokens), dtype);
  if (kind == "images" && is_file()) what = "an image of " + format_shape(size);
  if (kind == "images" && !is_file())
    what = fmt::format("{} images of {} in {} classes", format_count(count), format_shape(size), format_count(classes));
  return fmt::format("Made up: {} holds {}.", typed_path, what);
}

std::vector<Fake> parse_fakes(const std::vector<std::string>& texts) {
  std::vector<Fake> fakes;
  for (const std::string& text : texts) {
    try {
      const Fake fake = parse_fake(text);
      for (const Fake& other : fakes) {
        if (sandbox::is_within(fake.path, other.path) || sandbox::is_within(other.path, fake.path))
          throw UsageError(fmt::format("It overlaps with {}. Keep one of the two.", printable(other.typed_path)));
      }
      fakes.push_back(fake);
    } catch (const UsageError& error) {
      throw UsageError(fmt::format("--fake {}: {}", printable(text), error.what()));
    }
  }
  return fakes;
}

Json describe_fakes(const std::vector<Fake>& fakes) {
  Json list = Json::array();
  for (const Fake& fake : fakes)
    list.push_back({{"kind", fake.kind}, {"path", fake.path}, {"place", fake.places().front()}});
  return list;
}

}  // namespace dryfit::command

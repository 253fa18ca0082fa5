#include <fmt/format.h>

#include <array>
#include <fstream>
#include <random>

#include "base/text.h"
#include "command/fakes/fakes.h"
#include "dryfit/units.h"

namespace dryfit::command {
namespace {

namespace fs = std::filesystem;

std::ofstream create(const fs::path& path) {
  fs::create_directories(path.parent_path());
  std::ofstream file;
  file.exceptions(std::ios::failbit | std::ios::badbit);
  file.open(path, std::ios::binary);
  return file;
}

template <typename Number>
void put(std::ofstream& file, Number number, std::size_t bytes = sizeof(Number)) {
  file.write(reinterpret_cast<const char*>(&number), static_cast<std::streamsize>(bytes));
}

/// A baseline JPEG that is all grey. Both its Huffman tables have one code, a zero bit, so each block is two of those.
void write_image(const Fake& fake, const fs::path& path) {
  const auto [channels, height, width] = std::array{fake.size[0], fake.size[1], fake.size[2]};
  const auto bytes = [](std::initializer_list<std::int64_t> values) {
    return std::string(values.begin(), values.end());
  };
  const auto segment = [&](int marker, const std::string& body) {
    return bytes({0xff, marker, 0, std::ssize(body) + 2}) + body;
  };
  std::string frame = bytes({8, height >> 8, height, width >> 8, width, channels});
  std::string scan = bytes({channels});
  for (std::int64_t channel = 1; channel <= channels; ++channel) {
    frame += bytes({channel, 0x11, 0});
    scan += bytes({channel, 0});
  }
  const std::string one_code = bytes({1}) + std::string(16, 0);
  const std::int64_t blocks = channels * ceil_div(height, 8) * ceil_div(width, 8);
  create(path) << bytes({0xff, 0xd8}) << segment(0xe0, "JFIF" + bytes({0, 1, 1, 0, 0, 1, 0, 1, 0, 0}))
               << segment(0xdb, bytes({0}) + std::string(64, 1)) << segment(0xc0, frame)
               << segment(0xc4, bytes({0}) + one_code + bytes({0x10}) + one_code)
               << segment(0xda, scan + bytes({0, 63, 0})) << std::string(ceil_div(blocks, 4), 0) << bytes({0xff, 0xd9});
}

void fill_with_images(const Fake& fake, const fs::path& folder, std::int64_t count) {
  constexpr std::int64_t kLinksToAFile = 50'000;  // ext4 allows 65,000.
  fs::path original;
  for (std::int64_t number = 0; number < count; ++number) {
    const fs::path path = folder / fmt::format("{:07}.{}", number, fake.suffix);
    number % kLinksToAFile == 0 ? write_image(fake, original = path) : fs::create_hard_link(original, path);
  }
}

void write_images(const Fake& fake, const fs::path& top) {
  constexpr std::int64_t kMostOwnNames = 100'000;
  if (fake.is_file()) return write_image(fake, top);
  if (fake.classes == 0) return fill_with_images(fake, top, fake.count);
  std::map<std::int64_t, fs::path> filled;  // By their count of images.
  for (std::int64_t number = 0; number < fake.classes; ++number) {
    const std::int64_t count = (fake.count + fake.classes - 1 - number) / fake.classes;
    const fs::path folder = top / fmt::format("class{:05}", number);
    const auto [like, is_first] = filled.try_emplace(count, folder);
    is_first || fake.count <= kMostOwnNames ? fill_with_images(fake, folder, count)
                                            : fs::create_directory_symlink(like->second, folder);
  }
}

/// Tokenizers make one token of each of these words, with or without a space before it.
std::string made_up_words(std::int64_t count, std::mt19937& random) {
  constexpr std::array kWords = {"the",  "of", "and", "to", "in", "is",   "that", "for",
                                 "with", "on", "as",  "by", "at", "from", "this", "it"};
  std::string text;
  for (; count > 0; --count) (text += kWords.at(random() % kWords.size())) += count > 1 ? " " : "";
  return text;
}

void write_rows(const Fake& fake, const fs::path& top) {
  const std::string format = fake.is_file() ? lower_case(fake.format()) : "jsonl";
  const bool is_text = fake.kind == "text";
  // A row's fields are its prompt and its answer.
  std::string_view row = R"({{"instruction": "{}", "input": "", "output": "{}"}})";
  if (is_text) row = format == "txt" || format == "csv" ? "{1}" : R"({{"text": "{1}"}})";
  if (!is_text && format == "csv") row = "{},,{}";
  if (fake.kind == "chat")
    row = R"({{"messages": [{{"role": "user", "content": "{}"}}, {{"role": "assistant", "content": "{}"}}]}})";
  std::ofstream file = create(fake.is_file() ? top : top / "train.jsonl");
  if (format == "csv") file << (is_text ? "text\n" : "instruction,input,output\n");
  if (format == "json") file << "[\n";
  std::mt19937 random;  // NOLINT(*-random-generator-seed): every run gets the same.
  const std::int64_t asked = is_text ? 0 : ceil_div(fake.tokens, 4);
  for (std::int64_t left = fake.count; left > 0; --left) {
    const std::string prompt = made_up_words(asked, random);
    file << fmt::format(fmt::runtime(row), prompt, made_up_words(fake.tokens - asked, random))
         << (format == "json" && left > 1 ? ",\n" : "\n");
  }
  if (format == "json") file << "]\n";
}

std::int64_t bytes_of_a_token(const Fake& fake) { return std::stoi(fake.dtype.substr(fake.dtype.size() - 2)) / 8; }

void write_tokens(const Fake& fake, const fs::path& path) {
  constexpr std::int64_t kMostWritten = 16'000'000;  // The rest is a hole, which reads as zeros.
  const std::int64_t total = fake.count * fake.tokens;
  const std::int64_t each = bytes_of_a_token(fake);
  std::string start;
  if (path.extension() == ".npy") {
    const std::string header =
        fmt::format("{{'descr': '<{}{}', 'fortran_order': False, 'shape': ({},)}}", fake.dtype[0], each, total);
    start = fmt::format("\x93NUMPY\1{0}\x76{0}{1:117}\n", '\0', header);
  }
  std::string ids(std::min(total, kMostWritten) * each, 0);
  std::minstd_rand random;  // NOLINT(*-random-generator-seed): every run gets the same.
  // Any vocabulary has these, and gives none of them a special meaning.
  for (std::size_t place = 0; place < ids.size(); place += each) ids[place] = static_cast<char>(10 + (random() % 50));
  create(path) << start << ids;
  fs::resize_file(path, start.size() + (total * each));
}

/// As Megatron's IndexedDataset reads it: each document's length, its offset, and its first sequence.
void write_index(const Fake& fake, const fs::path& path) {
  const std::int64_t each = bytes_of_a_token(fake);
  std::ofstream file = create(path);
  file.write("MMIDIDX\0", 9);
  put<std::int64_t>(file, 1);
  put(file, each == 2 ? 8 : 3 + (each / 4), 1);
  put(file, fake.count);
  put(file, fake.count + 1);
  for (std::int64_t number = 0; number < fake.count; ++number) put(file, fake.tokens, 4);
  for (std::int64_t number = 0; number < fake.count; ++number) put(file, number * fake.tokens * each);
  for (std::int64_t number = 0; number <= fake.count; ++number) put(file, number);
}

void write_place(const Fake& fake, const fs::path& made) {
  if (fake.kind == "images") return write_images(fake, made);
  if (fake.kind == "weights") return create(made).close();
  if (fake.kind != "tokens") return write_rows(fake, made);
  if (made.extension() == ".idx") return write_index(fake, made);
  if (fake.is_file() || made.filename() != fake.path.filename()) return write_tokens(fake, made);
  write_tokens(fake, made / "train.bin");
  fs::create_hard_link(made / "train.bin", made / "val.bin");
}

}  // namespace

sandbox::Offered make_fakes(const std::vector<Fake>& fakes, const fs::path& folder) {
  sandbox::Offered links;
  for (const Fake& fake : fakes) {
    for (const fs::path& place : fake.places()) {
      const fs::path own = folder / std::to_string(links.size());
      const fs::path made = own / "made" / place.filename();
      try {
        write_place(fake, made);
        // A file itself is offered, so that what resolves its path still finds its neighbours.
        fs::is_directory(made) ? fs::create_symlink(made, own / "link") : fs::rename(made, own / "link");
      } catch (const std::system_error& error) {
        throw Error(fmt::format("Cannot make up {}: {}. Is there room in {}?", printable(fake.typed_path), error.what(),
                                folder.string()));
      }
      links[place] = own / "link";
    }
  }
  return links;
}

}  // namespace dryfit::command

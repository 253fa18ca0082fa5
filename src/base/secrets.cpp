#include "base/secrets.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <filesystem>
#include <functional>

#include "base/text.h"

namespace dryfit {
namespace {

constexpr std::string_view kHidden = "***";
// A shorter value is hidden where the command gives it, but it could be an ordinary word anywhere else.
constexpr std::size_t kShortestKnown = 6;
constexpr std::size_t kShortestRandom = 20;

using Found = std::function<void(std::string_view)>;

bool is_letter_or_digit(char each) { return std::isalnum(static_cast<unsigned char>(each)) != 0; }
bool is_in_name(char each) { return is_letter_or_digit(each) || each == '_' || each == '-'; }

/// As in HF_TOKEN, --api-key and PGPASSWORD; but not --max-tokens, --tokenizer or --pad-token.
bool names_a_secret(std::string_view given) {
  std::string name = lower_case(given);
  std::ranges::replace(name, '-', '_');
  name = "_" + name.substr(0, name.find_last_not_of("0123456789_") + 1);
  const auto ends_in = [&](std::string_view end) { return name.ends_with(end); };
  if (std::ranges::any_of(std::array{"pad_token", "eos_token", "bos_token", "unk_token", "mask_token"}, ends_in))
    return false;
  const auto has = [&](std::string_view part) { return name.find(part) != std::string::npos; };
  return std::ranges::any_of(
             std::array{"secret", "password", "passwd", "passphrase", "credential", "webhook", "api_key"}, has) ||
         std::ranges::any_of(std::array{"token", "_key", "apikey", "accesskey", "accountkey", "_key_id", "_pass",
                                        "_pwd", "_pw", "_creds", "privatekey", "_pat", "_auth", "authorization",
                                        "cookie", "_dsn", "signature", "_sig", "connection_string"},
                             ends_in);
}

bool looks_random(std::string_view word) {
  const auto has = [&](int (*test)(int)) {
    return std::ranges::any_of(word, [&](char each) { return test(static_cast<unsigned char>(each)) != 0; });
  };
  return word.size() >= kShortestRandom && has(isalpha) && has(isdigit);
}

/// Where the value that follows a secret's name starts: after NAME=, "NAME": or --NAME and a space.
std::size_t start_of_value(std::string_view text, std::string_view name, std::size_t end) {
  const std::size_t sign = text.find_first_not_of("\"'", end);
  if (sign == std::string_view::npos) return sign;
  const bool is_flag = name.starts_with('-') && text[sign] == ' ' && !text.substr(sign).starts_with(" -");
  if (!is_flag && text[sign] != '=' && text[sign] != ':') return std::string_view::npos;
  std::size_t start = text.find_first_not_of(" \\\n", sign + 1);
  for (const std::string_view scheme : {"bearer ", "basic ", "token "}) {
    if (start != std::string_view::npos && lower_case(text.substr(start, scheme.size())) == scheme)
      start += scheme.size();
  }
  return start;
}

/// The password of user:password@host or of -uuser:password, or the token of scheme://token@host.
std::pair<std::size_t, std::size_t> credentials_after(std::string_view text, std::string_view word, std::size_t end) {
  constexpr std::size_t kLongest = 1000;
  if (!text.substr(end).starts_with(':')) return {};
  const bool is_scheme = text.substr(end).starts_with("://");
  const std::size_t start = end + (is_scheme ? 3 : 1);
  std::string_view rest = text.substr(start, kLongest);
  rest = rest.substr(0, rest.find_first_of(" \n\"'"));
  if (word.starts_with("-u") && !is_scheme) return {start, start + rest.size()};
  const std::size_t at = rest.substr(0, is_scheme ? rest.find('/') : rest.size()).rfind('@');
  // A port is followed by a path, which may hold an @ too.
  const bool is_port = rest.find_first_not_of("0123456789") == rest.find('/');
  if (at == std::string_view::npos || (is_scheme ? rest.find(':') < at : is_port)) return {};
  return {start, start + at};
}

/// Hides each secret that its name or its form gives away.
std::string without_likely_secrets(std::string_view text, const Found& found) {
  std::string result;
  std::size_t done = 0;
  const auto hide = [&](std::size_t start, std::size_t end) {
    end = std::min(end, text.size());
    if (start < done || start >= end) return;
    found(text.substr(start, end - start));
    (result += text.substr(done, start - done)) += kHidden;
    done = end;
  };
  for (std::size_t start = 0; start < text.size();) {
    const std::size_t end = std::find_if_not(text.begin() + start, text.end(), is_in_name) - text.begin();
    const std::string_view word = text.substr(start, end - start);
    const bool is_token =
        (word.starts_with("hf_") || word.starts_with("sk-") || word.starts_with("xox")) && word.size() > 30;
    if (is_token || std::ranges::any_of(split(word, word.find('_') == std::string_view::npos ? '-' : '_'),
                                        [](const std::string& part) {
                                          return looks_random(part) && std::ranges::all_of(part, is_letter_or_digit);
                                        })) {
      if (!word.starts_with('-')) hide(start, end);
    } else if (const auto [from, to] = credentials_after(text, word, end); from < to) {
      hide(from, to);
    } else if (const std::size_t value = start_of_value(text, word, end); value < text.size()) {
      const bool is_quoted = text[value] == '"' || text[value] == '\'';
      const std::size_t last = is_quoted ? text.find(text[value], value + 1) : text.find_first_of(" \n\"'&;", value);
      const std::size_t colon = text.find(':', value);
      if (word == "-p" && text.substr(0, start).ends_with("sshpass ")) hide(value, last);
      if (names_a_secret(word)) hide(value + static_cast<std::size_t>(is_quoted), last);
      if ((word == "-u" || word == "--user") && colon < last) hide(colon + 1, last);
    }
    start = std::max(end + 1, done);
  }
  return result += text.substr(done);
}

}  // namespace

Secrets::Secrets(const std::vector<std::string>& words, const std::map<std::string, std::string>& variables) {
  const Found remember = [&](std::string_view secret) {
    std::error_code ignored;
    if (secret.size() >= kShortestKnown && !std::filesystem::exists(secret, ignored)) known_.emplace(secret);
  };
  for (const auto& [name, value] : variables) {
    if (names_a_secret(name)) remember(value);
    if (value.find("://") != std::string::npos) without_likely_secrets(value, remember);
  }
  // A key may also be the name of a column, which can turn up anywhere.
  const auto remember_unless_plain = [&](const std::string& name, const std::string& value) {
    const bool is_plain = value.find_first_not_of("abcdefghijklmnopqrstuvwxyz_") == std::string::npos;
    if (!is_plain || !name.ends_with("key") || name.find("api") != std::string::npos) remember(value);
  };
  // A secret that is a word's whole value may hold spaces and quotes.
  std::vector<std::string> shown = words;
  for (std::size_t index = 0; index < words.size(); ++index) {
    const std::string& word = words[index];
    const std::string name = word.substr(0, word.find('='));
    if (!std::ranges::all_of(name, [](char each) { return is_in_name(each) || each == '.'; }) ||
        !names_a_secret(name.substr(name.rfind('.') + 1)))
      continue;
    if (name != word) {
      remember_unless_plain(name, word.substr(name.size() + 1));
      shown[index] = name + "=" + std::string(kHidden);
    } else if (word.starts_with('-') && index + 1 < words.size() && !words[index + 1].starts_with("--")) {
      remember_unless_plain(name, words[++index]);
      shown[index] = kHidden;
    }
  }
  command_ = hide(without_likely_secrets(hide(join(shown, " ")), remember));
}

std::string Secrets::hide(std::string text) const {
  for (const std::string& secret : known_) {
    for (std::size_t place = text.find(secret); place != std::string::npos; place = text.find(secret, place))
      text.replace(place, secret.size(), kHidden);
  }
  return text;
}

std::string Secrets::hide_likely(std::string_view text) const {
  return without_likely_secrets(hide(std::string(text)), [](std::string_view) {});
}

}  // namespace dryfit

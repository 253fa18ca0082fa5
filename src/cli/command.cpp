#include "cli/command.h"

#include "dryfit/error.h"

namespace dryfit::cli {

void Parser::option(const std::string& name, const std::string& placeholder, std::string& value,
                    const std::string& help) {
  option(name, placeholder, [&value](const std::string& text) { value = text; }, help);
}

void Parser::option(const std::string& name, const std::string& placeholder, std::optional<std::string>& value,
                    const std::string& help) {
  option(name, placeholder, [&value](const std::string& text) { value = text; }, help);
}

void Parser::option(const std::string& name, std::int64_t& value, const std::string& help) {
  option(name, "N", [name, &value](const std::string& text) { value = parse_integer(name, text); }, help);
}

void Parser::option(const std::string& name, std::optional<std::int64_t>& value, const std::string& help) {
  option(name, "N", [name, &value](const std::string& text) { value = parse_integer(name, text); }, help);
}

void Parser::output_option(const std::string& name, const std::string& placeholder,
                           const std::function<void(const std::string&)>& read, const std::string& help) {
  const auto checked = [name, read](const std::string& file) {
    if (file.empty() || file.starts_with("--")) throw UsageError(name + " needs the name of the file to write.");
    read(file);
  };
  option(name, placeholder, checked, help);
}

}  // namespace dryfit::cli

#include "command/start.h"

#include <dlfcn.h>
#include <fmt/format.h>
#include <sys/stat.h>

#include <cstdio>
#include <cstdlib>
#include <map>

#include "base/files.h"
#include "base/json.h"
#include "base/text.h"
#include "command/command_line.h"
#include "dryfit/error.h"
#include "sandbox/preload/contract.h"

namespace dryfit::launch {
namespace {

using Variables = std::map<std::string, std::string>;

Python& known_python() {
  static Python known;
  return known;
}

/// The folder of the shared library that this code is in.
fs::path library_folder() {
  Dl_info library{};
  ::dladdr(reinterpret_cast<void*>(&set_python), &library);
  return fs::absolute(library.dli_fname).parent_path();
}

std::vector<Form> forms_for(Files files) {
  if (files == Files::direct) return {Form::none};
  const char* const chosen = std::getenv("DRYFIT_SANDBOX");
  const std::string_view name = chosen == nullptr ? "" : chosen;
  if (name.empty()) return {Form::overlay, Form::redirect, Form::unguarded};
  if (name == "overlay") return {Form::overlay};
  if (name == "redirect") return {Form::redirect};
  throw UsageError(fmt::format("DRYFIT_SANDBOX must be overlay or redirect, but is '{}'.", printable(name)));
}

Variables variables_for(const Scratch& scratch, Form form) {
  Variables variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    if (const std::size_t end = text.find('='); end != std::string::npos)
      variables.emplace(text.substr(0, end), text.substr(end + 1));
  }
  const auto put_first = [&](const char* list, std::string_view name, const std::string& path) {
    std::string& value = variables[list];
    value = value.empty() ? path : path + ":" + value;
    variables[std::string(name)] = path;
  };
  // LD_PRELOAD cannot hold a space, which the name of dryfit's own folder is the less likely to have.
  const fs::path library = library_folder() / "libdryfit_preload.so";
  const fs::path link = scratch.exchange() / library.filename();
  if (!fs::exists(link)) fs::create_symlink(library, link);
  const auto is_plain = [](const fs::path& path) { return path.string().find_first_of(" :") == std::string::npos; };
  if (!fs::exists(library) || !(is_plain(library) || is_plain(link)))
    throw Error(fmt::format("Cannot preload {}. Install dryfit again, in a folder without spaces.", library.string()));
  put_first("LD_PRELOAD", preload::kLibraryVariable, is_plain(library) ? library : link);
  put_first("PYTHONPATH", preload::kStartupVariable, python().package / "_agent" / "startup");
  variables["PATH"] = search_path(python().interpreter);
  variables[kExchangeVariable] = scratch.exchange();
  if (form == Form::redirect || form == Form::unguarded) {
    variables[std::string(preload::kShadowVariable)] = shadow_tree(scratch);
    variables[std::string(preload::kOwnFolderVariable)] = scratch.own_folder();
  }
  return variables;
}

std::vector<char*> pointers_to(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

std::unique_ptr<ProcessTree> start_in(Form form, std::vector<std::string> program, const Scratch& scratch) {
  remove_tree(scratch.sandbox());
  fs::create_directories(shadow_tree(scratch));
  fs::permissions(shadow_tree(scratch), fs::perms::owner_all | fs::perms::sticky_bit);
  std::vector<std::string> environment;
  for (const auto& [name, value] : variables_for(scratch, form))
    environment.push_back(fmt::format("{}={}", name, value));
  std::vector<std::string> texts = environment;
  texts.insert(texts.end(), program.begin(), program.end());
  return std::make_unique<ProcessTree>([&] {
    if (form == Form::overlay) enter_overlay(scratch, texts);
    if (form == Form::redirect) refuse_other_writes(scratch);
    checked(::execve(program[0].c_str(), pointers_to(program).data(), pointers_to(environment).data()),
            "Cannot start " + printable(program[0]));
  });
}

}  // namespace

void set_python(Python given) { known_python() = std::move(given); }

const Python& python() { return known_python(); }

std::vector<std::string> program_of(const Command& command) {
  if (python().interpreter.empty())
    throw UsageError("Running a script needs Python, and this program has none. Use the dryfit command.");
  if (std::getenv(kExchangeVariable) != nullptr)
    throw UsageError("This command is already running under dryfit. Leave out the inner dryfit.");
  return program_for(command.words, python().interpreter);
}

Started start(const std::vector<std::string>& program, const Command& command, const Scratch& scratch) {
  const Json description{{"module", command.module},
                         {"settings", Json::parse(command.settings)},
                         {"is_sandboxed", command.files != Files::direct},
                         // In a checkout, the compiled part of the package is apart from its sources.
                         {"package_path", Json::array({python().package.parent_path().string(),
                                                       library_folder().parent_path().parent_path().string()})}};
  write_file(scratch.exchange() / "command.json", dump_json(description), true);
  std::vector<std::string> refusals;
  for (const Form form : forms_for(command.files)) {
    if (form == Form::unguarded) {
      fmt::print(
          stderr,
          "dryfit: this machine allows neither form of the sandbox ({}). Writes through the C library, as from "
          "Python and the shell, still go to a scratch folder, but a statically linked program could change your "
          "files.\n",
          join(refusals, "; "));
    }
    std::fflush(nullptr);
    try {
      return {start_in(form, program, scratch), form};
    } catch (const Error& error) {
      if (std::string_view(error.what()).starts_with("Cannot")) throw;  // No other form would do better.
      refusals.emplace_back(error.what());
    }
  }
  throw Error(fmt::format("This machine does not allow that form of the sandbox ({}). Unset DRYFIT_SANDBOX.",
                          join(refusals, "; ")));
}

}  // namespace dryfit::launch

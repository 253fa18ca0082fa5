#include "sandbox/sandbox.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <cstdio>

#include "base/text.h"
#include "dryfit/error.h"

namespace dryfit::sandbox {
namespace {

std::vector<Form> allowed_forms() {
  const char* const chosen = std::getenv("DRYFIT_SANDBOX");
  const std::string_view name = chosen == nullptr ? "" : chosen;
  if (name.empty()) return {Form::overlay, Form::redirect, Form::unguarded};
  if (name == "overlay") return {Form::overlay};
  if (name == "redirect") return {Form::redirect};
  throw UsageError(fmt::format("DRYFIT_SANDBOX must be overlay or redirect, but is '{}'.", printable(name)));
}

/// LD_PRELOAD cannot hold a space, which the name of dryfit's own folder is the less likely to have.
fs::path preloaded_library(const Scratch& scratch) {
  const fs::path library = library_folder() / "libdryfit_preload.so";
  const fs::path link = scratch.exchange() / library.filename();
  fs::create_symlink(library, link);
  const auto is_plain = [](const fs::path& path) { return path.string().find_first_of(" :") == std::string::npos; };
  if (!fs::exists(library) || !(is_plain(library) || is_plain(link)))
    throw Error(fmt::format("Cannot preload {}. Install dryfit again, in a folder without spaces.", library.string()));
  return is_plain(library) ? library : link;
}

std::vector<std::string> entries_for(const Variables& variables) {
  std::vector<std::string> entries;
  for (const auto& [name, value] : variables) entries.push_back(fmt::format("{}={}", name, value));
  return entries;
}

}  // namespace

fs::path library_folder() {
  Dl_info library{};
  ::dladdr(reinterpret_cast<void*>(&library_folder), &library);
  return fs::absolute(library.dli_fname).parent_path();
}

Variables current_variables() {
  Variables variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    if (const std::size_t end = text.find('='); end != std::string::npos)
      variables.emplace(text.substr(0, end), text.substr(end + 1));
  }
  return variables;
}

Sandbox::Sandbox(const Scratch& scratch, const std::vector<std::string>& program, Variables variables,
                 const fs::path& startup, Network network, const Reuse::Identity& identity, Offered made_up)
    : scratch_(scratch), reuse_(scratch, identity, std::move(made_up)) {
  const auto put_first = [&](const char* list, std::string_view name, const std::string& path) {
    std::string& value = variables[list];
    value = value.empty() ? path : path + ":" + value;
    variables[std::string(name)] = path;
  };
  put_first("LD_PRELOAD", preload::kLibraryVariable, preloaded_library(scratch));
  put_first("PYTHONPATH", preload::kStartupVariable, startup);
  // So no program of a dry run finds the real driver, or the real nvidia-smi.
  for (const char* list : {"LD_LIBRARY_PATH", "PATH"}) {
    if (!identity.is_real_run) put_first(list, "DRYFIT_RUN_DRIVER", library_folder() / "driver");
  }
  variables[kExchangeVariable] = scratch.exchange();
  variables[std::string(preload::kJournalVariable)] = journal_file(scratch);
  std::vector<std::string> refusals;
  for (const Form form : allowed_forms()) {
    form_ = form;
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
      start(program, variables, network, identity.is_real_run);
      return;
    } catch (const Error& error) {
      if (std::string_view(error.what()).starts_with("Cannot")) throw;  // No other form would do better.
      refusals.emplace_back(error.what());
    }
  }
  throw Error(fmt::format("This machine does not allow that form of the sandbox ({}). Unset DRYFIT_SANDBOX.",
                          join(refusals, "; ")));
}

void Sandbox::start(std::vector<std::string> program, Variables variables, Network network, bool is_real_run) {
  remove_tree(scratch_.sandbox());
  if (form_ != Form::overlay) {
    make_shadow_tree(scratch_, reuse_.offered());
    variables[std::string(preload::kShadowVariable)] = shadow_tree(scratch_);
    variables[std::string(preload::kOwnFolderVariable)] = scratch_.own_folder();
  }
  std::vector<std::string> texts = entries_for(variables);
  texts.insert(texts.end(), program.begin(), program.end());
  gate_ = std::make_unique<Gate>(scratch_, network, is_real_run);
  std::vector<std::string> keeper = gate_->arguments();
  keeper.insert(keeper.begin(), library_folder() / "dryfit_gate");
  const auto become_program = [&] {
    if (form_ == Form::overlay) enter_overlay(scratch_, reuse_.offered(), texts);
    if (form_ == Form::redirect) refuse_other_writes(scratch_);
    gate_->enter(variables);
    std::vector<std::string> environment = entries_for(variables);
    checked(::execve(program[0].c_str(), pointers_to(program).data(), pointers_to(environment).data()),
            "Cannot start " + printable(program[0]));
  };
  processes_ = std::make_unique<ProcessTree>(become_program, keeper, gate_->inherited_descriptors());
}

void Sandbox::begin(Doubt doubt) {
  if (reuse_.has_begun(doubt)) return;
  const std::set<ino_t> being_written = processes_->files_being_written();
  reuse_.begin(doubt, changes(), being_written);
}

Sandbox::Files Sandbox::finish(RunEnd ending) {
  const Changes all = changes();
  Reuse::Result reused = reuse_.finish(all, ending);
  Files files{{.cached = std::move(reused.used)}, reused.was_misled};
  const auto keep = [&](const std::map<fs::path, fs::path>& changed, std::vector<std::string>& list) {
    for (const auto& [path, source] : changed) {
      if (path.parent_path().filename() == "__pycache__" || reuse_.is_unchanged_offer(path, source)) continue;
      list.push_back(path);
      if (!is_within(source, scratch_.sandbox())) continue;
      const fs::path kept = scratch_.kept() / path.relative_path();
      std::error_code ignored;
      fs::create_directories(kept.parent_path(), ignored);
      fs::rename(source, kept, ignored);
    }
  };
  keep(all.created, files.outcome.held_back);
  keep(all.spared, files.outcome.spared);
  if (type_of(scratch_.kept()) == fs::file_type::directory) files.outcome.scratch_folder = scratch_.kept();
  return files;
}

}  // namespace dryfit::sandbox

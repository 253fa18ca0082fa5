#include "sandbox/gate/judge.h"

#include <fmt/format.h>
#include <sys/stat.h>

#include <fstream>
#include <map>
#include <thread>

#include "sandbox/gate/address.h"
#include "sandbox/gate/owners.h"
#include "sandbox/gate/relay.h"
#include "sandbox/processes.h"

namespace dryfit::gate {
namespace {

constexpr int kDnsPort = 53;
constexpr int kFirstEphemeralPort = 32768;

Decision refuse_connection(const std::string& target) {
  keep_in("connection", target);
  return refused(ECONNREFUSED);
}

std::string first_line_of(const fs::path& file) {
  std::string line;
  std::getline(std::ifstream(file), line);
  return line;
}

Decision judge_signal(pid_t caller, const Call& call) {
  const auto keep_from = [&](const std::string& whom) {
    keep_in("signal", fmt::format("signal {} to {}", call.signal, whom));
    return Decision();
  };
  if (call.target > 0) {
    if (!sandbox::parent_of(call.target)) return refused(ESRCH);
    if (is_member(call.target)) return passed();
    const std::string name = first_line_of(fmt::format("/proc/{}/comm", call.target));
    return keep_from(fmt::format("process {} ({})", call.target, name));
  }
  // The command shares its group with dryfit and the user's pipeline, so only its own processes get the signal.
  const pid_t group = call.target == 0 ? ::getpgid(caller) : -call.target;
  const auto is_meant = [&](pid_t process) { return call.target == -1 || ::getpgid(process) == group; };
  std::vector<pid_t> members = sandbox::descendants_of(::getpid());
  std::erase_if(members, [&](pid_t member) { return !is_meant(member) || (call.target == -1 && member == caller); });
  if (call.target != -1 && group != ::getpgrp()) {
    if (members.empty() && ::kill(-group, 0) != 0 && errno == ESRCH) return refused(ESRCH);
    if (members.empty()) return keep_from(fmt::format("process group {}", group));
  }
  if (call.target == -1) keep_from("all processes");
  return {.afterwards = [members, signal = call.signal] {
    for (const pid_t member : members) ::kill(member, signal);
  }};
}

/// Whether a local service only answers the C library's questions about users and hosts, or is the GPU driver's.
bool is_harmless(std::string_view path) {
  const auto has = [&](std::string_view part) { return path.find(part) != std::string_view::npos; };
  if (has("/sss/pipes/nss") || has("/systemd/userdb/") || has("/nslcd/") || has("/winbindd/")) return true;
  if (has("/nscd/") || has("/systemd/resolve/")) return settings().network != "none";
  return settings().is_real_run && has("nvidia");
}

Decision judge_local(pid_t caller, const Call& call) {
  constexpr std::size_t kStart = offsetof(sockaddr_un, sun_path);
  if (call.size <= kStart) return passed();
  const std::string name(reinterpret_cast<const char*>(&call.address) + kStart, call.size - kStart);
  const bool is_open = settings().network == "open";
  if (name[0] == '\0') {
    const bool is_ours = name.substr(1).starts_with(settings().own_sockets);
    if (is_ours || is_open || is_harmless(name) || owner_of_abstract(name) != Owner::another) return passed();
    return refuse_connection("@" + name.substr(1, name.find('\0', 1) - 1));
  }
  // Seen from here, the command's own sockets either do not exist or lie in its scratch folder.
  std::error_code error;
  const fs::path root = fs::read_symlink(fmt::format("/proc/{}/root", caller), error);
  const fs::path folder = "/" / fs::read_symlink(fmt::format("/proc/{}/cwd", caller), error).lexically_relative(root);
  const fs::path path = fs::canonical(folder / name.substr(0, name.find('\0')), error);
  if (error || !fs::is_socket(path, error) || sandbox::is_within(path, settings().scratch)) return passed();
  struct stat old{};
  struct stat seen{};
  const bool was_replaced = ::stat(fmt::format("/proc/{}/root{}", caller, path.string()).c_str(), &seen) == 0 &&
                            ::stat(path.c_str(), &old) == 0 && seen.st_mtim.tv_nsec != old.st_mtim.tv_nsec;
  if (was_replaced) return passed();
  if (!is_open && !is_harmless(path.native())) return refuse_connection(path);
  if (call.kind == Call::Kind::send) return passed();
  // An overlay shows a socket's file, but leads to no server.
  sockaddr_un real{.sun_family = AF_UNIX};
  const Descriptor file(::open(path.c_str(), O_PATH | O_CLOEXEC));  // Its path may be too long for an address.
  fmt::format("/proc/self/fd/{}", file.number()).copy(real.sun_path, sizeof real.sun_path - 1);
  for (const int type : {SOCK_STREAM, SOCK_DGRAM, SOCK_SEQPACKET}) {
    Descriptor socket(::socket(AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    if (::connect(socket.number(), reinterpret_cast<const sockaddr*>(&real), sizeof real) == 0)
      return {.socket = std::move(socket)};
    if (errno != EPROTOTYPE) break;
  }
  return refused(ECONNREFUSED);
}

/// The real ranks of a job on several machines meet at the master's port, and then at ports that the kernel picks.
bool leads_to_another_rank(pid_t caller, int port) {
  std::map<std::string, std::string> variables;
  std::ifstream entries(fmt::format("/proc/{}/environ", caller));
  for (std::string entry; std::getline(entries, entry, '\0');)
    variables[entry.substr(0, entry.find('='))] = entry.substr(entry.find('=') + 1);
  const auto number = [&](const char* name) { return std::strtol(variables[name].c_str(), nullptr, 10); };
  const bool spans_machines =
      number("WORLD_SIZE") > std::max(number("LOCAL_WORLD_SIZE"), 1L) || number("SLURM_NNODES") > 1;
  return spans_machines && (port >= kFirstEphemeralPort || port == number("MASTER_PORT"));
}

/// Programs connect a datagram socket to learn their own address, and send nothing. So it gets the right address, and
/// leads to a socket of ours, which lists the target if something does come.
Decision lead_nowhere(const Call& call, const Address& target, const Address& source) {
  constexpr std::size_t kMostSinks = 256;
  static std::map<std::string, Address> sinks;
  const std::string name = target.text() + " (UDP)";
  if (!sinks.contains(name)) {
    Descriptor sink(::socket(source.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0));
    if (sinks.size() >= kMostSinks || ::bind(sink.number(), source.get(), source.size()) != 0)
      return refused(ENETUNREACH);
    sinks.emplace(name, Address::of(sink));
    std::thread([name, sink = std::move(sink)] {
      char byte = 0;
      ::recv(sink.number(), &byte, 1, 0);
      keep_in("connection", name);
    }).detach();
  }
  Descriptor socket(::socket(call.family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  const Address sink = sinks.at(name).for_family(call.family);
  if (::connect(socket.number(), sink.get(), sink.size()) != 0) return refused(errno);
  return {.socket = std::move(socket)};
}

Decision judge_internet(pid_t caller, const Call& call) {
  if (settings().network == "open") return passed();
  const Address target(call.address);
  const bool is_closed = settings().network == "none";
  if (target.port() == kDnsPort) return is_closed ? refuse_connection("name lookups") : passed();
  if (target.is_this_machine()) {
    const Owner owner = owner_of_port(target, call.is_stream);
    if (owner == Owner::command) return passed();
    // Not passed: another's server could begin to listen before the call goes on.
    if (owner == Owner::nobody && call.is_stream) return refused(ECONNREFUSED);
  }
  if (settings().is_real_run && !is_closed && leads_to_another_rank(caller, target.port())) return passed();
  if (call.kind == Call::Kind::send) return refuse_connection(target.text() + (call.is_stream ? "" : " (UDP)"));
  if (call.is_stream && is_closed) return refuse_connection(target.text());
  const std::optional<Address> source = target.route();
  if (!source) return refused(ENETUNREACH);
  if (!call.is_stream) return lead_nowhere(call, target, *source);
  auto [theirs, ours] = connected_pair(call.family);
  if (ours.number() < 0) return refused(ENOBUFS);
  auto client = std::make_shared<Descriptor>(std::move(ours));
  return {.socket = std::move(theirs), .afterwards = [client, target] { start_relay(std::move(*client), target); }};
}

}  // namespace

Decision judge(pid_t caller, const Call& call) {
  if (call.kind == Call::Kind::signal) return judge_signal(caller, call);
  switch (call.address.ss_family) {
    case AF_UNIX:
      return judge_local(caller, call);
    case AF_INET:
    case AF_INET6:
      return judge_internet(caller, call);
    case AF_UNSPEC:
    case AF_NETLINK:
    case AF_ALG:
      return passed();
    default:
      if (settings().network == "open") return passed();
      return refuse_connection(fmt::format("a socket of family {}", call.address.ss_family));
  }
}

}  // namespace dryfit::gate

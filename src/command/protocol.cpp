#include "command/protocol.h"

#include <poll.h>

#include "dryfit/error.h"
#include "sandbox/gate/contract.h"

namespace dryfit::command {
namespace {

/// True once the asker has written all.
bool read_more(const Descriptor& socket, std::string& bytes) {
  std::array<char, 1 << 16> chunk;  // NOLINT(*-member-init)
  for (;;) {
    const ssize_t count = ::recv(socket.number(), chunk.data(), chunk.size(), MSG_DONTWAIT);
    if (count <= 0) return count == 0 || (errno != EAGAIN && errno != EINTR);
    bytes.append(chunk.data(), count);
  }
}

void write_reply(const Descriptor& socket, const Message& message) {
  const timeval patience{.tv_sec = 30};  // A process that has been suspended must not hold up the rest.
  ::setsockopt(socket.number(), SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
  const std::string bytes = encode(message);
  for (std::string_view rest = bytes; !rest.empty();) {
    const ssize_t count = TEMP_FAILURE_RETRY(::send(socket.number(), rest.data(), rest.size(), MSG_NOSIGNAL));
    if (count < 0) break;
    rest.remove_prefix(count);
  }
  ::shutdown(socket.number(), SHUT_WR);
}

}  // namespace

std::string encode(const Message& message) {
  Json fields = message.fields;
  fields["bytes"] = message.payload.size();
  return dump_json(fields, -1) + "\n" + message.payload;
}

std::optional<Message> decode(std::string_view bytes) {
  const std::size_t end = bytes.find('\n');
  if (end == std::string_view::npos) return std::nullopt;
  try {
    Message message{parse_json(bytes.substr(0, end), "a message"), std::string(bytes.substr(end + 1))};
    if (!message.fields.contains("bytes") || message.fields["bytes"] != message.payload.size()) return std::nullopt;
    return message;
  } catch (const Error&) {
    return std::nullopt;
  }
}

Listener::Listener(const std::string& name)
    : socket_(sandbox::checked(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "making a socket")) {
  const gate::AbstractAddress address(name);
  sandbox::checked(::bind(socket_.number(), address.get(), address.size), "naming a socket");
  sandbox::checked(::listen(socket_.number(), SOMAXCONN), "listening on a socket");
}

void Listener::serve(const Handler& handler, int other, int milliseconds) {
  std::vector<pollfd> awaited{{socket_.number(), POLLIN}, {other, POLLIN}};
  for (const Asker& asker : askers_) awaited.push_back({asker.socket->number(), POLLIN});
  ::poll(awaited.data(), awaited.size(), milliseconds);
  for (;;) {
    auto socket = std::make_shared<Descriptor>(::accept4(socket_.number(), nullptr, nullptr, SOCK_CLOEXEC));
    if (socket->number() < 0) break;
    if (const pid_t process = sandbox::trusted_peer_of(*socket)) askers_.push_back({socket, process});
  }
  for (auto next = askers_.begin(); next != askers_.end();) {
    const auto asker = next++;
    if (!read_more(*asker->socket, asker->bytes)) continue;
    const Reply reply = [socket = asker->socket](const Message& message) { write_reply(*socket, message); };
    if (std::optional<Message> request = decode(asker->bytes)) handler(asker->process, std::move(*request), reply);
    askers_.erase(asker);
  }
}

}  // namespace dryfit::command

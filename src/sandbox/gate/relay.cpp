#include "sandbox/gate/relay.h"

#include <fcntl.h>
#include <netdb.h>
#include <poll.h>

#include <atomic>
#include <cstring>
#include <thread>

#include "sandbox/gate/request.h"
#include "sandbox/gate/tls.h"

namespace dryfit::gate {
namespace {

constexpr int kBufferBytes = 256 << 10;
// In some protocols, such as MySQL's, the server speaks first. Their clients would wait for ever.
constexpr int kPatienceForFirstByteMs = 20'000;
constexpr int kPatienceForServerMs = 20'000;
constexpr char kStartsTls = 0x16;
constexpr std::string_view kStartsTorchStore{"\0\xce\xf7\x85\x3c", 5};

std::atomic<int> open_clients = 0;

/// "example.org:443" gives "example.org", and "[::1]:443" gives "::1".
std::string host_in(const std::string& authority) {
  if (authority.starts_with('[')) return authority.substr(1, authority.find(']') - 1);
  return authority.substr(0, authority.find(':'));
}

class Relay {
 public:
  Relay(Descriptor client, const Address& server) : client_(std::move(client)), address_(server) {}

  void run() {
    try {
      while (serve()) continue;
    } catch (const std::exception&) {
      client_.abort();
    }
    if (!is_accounted_for_) keep_in("connection", peer_);
  }

 private:
  /// Returns true once a proxy has opened a tunnel, in which all begins again.
  bool serve() {
    is_accounted_for_ = false;
    const std::optional<char> first = client_.peek(kPatienceForFirstByteMs);
    if (!first) throw Broken();
    if (*first == kStartsTls) {
      shake_hands(client_, host_in(peer_), [&](const std::string& name) -> Stream& {
        if (name != host_in(peer_)) peer_ = name + peer_.substr(peer_.rfind(':'));
        return server(name);
      });
    }
    RequestReader reader;
    for (bool client_sends = true;;) {
      const std::optional<std::string_view> sent = client_sends ? client_.read(buffer_) : std::nullopt;
      if (sent && sent->empty()) {
        if (!server_ || !client_.is_plain()) return false;
        client_sends = false;
        server_->finish();
      } else if (sent && passes_as_it_is(*sent)) {
        server("").write(*sent);
      } else if (sent) {
        const bool is_http = reader.feed(*sent);
        if (std::exchange(reader.owes_continue, false)) client_.write("HTTP/1.1 100 Continue\r\n\r\n");
        for (; !reader.finished.empty(); reader.finished.pop_front()) {
          const Request& request = reader.finished.front();
          if (request.method == "CONNECT") return open_tunnel(request);
          if (!answer(request)) return false;
        }
        is_accounted_for_ &= is_http;
        if (!is_http) throw Broken();
      }
      const std::optional<std::size_t> relayed = server_ ? relay_response() : std::nullopt;
      if (relayed == 0) {
        client_.finish();
        return false;
      }
      std::array awaited{pollfd{client_.socket(), static_cast<short>(client_sends ? POLLIN : 0)},
                         pollfd{server_ ? server_->socket() : -1, POLLIN}};
      if (!sent && !relayed) ::poll(awaited.data(), awaited.size(), -1);
      if (!client_sends && awaited[0].revents != 0) return false;
    }
  }

  /// The launchers of a real job meet at torch's store before any variable says that the job spans machines.
  bool passes_as_it_is(std::string_view sent) {
    is_store_ |= settings().is_real_run && !server_ && !is_accounted_for_ && sent.starts_with(kStartsTorchStore);
    is_accounted_for_ |= is_store_;
    return is_store_;
  }

  /// False if the connection is over.
  bool answer(const Request& request) {
    is_accounted_for_ = true;
    if (request.only_reads()) {
      server(request.target.starts_with('/') ? host_in(request.header("host")) : "").write(request.text());
      return true;
    }
    keep_in("request", request.method + " " + request.url(client_.is_plain() ? "http" : "https", peer_));
    client_.write(request.success());
    if (!request.keeps_alive) client_.finish();
    return request.keeps_alive;
  }

  bool open_tunnel(const Request& request) {
    is_accounted_for_ = true;
    Stream& proxy = server("");
    proxy.write(request.text());
    std::string head;
    while (!head.ends_with("\r\n\r\n")) {
      if (head.size() > kBufferBytes || !proxy.peek(kPatienceForServerMs)) throw Broken();
      head += proxy.read(std::span(buffer_).first(1)).value();
    }
    client_.write(head);
    peer_ = request.target;
    return head.substr(head.find(' ') + 1, 1) == "2";
  }

  /// How many bytes went from the server to the client: 0 at the end, and no value if none has come.
  std::optional<std::size_t> relay_response() {
    if (!client_.is_plain()) {
      const std::optional<std::string_view> received = server_->read(buffer_);
      if (received) client_.write(*received);
      return received ? std::optional(received->size()) : std::nullopt;
    }
    // Through a pipe, the kernel moves them without a copy.
    if (pipe_.first.number() < 0) {
      pipe_ = sandbox::make_pipe(0);
      ::fcntl(pipe_.first.number(), F_SETPIPE_SZ, 4 * kBufferBytes);
    }
    const ssize_t size = ::splice(server_->socket(), nullptr, pipe_.second.number(), nullptr, 4 * kBufferBytes, 0);
    if (size < 0 && errno == EAGAIN) return std::nullopt;
    if (size < 0) throw Broken();
    for (ssize_t left = size; left > 0;) {
      const ssize_t moved = ::splice(pipe_.first.number(), nullptr, client_.socket(), nullptr, left, 0);
      if (moved < 0 && (errno != EAGAIN || !client_.wait(POLLOUT))) throw Broken();
      left -= std::max<ssize_t>(moved, 0);
    }
    return size;
  }

  bool connect(const Address& address) {
    Stream stream{Descriptor(::socket(address.family(), SOCK_STREAM | SOCK_CLOEXEC, 0))};
    int error = ::connect(stream.socket(), address.get(), address.size()) == 0 ? 0 : errno;
    socklen_t size = sizeof error;
    if (error == EINPROGRESS && stream.wait(POLLOUT, kPatienceForServerMs))
      ::getsockopt(stream.socket(), SOL_SOCKET, SO_ERROR, &error, &size);
    if (error == 0) server_.emplace(std::move(stream));
    return error == 0;
  }

  /// Connects when first needed. The client believes that its first address worked, so the gate tries the others.
  Stream& server(const std::string& name) {
    if (server_ || connect(address_)) return *server_;
    const addrinfo wanted{.ai_socktype = SOCK_STREAM};
    addrinfo* found = nullptr;
    if (name.empty() || ::getaddrinfo(name.c_str(), std::to_string(address_.port()).c_str(), &wanted, &found) != 0)
      found = nullptr;
    const std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)> owner(found, ::freeaddrinfo);
    for (; found != nullptr; found = found->ai_next) {
      sockaddr_storage other{};
      std::memcpy(&other, found->ai_addr, found->ai_addrlen);
      if (Address(other).text() != address_.text() && connect(Address(other))) return *server_;
    }
    is_accounted_for_ = true;  // It would have failed without the gate too.
    throw Broken();
  }

  Stream client_;
  Address address_;
  std::string peer_ = address_.text();
  std::optional<Stream> server_;
  std::vector<char> buffer_ = std::vector<char>(kBufferBytes);
  std::pair<Descriptor, Descriptor> pipe_;
  bool is_accounted_for_ = false;
  bool is_store_ = false;
};

}  // namespace

void start_relay(Descriptor client, const Address& server) {
  ++open_clients;
  std::thread([server, client = std::move(client)]() mutable {
    Relay(std::move(client), server).run();
    --open_clients;
  }).detach();
}

bool has_unread_clients() { return open_clients > 0; }

}  // namespace dryfit::gate

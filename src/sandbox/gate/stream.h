#pragma once

#include <openssl/ssl.h>

#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "sandbox/gate/settings.h"

namespace dryfit::gate {

/// A connection has failed, or has been refused.
struct Broken : std::exception {};

/// A connection, under any number of layers of TLS.
class Stream {
 public:
  explicit Stream(Descriptor socket);

  [[nodiscard]] int socket() const { return socket_.number(); }
  [[nodiscard]] bool is_plain() const { return tls_ == nullptr; }

  /// What has come so far: no value if nothing has, and no bytes at the end.
  std::optional<std::string_view> read(std::span<char> buffer);
  /// Waits for the next byte, and leaves it to be read. No value at the end, or if none comes in time.
  std::optional<char> peek(int milliseconds);
  void write(std::string_view bytes);
  /// Takes `tls` over, and shakes hands.
  void add_tls(SSL* tls);
  /// Says that no more will be written.
  void finish();
  /// Makes closing look like a failure to the other side, and not like the end of the data.
  void abort() const;
  /// False if the time ran out. A negative time has no end.
  [[nodiscard]] bool wait(short events, int milliseconds = -1) const;

 private:
  void wait_to_retry() const;

  Descriptor socket_;
  std::unique_ptr<BIO, decltype(&BIO_free_all)> top_;
  SSL* tls_ = nullptr;  // The innermost layer.
};

}  // namespace dryfit::gate

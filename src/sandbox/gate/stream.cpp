#include "sandbox/gate/stream.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <poll.h>

namespace dryfit::gate {

Stream::Stream(Descriptor socket)
    : socket_(std::move(socket)), top_(BIO_new_socket(socket_.number(), BIO_NOCLOSE), BIO_free_all) {
  const int on = 1;
  ::fcntl(socket_.number(), F_SETFL, O_NONBLOCK);
  ::setsockopt(socket_.number(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
}

bool Stream::wait(short events, int milliseconds) const {
  pollfd awaited{socket(), events};
  return ::poll(&awaited, 1, milliseconds) > 0;
}

void Stream::wait_to_retry() const {
  if (!BIO_should_retry(top_.get()) || !wait(BIO_should_write(top_.get()) ? POLLOUT : POLLIN)) throw Broken();
}

std::optional<std::string_view> Stream::read(std::span<char> buffer) {
  // TLS gives one small record at a time, and gathering them saves the other side many calls.
  std::size_t size = 0;
  int count = 1;
  ERR_clear_error();
  while (size < buffer.size() && count > 0) {
    count = BIO_read(top_.get(), &buffer[size], static_cast<int>(buffer.size() - size));
    size += std::max(count, 0);
  }
  if (size == 0 && BIO_should_retry(top_.get())) return std::nullopt;
  if (size == 0 && count < 0 && is_plain()) throw Broken();
  return std::string_view(buffer.data(), size);
}

std::optional<char> Stream::peek(int milliseconds) {
  for (char byte = 0;;) {
    const auto count = is_plain() ? ::recv(socket(), &byte, 1, MSG_PEEK) : SSL_peek(tls_, &byte, 1);
    if (count > 0) return byte;
    const bool may_come = is_plain() ? count < 0 && errno == EAGAIN : SSL_want_read(tls_) && count < 0;
    if (!may_come || !wait(POLLIN, milliseconds)) return std::nullopt;
  }
}

void Stream::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const int count = BIO_write(top_.get(), bytes.data(), static_cast<int>(bytes.size()));
    count > 0 ? bytes.remove_prefix(count) : wait_to_retry();
  }
  while (BIO_flush(top_.get()) <= 0) wait_to_retry();
}

void Stream::add_tls(SSL* tls) {
  constexpr int kBatchBytes = 256 << 10;
  BIO* const buffer = BIO_new(BIO_f_buffer());
  BIO* const layer = BIO_new(BIO_f_ssl());
  // Many records go into each system call. TLS reads ahead by itself, and the buffer gathers what it writes.
  BIO_set_write_buffer_size(buffer, kBatchBytes);
  SSL_set_read_ahead(tls, 1);
  SSL_set_default_read_buffer_len(tls, kBatchBytes);
  BIO_set_ssl(layer, tls, BIO_CLOSE);
  top_.reset(BIO_push(layer, BIO_push(buffer, top_.release())));
  tls_ = tls;
  while (BIO_do_handshake(top_.get()) <= 0) wait_to_retry();
}

void Stream::finish() {
  if (!is_plain()) {
    SSL_shutdown(tls_);
    write({});
  }
  ::shutdown(socket(), SHUT_WR);
}

void Stream::abort() const {
  const linger at_once{.l_onoff = 1, .l_linger = 0};
  ::setsockopt(socket(), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
}

}  // namespace dryfit::gate

#pragma once

#include <http_parser.h>

#include <deque>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace dryfit::gate {

/// An HTTP/1 request.
struct Request {
  std::string method;
  std::string target;  ///< A path; for a proxy a whole URL, or a host and a port.
  std::string version;
  std::vector<std::pair<std::string, std::string>> headers;
  std::string body;
  bool is_whole = true;  ///< False if only the start of the body was kept: it is too long, or that of a write.
  bool keeps_alive = false;

  /// Empty if there is none. `name` is in lower case.
  [[nodiscard]] std::string header(std::string_view name) const;
  /// Without the query, which often holds a signature. `peer` stands in for a host that the request does not name.
  [[nodiscard]] std::string url(std::string_view scheme, std::string_view peer) const;
  /// Whether it leaves the server as it is.
  [[nodiscard]] bool only_reads() const;
  /// Written anew, so that the server cannot find another request in it than the one that was judged.
  [[nodiscard]] std::string text() const;
  /// What a server would answer if a write had succeeded.
  [[nodiscard]] std::string success() const;
};

/// Finds the requests in what a client sends.
class RequestReader {
 public:
  RequestReader();
  RequestReader(const RequestReader&) = delete;
  RequestReader& operator=(const RequestReader&) = delete;
  ~RequestReader() = default;

  /// False if the bytes are not HTTP, or ask for another protocol.
  bool feed(std::string_view bytes);

  std::deque<Request> finished;
  bool owes_continue = false;  ///< The client waits for "100 Continue" before it sends its body.

 private:
  static const http_parser_settings& callbacks();

  http_parser parser_{};
  Request current_;
  bool is_in_value_ = true;
  bool is_in_body_ = false;
};

}  // namespace dryfit::gate

#include "sandbox/gate/request.h"

#include <fmt/format.h>
#include <fnmatch.h>
#include <strings.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

namespace dryfit::gate {
namespace {

constexpr std::size_t kLongestBody = std::size_t{64} << 20;
constexpr std::size_t kKeptOfAWrite = 64 << 10;

/// Requests that only ask, though their method is one of writing. In a path, * stands for one name.
struct Question {
  std::string_view method;
  const char* host;
  const char* end_of_path;
};
constexpr std::array kQuestions{
    Question{"POST", "*", "/git-upload-pack"},
    Question{"POST", "*", "/api/*/*/paths-info/*"},  // The Hugging Face Hub's listings.
    Question{"POST", "*", "/api/*/*/*/paths-info/*"},
    Question{"POST", "*", "/api/buckets/*/*/paths-info"},
    Question{"POST", "*", "/api/validate-yaml"},
    Question{"PUT", "*", "/latest/api/token"},  // The tokens that reading from AWS, Google and Azure needs.
    Question{"POST", "sts.*amazonaws.com", "/"},
    Question{"POST", "oauth2.googleapis.com", "/token"},
    Question{"POST", "login.microsoftonline.com", "/oauth2/v2.0/token"},
};
constexpr const char* kLargeFileBatch = "/info/lfs/objects/batch";

bool is_named(const std::string& header, std::string_view name) {
  return header.size() == name.size() && ::strncasecmp(header.c_str(), std::string(name).c_str(), name.size()) == 0;
}

std::string part_of(const std::string& target, http_parser_url_fields field) {
  http_parser_url url{};
  if (http_parser_parse_url(target.data(), target.size(), 0, &url) != 0 || (url.field_set & (1U << field)) == 0)
    return {};
  return target.substr(url.field_data[field].off, url.field_data[field].len);
}

bool path_ends_in(const Request& request, const char* pattern) {
  const std::string path = part_of(request.target, UF_PATH);
  for (std::size_t start = 0; start != std::string::npos; start = path.find('/', start + 1)) {
    if (::fnmatch(pattern, &path[start], FNM_PATHNAME) == 0) return true;
  }
  return false;
}

/// git waits for ever unless each branch that it pushes is confirmed. Its lines start with their length.
std::string confirmed_push(std::string_view body) {
  const auto line = [](const std::string& text) { return fmt::format("{:04x}{}", text.size() + 4, text); };
  std::string report = line("unpack ok\n");
  for (std::string_view rest = body; rest.size() >= 4;) {
    const std::size_t size = std::strtoul(std::string(rest.substr(0, 4)).c_str(), nullptr, 16);
    if (size < 4 || size > rest.size()) break;
    const std::string_view command = rest.substr(0, std::min(size, rest.find('\0')));
    if (const std::size_t name = command.find(" refs/"); name != std::string_view::npos)
      report += line("ok" + std::string(command.substr(name)));
    rest.remove_prefix(size);
  }
  report += "0000";
  return body.find("side-band") == std::string_view::npos ? report : line("\1" + report) + "0000";
}

/// By its head alone.
bool may_only_read(const Request& request) {
  for (const char* name : {"x-http-method-override", "x-http-method", "x-method-override"}) {
    if (const std::string meant = request.header(name); !meant.empty() && meant != "GET") return false;
  }
  if (request.method == "GET" || request.method == "HEAD" || request.method == "OPTIONS") return true;
  // A signed request goes to a bucket, where any path may be an object's name.
  if (!request.header("x-amz-content-sha256").empty()) return false;
  const auto is_asked = [&](const Question& question) {
    return question.method == request.method && ::fnmatch(question.host, request.header("host").c_str(), 0) == 0 &&
           path_ends_in(request, question.end_of_path);
  };
  return std::ranges::any_of(kQuestions, is_asked) ||
         (request.method == "POST" && path_ends_in(request, kLargeFileBatch));
}

}  // namespace

std::string Request::header(std::string_view name) const {
  const auto found = std::ranges::find_if(headers, [&](const auto& each) { return is_named(each.first, name); });
  return found == headers.end() ? "" : found->second;
}

std::string Request::url(std::string_view scheme, std::string_view peer) const {
  const std::string host = header("host");
  return fmt::format("{}://{}{}", scheme, host.empty() ? peer : host, part_of(target, UF_PATH));
}

bool Request::only_reads() const {
  if (!is_whole || !may_only_read(*this)) return false;
  if (method != "POST" || !path_ends_in(*this, kLargeFileBatch)) return true;
  const auto batch = nlohmann::json::parse(body, nullptr, /*allow_exceptions=*/false);
  return batch.contains("operation") && batch["operation"] == "download";
}

std::string Request::text() const {
  std::string text = fmt::format("{} {} HTTP/{}\r\n", method, target, version);
  for (const auto& [name, value] : headers) {
    const auto is_it = [&name](std::string_view each) { return is_named(name, each); };
    if (std::ranges::none_of(std::array{"content-length", "transfer-encoding", "expect", "upgrade"}, is_it))
      text += fmt::format("{}: {}\r\n", name, value);
  }
  if (!body.empty() || !header("content-length").empty()) text += fmt::format("Content-Length: {}\r\n", body.size());
  return text + "\r\n" + body;
}

std::string Request::success() const {
  // S3's clients need XML, with a name for an upload in parts.
  const bool is_s3 = !header("x-amz-content-sha256").empty() || !header("amz-sdk-request").empty();
  const bool wants_xml = is_s3 && header("content-type").find("x-amz-json") == std::string::npos;
  std::pair<std::string, std::string> reply{"json", "{}"};
  if (wants_xml) reply = {"xml", "<Result><UploadId>dryfit</UploadId><ETag>\"0\"</ETag></Result>"};
  if (path_ends_in(*this, "/git-receive-pack")) reply = {"x-git-receive-pack-result", confirmed_push(body)};
  return fmt::format("HTTP/1.1 200 OK\r\nContent-Type: application/{}\r\nETag: \"0\"\r\n{}Content-Length: {}\r\n\r\n{}",
                     reply.first, keeps_alive ? "" : "Connection: close\r\n", reply.second.size(), reply.second);
}

RequestReader::RequestReader() {
  http_parser_init(&parser_, HTTP_REQUEST);
  parser_.data = this;
}

const http_parser_settings& RequestReader::callbacks() {
  static constexpr auto kReader = [](http_parser* parser) -> RequestReader& {
    return *static_cast<RequestReader*>(parser->data);
  };
  static const http_parser_settings settings{
      .on_url =
          [](http_parser* parser, const char* bytes, std::size_t size) {
            kReader(parser).current_.target.append(bytes, size);
            return 0;
          },
      .on_header_field =
          [](http_parser* parser, const char* bytes, std::size_t size) {
            RequestReader& self = kReader(parser);
            if (self.is_in_body_) return 0;  // Trailers are dropped.
            if (std::exchange(self.is_in_value_, false)) self.current_.headers.emplace_back();
            self.current_.headers.back().first.append(bytes, size);
            return 0;
          },
      .on_header_value =
          [](http_parser* parser, const char* bytes, std::size_t size) {
            RequestReader& self = kReader(parser);
            self.is_in_value_ = true;
            if (!self.is_in_body_) self.current_.headers.back().second.append(bytes, size);
            return static_cast<int>(std::string_view(bytes, size).find_first_of("\r\n") != std::string_view::npos);
          },
      .on_headers_complete =
          [](http_parser* parser) {
            RequestReader& self = kReader(parser);
            Request& request = self.current_;
            request.method = http_method_str(static_cast<http_method>(parser->method));
            request.version = fmt::format("{}.{}", +parser->http_major, +parser->http_minor);
            request.keeps_alive = http_should_keep_alive(parser) != 0;
            request.is_whole = may_only_read(request);
            self.is_in_body_ = true;
            self.owes_continue = is_named(request.header("expect"), "100-continue");
            const bool leaves_http =
                parser->upgrade != 0 && request.method != "CONNECT" && request.header("upgrade") != "h2c";
            return parser->http_major != 1 || leaves_http ? -1 : 0;
          },
      .on_body =
          [](http_parser* parser, const char* bytes, std::size_t size) {
            Request& request = kReader(parser).current_;
            request.is_whole &= request.body.size() + size <= kLongestBody;
            if (request.is_whole || request.body.size() < kKeptOfAWrite) request.body.append(bytes, size);
            return 0;
          },
      .on_message_complete =
          [](http_parser* parser) {
            RequestReader& self = kReader(parser);
            self.finished.push_back(std::exchange(self.current_, {}));
            self.is_in_value_ = true;
            self.is_in_body_ = self.owes_continue = false;
            return 0;
          }};
  return settings;
}

bool RequestReader::feed(std::string_view bytes) {
  return http_parser_execute(&parser_, &callbacks(), bytes.data(), bytes.size()) == bytes.size() &&
         HTTP_PARSER_ERRNO(&parser_) == HPE_OK;
}

}  // namespace dryfit::gate

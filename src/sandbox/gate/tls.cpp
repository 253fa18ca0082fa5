#include "sandbox/gate/tls.h"

#include <openssl/pem.h>
#include <openssl/rand.h>
#include <openssl/x509v3.h>

#include <fstream>
#include <mutex>
#include <set>
#include <sstream>

#include "sandbox/gate/contract.h"

namespace dryfit::gate {
namespace {

template <typename Value, auto Free>
using Owned = std::unique_ptr<Value, decltype([](Value* value) { Free(value); })>;
using Certificate = Owned<X509, X509_free>;

EVP_PKEY* run_key = nullptr;
X509* authority = nullptr;

bool is_number(const std::string& host) {
  return Owned<ASN1_OCTET_STRING, ASN1_OCTET_STRING_free>(a2i_IPADDRESS(host.c_str())) != nullptr;
}

/// Without an issuer it vouches for itself.
Certificate make_certificate(const char* name, X509* issuer, const std::vector<std::pair<int, std::string>>& fields) {
  constexpr long kDay = 24L * 3600;
  Certificate certificate(X509_new());
  X509* const made = certificate.get();
  std::uint64_t serial = 0;
  RAND_bytes(reinterpret_cast<unsigned char*>(&serial), sizeof serial);
  X509_set_version(made, 2);
  ASN1_INTEGER_set_uint64(X509_get_serialNumber(made), serial >> 1U);
  X509_gmtime_adj(X509_getm_notBefore(made), -kDay);
  X509_gmtime_adj(X509_getm_notAfter(made), 300 * kDay);
  X509_set_pubkey(made, run_key);
  X509_NAME_add_entry_by_txt(X509_get_subject_name(made), "CN", MBSTRING_ASC,
                             reinterpret_cast<const unsigned char*>(name), -1, -1, 0);
  X509_set_issuer_name(made, X509_get_subject_name(issuer != nullptr ? issuer : made));
  X509V3_CTX context;
  X509V3_set_ctx(&context, issuer != nullptr ? issuer : made, made, nullptr, nullptr, 0);
  for (const auto& [field, value] : fields) {
    const Owned<X509_EXTENSION, X509_EXTENSION_free> extension(
        X509V3_EXT_conf_nid(nullptr, &context, field, value.c_str()));
    if (extension) X509_add_ext(made, extension.get(), -1);
  }
  X509_sign(made, run_key, EVP_sha256());
  return certificate;
}

std::string contents_of(const char* file) {
  std::ostringstream text;
  if (std::error_code ignored; file != nullptr && fs::is_regular_file(file, ignored))
    text << std::ifstream(file).rdbuf();
  return text.str();
}

/// The system's folder is searched by name, which is quick. Whole files are read only if that fails.
bool is_trusted(SSL* server, const std::string& host) {
  static std::mutex lock;
  static std::set<fs::path> read;
  static X509_STORE* const store = [] {
    X509_STORE* const made = X509_STORE_new();
    for (const char* folder : {static_cast<const char*>(std::getenv("SSL_CERT_DIR")), X509_get_default_cert_dir()}) {
      if (folder != nullptr) X509_STORE_load_locations(made, nullptr, folder);
    }
    return made;
  }();
  STACK_OF(X509)* const chain = SSL_get_peer_cert_chain(server);
  const auto verifies = [&] {
    const Owned<X509_STORE_CTX, X509_STORE_CTX_free> check(X509_STORE_CTX_new());
    if (chain == nullptr || X509_STORE_CTX_init(check.get(), store, sk_X509_value(chain, 0), chain) != 1) return false;
    X509_STORE_CTX_set_default(check.get(), "ssl_server");
    X509_VERIFY_PARAM* const wanted = X509_STORE_CTX_get0_param(check.get());
    X509_VERIFY_PARAM_set_flags(wanted, X509_V_FLAG_PARTIAL_CHAIN);
    const int is_set = is_number(host) ? X509_VERIFY_PARAM_set1_ip_asc(wanted, host.c_str())
                                       : X509_VERIFY_PARAM_set1_host(wanted, host.data(), host.size());
    return is_set == 1 && X509_verify_cert(check.get()) == 1;
  };
  const std::scoped_lock held(lock);
  if (verifies()) return true;
  std::vector<fs::path> files = sandbox::entries_of(settings().folder / kTrustedFolder);
  for (const char* variable : kTrustVariables) {
    if (const char* const file = std::getenv(variable)) files.emplace_back(file);
  }
  files.emplace_back(X509_get_default_cert_file());
  return std::ranges::any_of(files, [&](const fs::path& file) {
    std::error_code ignored;
    const bool is_folder = fs::is_directory(file, ignored);
    return read.insert(file).second &&
           X509_STORE_load_locations(store, is_folder ? nullptr : file.c_str(), is_folder ? file.c_str() : nullptr) ==
               1 &&
           verifies();
  });
}

SSL* new_tls(bool is_server) {
  const auto make = [](const SSL_METHOD* method) {
    SSL_CTX* const context = SSL_CTX_new(method);
    // Between two processes of one machine, the quickest cipher will do.
    SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256");
    SSL_CTX_set_options(context, SSL_OP_CIPHER_SERVER_PREFERENCE);
    SSL_CTX_set_num_tickets(context, 0);
    return context;
  };
  static SSL_CTX* const for_clients = make(TLS_server_method());
  static SSL_CTX* const for_servers = make(TLS_client_method());
  SSL* const tls = SSL_new(is_server ? for_clients : for_servers);
  is_server ? SSL_set_accept_state(tls) : SSL_set_connect_state(tls);
  return tls;
}

}  // namespace

bool make_authority() {
  const Owned<EVP_PKEY_CTX, EVP_PKEY_CTX_free> maker(EVP_PKEY_CTX_new_id(EVP_PKEY_EC, nullptr));
  if (EVP_PKEY_keygen_init(maker.get()) != 1 ||
      EVP_PKEY_CTX_set_ec_paramgen_curve_nid(maker.get(), NID_X9_62_prime256v1) != 1 ||
      EVP_PKEY_keygen(maker.get(), &run_key) != 1)
    return false;
  authority = make_certificate("dryfit, for one run", nullptr,
                               {{NID_basic_constraints, "critical,CA:TRUE"},
                                {NID_key_usage, "critical,keyCertSign"},
                                {NID_subject_key_identifier, "hash"}})
                  .release();
  const Owned<BIO, BIO_free> memory(BIO_new(BIO_s_mem()));
  PEM_write_bio_X509(memory.get(), authority);
  char* bytes = nullptr;
  const auto size = static_cast<std::size_t>(BIO_get_mem_data(memory.get(), &bytes));
  const std::string text(bytes, size);
  const auto write = [](const char* name, const std::string& contents) {
    return static_cast<bool>(std::ofstream(settings().folder / name) << contents << std::flush);
  };
  // The user's own certificates stay in, for servers that the command starts.
  const auto write_bundle = [&](const char* name) { return write(name, text + contents_of(std::getenv(name))); };
  const char* const wget = std::getenv("SYSTEM_WGETRC");
  return write(kAuthorityFile, text) && std::ranges::all_of(kTrustVariables, write_bundle) &&
         write("SYSTEM_WGETRC", contents_of(wget != nullptr ? wget : "/etc/wgetrc") +
                                    "\nca_certificate = " + (settings().folder / kAuthorityFile).string() + "\n");
}

void shake_hands(Stream& client, const std::string& host, const std::function<Stream&(const std::string&)>& connect) {
  std::function<void(SSL*)> choose_certificate = [&](SSL* tls) {
    const char* const asked = SSL_get_servername(tls, TLSEXT_NAMETYPE_host_name);
    const std::string name = asked != nullptr ? asked : host;
    Stream& server = connect(name);
    SSL* const onward = new_tls(/*is_server=*/false);
    if (asked != nullptr) SSL_set_tlsext_host_name(onward, asked);
    server.add_tls(onward);
    const Certificate certificate = make_certificate("dryfit's gate", is_trusted(onward, name) ? authority : nullptr,
                                                     {{NID_subject_alt_name, (is_number(name) ? "IP:" : "DNS:") + name},
                                                      {NID_ext_key_usage, "serverAuth"},
                                                      {NID_authority_key_identifier, "keyid"}});
    SSL_use_certificate(tls, certificate.get());
    SSL_use_PrivateKey(tls, run_key);
  };
  SSL* const tls = new_tls(/*is_server=*/true);
  const auto callback = [](SSL* asking, void* choose) {
    try {
      if (SSL_get_certificate(asking) == nullptr) (*static_cast<std::function<void(SSL*)>*>(choose))(asking);
      return 1;
    } catch (const Broken&) {
      return 0;
    }
  };
  SSL_set_cert_cb(tls, callback, &choose_certificate);
  client.add_tls(tls);
  SSL_set_cert_cb(tls, nullptr, nullptr);
}

}  // namespace dryfit::gate

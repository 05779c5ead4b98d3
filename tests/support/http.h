#pragma once

#include <array>
#include <stdexcept>
#include <string>
#include <string_view>

#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

namespace shoal::test {

struct Reply {
  /// 0 if the connection ended first.
  int status = 0;
  std::string head{}, body{};
};

/// A connection to a port on loopback. A read gives up after a minute.
class HttpClient {
 public:
  explicit HttpClient(int port) : socket_(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
    const sockaddr_in address{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}};
    const timeval patience{60, 0};
    ::setsockopt(socket_, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    if (::connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0) return;
    ::close(socket_);
    throw std::runtime_error("cannot connect to port " + std::to_string(port));
  }
  HttpClient(const HttpClient&) = delete;
  HttpClient& operator=(const HttpClient&) = delete;
  ~HttpClient() { ::close(socket_); }

  void write(std::string_view bytes) const {
    for (ssize_t sent = 0; !bytes.empty(); bytes.remove_prefix(sent)) {
      sent = ::send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
      if (sent <= 0) return;
    }
  }

  /// `headers` end with their line ends.
  void send(const std::string& method, const std::string& path, const std::string& body = "",
            const std::string& headers = "") const {
    write(method + ' ' + path + " HTTP/1.1\r\nHost: localhost\r\nContent-Length: " +
          std::to_string(body.size()) + "\r\n" + headers + "\r\n" + body);
  }

  Reply receive() {
    while (input_.find("\r\n\r\n") == std::string::npos) {
      if (!read_more()) return {};
    }
    Reply reply{.head = take(input_.find("\r\n\r\n") + 4)};
    const std::size_t field = reply.head.find("Content-Length: ");
    const std::size_t length = field == std::string::npos ? 0 : std::stoul(reply.head.substr(field + 16));
    while (input_.size() < length) {
      if (!read_more()) return {};
    }
    reply.status = std::stoi(reply.head.substr(9));
    reply.body = take(length);
    return reply;
  }

  Reply get(const std::string& path, const std::string& headers = "") {
    send("GET", path, "", headers);
    return receive();
  }
  Reply post(const std::string& path, const std::string& body) {
    send("POST", path, body);
    return receive();
  }

  /// The value of Prometheus's first sample of that name.
  double metric(const std::string& name) {
    const std::string text = get("/metrics").body;
    return std::stod(text.substr(text.find(' ', text.find("\nshoal_" + name + '{'))));
  }

 private:
  bool read_more() {
    std::array<char, 1 << 14> block{};
    const ssize_t count = ::recv(socket_, block.data(), block.size(), 0);
    if (count > 0) input_.append(block.data(), count);
    return count > 0;
  }

  std::string take(std::size_t length) {
    std::string taken = input_.substr(0, length);
    input_.erase(0, length);
    return taken;
  }

  int socket_;
  std::string input_;
};

}  // namespace shoal::test

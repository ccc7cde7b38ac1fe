#pragma once

#include <string>

namespace preheat {

struct HubReply {
  std::string error;  ///< Why there was no answer; empty if there was one.
  int status = 0;
  std::string commit;  ///< The revision that the file belongs to, if the hub said.
  std::string body;
};

/// Fetches one small file within a minute, following redirects. It runs `curl`, which brings the site's certificates
/// and proxies with it. `token` may be empty; it is on no command line, and does not follow a redirect to another host.
HubReply download_from_hub(const std::string& url, const std::string& token, size_t max_bytes);

}  // namespace preheat

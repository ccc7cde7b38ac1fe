#include "preheat/config/hub_files.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>

#include "preheat/config/hub_download.hpp"
#include "preheat/config/words.hpp"
#include "preheat/files/files.hpp"

namespace preheat {
namespace {

constexpr size_t kMaxBytes = 32 << 20;

bool is_file(const fs::path& path) {
  std::error_code unreadable;
  return fs::is_regular_file(path, unreadable);
}

std::string own_variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

fs::path hub_home() {
  if (std::string home = own_variable("HF_HOME"); !home.empty()) return home;
  const std::string caches = own_variable("XDG_CACHE_HOME");
  return (caches.empty() ? fs::path(own_variable("HOME")) / ".cache" : fs::path(caches)) / "huggingface";
}

/// The folder that huggingface_hub downloads into.
fs::path hub_cache() {
  for (const char* name : {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}) {
    if (std::string folder = own_variable(name); !folder.empty()) return folder;
  }
  return hub_home() / "hub";
}

std::string first_line_of(const fs::path& file) {
  const std::string text = is_file(file) ? read_file(file, 4096) : "";
  return text.substr(0, text.find_first_of(" \r\n"));
}

std::string hub_token() {
  if (std::string token = own_variable("HF_TOKEN"); !token.empty()) return token;
  const std::string file = own_variable("HF_TOKEN_PATH");
  return first_line_of(file.empty() ? hub_home() / "token" : fs::path(file));
}

/// Whether the text can be part of both a path and a URL as it is.
bool is_hub_name(std::string_view text) {
  const auto allowed = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '-' || letter == '_' || letter == '.' || letter == '/';
  };
  return !text.empty() && std::isalnum(static_cast<unsigned char>(text.front())) != 0 &&
         std::ranges::all_of(text, allowed) && !text.ends_with('/') && text.find("..") == std::string_view::npos;
}

fs::path repository_of(std::string id) {
  if (const size_t slash = id.find('/'); slash != std::string::npos) id.replace(slash, 1, "--");
  return hub_cache() / ("models--" + id);
}

/// Empty if the cache has none. Without a revision: that of refs/main, or else the newest.
fs::path cached_config(const fs::path& repository, const std::string& revision) {
  const std::string commit = first_line_of(repository / "refs" / (revision.empty() ? "main" : revision));
  fs::path file = repository / "snapshots" / (commit.empty() ? revision : commit) / "config.json";
  if (is_file(file)) return file;
  fs::path newest;
  std::error_code error;
  for (const fs::path& snapshot : fs::directory_iterator(repository / "snapshots", error)) {
    if (!revision.empty() || !is_file(snapshot / "config.json")) continue;
    if (newest.empty() || fs::last_write_time(snapshot) > fs::last_write_time(newest)) newest = snapshot;
  }
  return newest.empty() ? newest : newest / "config.json";
}

/// In huggingface_hub's layout. A cache that cannot be written only means another download next time.
void keep_download(const fs::path& repository, const std::string& revision, const HubReply& reply) {
  if (reply.commit.size() != 40 || reply.commit.find_first_not_of("0123456789abcdef") != std::string::npos) return;
  const auto add = [](const fs::path& file, const std::string& content) {
    fs::create_directories(file.parent_path());
    if (!fs::exists(file)) replace_file(file, content);
  };
  try {
    add(repository / "snapshots" / reply.commit / "config.json", reply.body);
    if (revision != reply.commit) add(repository / "refs" / revision, reply.commit);
  } catch (const std::system_error&) {
    return;
  }
}

std::string download(const Setting& source, const std::string& id, const std::string& asked) {
  const std::string absent = fmt::format("is {}, which is neither a file nor a model in the Hugging Face cache at {}",
                                         source.text(), hub_cache().string());
  const std::string advice = fmt::format("run `hf download {} config.json{}`, or give the file's path", id,
                                         asked.empty() ? "" : " --revision " + asked);
  if (means_on(own_variable("HF_HUB_OFFLINE"))) {
    source.fail(fmt::format("{}, and HF_HUB_OFFLINE is set; {}", absent, advice));
  }
  std::string endpoint = own_variable("HF_ENDPOINT");
  endpoint = endpoint.empty() ? "https://huggingface.co" : endpoint.substr(0, endpoint.find_last_not_of('/') + 1);
  const std::string revision = asked.empty() ? "main" : asked;
  std::string in_url;
  for (const char letter : revision) in_url += letter == '/' ? std::string("%2F") : std::string(1, letter);

  const std::string url = fmt::format("{}/{}/resolve/{}/config.json", endpoint, id, in_url);
  HubReply reply = download_from_hub(url, hub_token(), kMaxBytes);
  if (!reply.error.empty())
    source.fail(fmt::format("{}, and the download failed ({}); {}", absent, reply.error, advice));
  if (reply.status != 200) {
    source.fail(fmt::format("{}, and {} answers HTTP {}; check the name, and set HF_TOKEN if the model is gated",
                            absent, url, reply.status));
  }
  // A proxy's login page must not pass for the model's config from now on.
  const size_t start = reply.body.find_first_not_of(" \t\r\n");
  if (start != std::string::npos && reply.body[start] == '{') keep_download(repository_of(id), revision, reply);
  return std::move(reply.body);
}

ModelFile find_model_file(const Setting& source) {
  const fs::path path = source.file_path();
  for (const fs::path& file : {path, path / "config.json"}) {
    if (is_file(file)) return {.content = read_file(file, kMaxBytes + 1), .model = file.parent_path()};
  }
  const std::string& written = source.text();
  const size_t at = written.find('@');
  ModelFile found{.model = written.substr(0, at), .revision = at == std::string::npos ? "" : written.substr(at + 1)};
  if (!is_hub_name(found.model) || std::ranges::count(found.model, '/') > 1 || found.model.ends_with(".json") ||
      (at != std::string::npos && !is_hub_name(found.revision))) {
    source.fail(
        fmt::format("is {}, but {} is neither a file nor a folder that holds config.json", written, path.string()));
  }
  const fs::path cached = cached_config(repository_of(found.model), found.revision);
  found.content = cached.empty() ? download(source, found.model, found.revision) : read_file(cached, kMaxBytes + 1);
  return found;
}

}  // namespace

ModelFile read_model_file(const Setting& source) {
  ModelFile found;
  try {
    found = find_model_file(source);
  } catch (const std::system_error& error) {
    source.fail(fmt::format("is {}, but {}", source.text(), error.what()));
  }
  if (found.content.size() > kMaxBytes) {
    source.fail(fmt::format("is {}, which is over {} MiB, so it is no config.json", source.text(), kMaxBytes >> 20));
  }
  return found;
}

}  // namespace preheat

// Builds a tree of Settings from YAML text and from --set overrides.
#include <fmt/format.h>
#include <yaml-cpp/depthguard.h>

#include <algorithm>
#include <set>

#include "preheat/config/error.hpp"
#include "preheat/config/saved_text.hpp"
#include "preheat/config/setting.hpp"
#include "preheat/config/yaml_documents.hpp"
#include "preheat/files/files.hpp"

namespace preheat {
namespace {

constexpr size_t kMaxConfigBytes = 256 << 10;
constexpr size_t kMaxValues = 100'000;  // counted after aliases are expanded
constexpr size_t kMaxExpandedBytes = 16 << 20;
constexpr std::string_view kOverrideOrigin = "--set";

Setting member_of(const Setting& parent, const std::string& key) {
  return {.key = key,
          .path = parent.path.empty() ? key : parent.path + "." + key,
          .origin = parent.origin,
          .folder = parent.folder};
}

class TreeBuilder {
 public:
  explicit TreeBuilder(std::string source) : source_(std::move(source)) {}

  void parse_into(Setting& setting, std::string_view written) {
    const bool is_json = source_.ends_with(".json") || source_.ends_with(".jsonc");
    const std::string text = is_json ? as_strict_json(as_plain_text(written)) : as_plain_text(written);
    reject(find_no_break_space(text));
    try {
      std::vector<YAML::Node> documents = load_yaml_documents(text, kMaxValues);
      std::erase_if(documents, [](const YAML::Node& document) { return document.IsNull(); });
      if (documents.size() > 1) {
        throw UsageError(fmt::format("{}: a second YAML document starts here; a config is one document",
                                     origin(documents[1].Mark())));
      }
      if (!documents.empty()) fill(setting, documents[0], 0);
    } catch (const YAML::DeepRecursion& error) {
      throw UsageError(
          fmt::format("{}: the config is nested more than {} levels deep", origin(error.mark), kMaxConfigDepth));
    } catch (const YAML::Exception& error) {
      // JSON may be indented with tabs.
      if (!is_json || text.find('`') < text.find('{')) reject(find_hidden_cause(text));
      throw UsageError(fmt::format("{}: not valid {}: {}", origin(error.mark), is_json ? "JSON" : "YAML", error.msg));
    }
  }

 private:
  std::string origin(int line) const {
    return source_ == kOverrideOrigin ? source_ : fmt::format("{}:{}", source_, line);
  }
  std::string origin(const YAML::Mark& mark) const { return mark.is_null() ? source_ : origin(mark.line + 1); }

  void reject(const std::optional<TextMistake>& mistake) const {
    if (mistake) throw UsageError(fmt::format("{}: {}", origin(mistake->line), mistake->cause));
  }

  void fill(Setting& setting, const YAML::Node& node, int depth) {
    if (depth > kMaxConfigDepth) setting.fail(fmt::format("is nested more than {} levels deep", kMaxConfigDepth));
    expanded_bytes_ += setting.path.size() + (node.IsScalar() ? node.Scalar().size() : 0);
    if (++values_ > kMaxValues || expanded_bytes_ > kMaxExpandedBytes) {
      throw UsageError(fmt::format("{}: with its aliases expanded, the config has more than {} values or {} MiB",
                                   setting.origin, kMaxValues, kMaxExpandedBytes >> 20));
    }
    if (node.IsScalar()) {
      setting.kind = Setting::Kind::scalar;
      setting.scalar = node.Scalar();
    } else if (node.IsSequence()) {
      setting.kind = Setting::Kind::list;
      for (const YAML::Node& item : node) {
        Setting child{.path = fmt::format("{}[{}]", setting.path, setting.children.size()),
                      .origin = origin(item.Mark()),
                      .folder = setting.folder};
        fill(child, item, depth + 1);
        setting.children.push_back(std::move(child));
      }
    } else if (node.IsMap()) {
      fill_map(setting, node, depth);
    }
  }

  void fill_map(Setting& setting, const YAML::Node& node, int depth) {
    setting.kind = Setting::Kind::map;
    std::set<std::string> keys;
    std::vector<YAML::Node> merges;
    for (const auto& member : node) {
      if (!member.first.IsScalar()) throw UsageError(origin(member.first.Mark()) + ": a key must be a plain name");
      Setting child = member_of(setting, member.first.Scalar());
      child.origin = origin(member.first.Mark());
      if (child.key == "<<") {
        merges.push_back(member.second);
        continue;
      }
      if (!keys.insert(child.key).second) child.fail("is given twice; remove one");
      fill(child, member.second, depth + 1);
      setting.children.push_back(std::move(child));
    }
    for (const YAML::Node& merge : merges) merge_into(setting, merge, keys, depth + 1);
  }

  void merge_into(Setting& setting, const YAML::Node& merge, std::set<std::string>& keys, int depth) {
    if (merge.IsSequence() && depth <= kMaxConfigDepth) {
      for (const YAML::Node& item : merge) merge_into(setting, item, keys, item.IsMap() ? depth : kMaxConfigDepth + 1);
      return;
    }
    if (!merge.IsMap()) throw UsageError(origin(merge.Mark()) + ": << must be given a map, or a list of maps");
    Setting merged{.path = setting.path, .origin = setting.origin, .folder = setting.folder};
    fill(merged, merge, depth);
    for (Setting& child : merged.children) {
      if (keys.insert(child.key).second) setting.children.push_back(std::move(child));
    }
  }

  std::string source_;
  size_t values_ = 0;
  size_t expanded_bytes_ = 0;
};

}  // namespace

Setting Setting::parse(std::string_view text, const std::string& source, const fs::path& folder) {
  if (text.size() > kMaxConfigBytes)
    throw UsageError(fmt::format("{}: a config may be at most {} KiB", source, kMaxConfigBytes >> 10));
  Setting root{.origin = source, .folder = folder};
  TreeBuilder(source).parse_into(root, text);
  return root;
}

Setting Setting::load(const fs::path& file) {
  try {
    return parse(read_file(file, kMaxConfigBytes + 1), file.string(), fs::absolute(file).parent_path());
  } catch (const std::system_error& error) {
    throw UsageError(error.what());
  }
}

void Setting::override_with(std::string_view assignment) {
  const size_t equals = assignment.find('=');
  if (equals == std::string_view::npos || equals == 0) {
    throw UsageError(fmt::format("--set {}: write it as key.path=value, such as parallel.pp=2", assignment));
  }
  Setting* target = this;
  for (size_t start = 0; start <= equals;) {
    const size_t end = std::min(assignment.find('.', start), equals);
    const std::string part(assignment.substr(start, end - start));
    if (target->kind == Kind::null) target->kind = Kind::map;
    if (target->kind != Kind::map) target->fail(fmt::format("has no keys, so --set {} cannot apply", assignment));
    auto found = std::ranges::find(target->children, part, &Setting::key);
    if (found == target->children.end()) {
      found = target->children.insert(found, member_of(*target, part));
      found->origin = kOverrideOrigin;
    }
    target = &*found;
    start = end + 1;
  }
  *target = {
      .key = target->key, .path = target->path, .origin = std::string(kOverrideOrigin), .folder = fs::current_path()};
  TreeBuilder(target->origin).parse_into(*target, assignment.substr(equals + 1));
}

Setting argument_setting(std::string option, std::string value) {
  return {.kind = Setting::Kind::scalar,
          .path = std::move(option),
          .folder = fs::current_path(),
          .scalar = std::move(value)};
}

}  // namespace preheat

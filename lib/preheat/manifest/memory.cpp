#include "preheat/manifest/memory.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/stat.h>

#include <algorithm>

#include "preheat/cache/records.hpp"

namespace preheat {
namespace {

using Items = std::set<std::string>;

// Each item that travels starts with one of these.
constexpr char kInput = 'I';
constexpr char kProduct = 'P';
constexpr char kVariable = 'V';
constexpr char kAllVariables = 'A';
constexpr char kKeyRecord = 'K';
constexpr char kFingerprint = 'F';

std::string packed(const Items& items) {
  std::string bytes;
  for (const std::string& item : items) bytes += item + '\0';
  return bytes;
}

void unpack_into(Items& items, std::string_view bytes, const std::string& prefix = {}) {
  for (size_t end = 0; (end = bytes.find('\0')) != std::string_view::npos; bytes.remove_prefix(end + 1)) {
    items.insert(prefix + std::string(bytes.substr(0, end)));
  }
}

Items shared_by_root(const Communicator& group, const Items& items) {
  Items received;
  unpack_into(received, group.broadcast(group.rank() == 0 ? packed(items) : "", 0));
  return received;
}

/// The union, on rank 0. Ranks have nearly the same items, so each sends only those that rank 0 lacks.
Items united(const Communicator& group, Items own) {
  Items all = shared_by_root(group, own);
  std::erase_if(own, [&](const std::string& item) { return all.contains(item); });
  for (const std::string& extras : group.gather(packed(own), 0)) unpack_into(all, extras);
  return all;
}

Items of_kind(const Items& items, char kind) {
  Items found;
  for (const std::string& item : items) {
    if (item.starts_with(kind)) found.insert(found.end(), item.substr(1));
  }
  return found;
}

std::string read_if_there(const fs::path& file) { return fs::exists(file) ? read_file(file) : ""; }

Incidentals incidentals_of(const PhaseContext& context) {
  Environment variables = context.site.variables;
  variables["HOSTNAME"] = context.cluster.hosts().front();
  return Incidentals(variables);
}

/// A job that is copied into a folder named for its id has its files at another path in each launch. Installed
/// packages never do, however their files are numbered.
std::string as_in_this_launch(const std::string& name, const Incidentals& now, const Incidentals& earlier) {
  if (name.find("-packages/") != std::string::npos) return name;
  const std::string moved = now.translated(name, earlier);
  std::error_code error;
  return moved != name && fs::exists(path_of_input(moved), error) ? moved : name;
}

bool modified_between(const fs::path& file, double start, double end) {
  struct stat status{};
  if (::stat(file.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return false;
  const double time = static_cast<double>(status.st_mtim.tv_sec) + static_cast<double>(status.st_mtim.tv_nsec) * 1e-9;
  return start <= time && time <= end;
}

}  // namespace

RehearsalMemory::RehearsalMemory(const PhaseContext& context, RunFolder folder, const LocalCache& cache,
                                 const Fingerprint& fingerprint, Environment variables)
    : context_(context),
      folder_(std::move(folder)),
      fingerprint_(fingerprint),
      variables_(std::move(variables)),
      incidentals_(incidentals_of(context)),
      ignored_{folder_.ranks(), folder_.report(), folder_.env_script(), folder_.manifest(), folder_.watch()},
      unlisted_{folder_.root} {
  for (const ToolCache& tool : cache.tools()) {
    ignored_.insert(ignored_.end(), {tool.folder, tool.drafts});
    if (is_within(tool.folder, cache.root())) unlisted_.push_back(tool.folder.parent_path());
    for (const std::string& name : tool.variables) variables_.erase(name);  // a cache works from any path
  }
  unlisted_.insert(unlisted_.end(), ignored_.begin(), ignored_.end());
  current_.incidentals = incidentals_.values();
  current_.command = context.config.job.command;
  current_.launch = describe_launch(context.config, context.site, context.cluster);
  if (!context.cluster.leads_node()) return;
  const std::vector<std::string> kinds = context.cluster.leaders().gather(fingerprint.id(), 0);
  if (context.cluster.rank() != 0) return;
  // Nodes that differ share no entries, so a proof among them holds only for the order that they were in.
  const bool alike = std::ranges::count(kinds, kinds.front()) == std::ssize(kinds);
  current_.launch["nodes"] = alike ? "alike" : fmt::to_string(fmt::join(kinds, ", "));
  for (const std::string& key : keys()) {
    try {
      if (const auto text = remembered_ ? std::nullopt : get_record(context.config.cache, key))
        remembered_ = parse_manifest(*text);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): one of another version only means a rehearsal
    }
  }
}

/// The command as it is, then with its job id masked, in case what looks like one is not.
std::vector<std::string> RehearsalMemory::keys() const {
  std::vector<std::string> masked;
  for (const std::string& word : current_.command) masked.push_back(incidentals_.masked(word));
  std::vector<std::string> found = {manifest_key(current_.command, current_.launch)};
  if (masked != current_.command) found.push_back(manifest_key(masked, current_.launch));
  return found;
}

std::string RehearsalMemory::changed_input() const {
  const Communicator& leaders = context_.cluster.leaders();
  const bool root = leaders.rank() == 0;
  const std::string text =
      leaders.size() == 1
          ? ""
          : leaders.broadcast(
                root ? render_manifest({.incidentals = remembered_->incidentals, .inputs = remembered_->inputs}) : "",
                0);
  const Manifest received = root ? Manifest() : parse_manifest(text);
  std::string change;
  const Manifest& manifest = root ? *remembered_ : received;
  const Incidentals earlier(manifest.incidentals);
  for (const auto& [earlier_name, input] : manifest.inputs) {
    const std::string name = as_in_this_launch(earlier_name, incidentals_, earlier);
    if (is_unchanged(name, input, unlisted_)) continue;
    change = describe_change(name, input.states.empty() ? "" : *input.states.begin(), state_of_input(name, unlisted_));
    if (!root) change += " on " + context_.cluster.host();
    break;
  }
  for (const std::string& found : leaders.gather(change, 0)) {
    if (!found.empty()) return found;
  }
  return {};
}

std::string RehearsalMemory::find_change() {
  const Cluster& cluster = context_.cluster;
  std::string change = "the store knows no rehearsal of this command, in this folder and layout";
  if (remembered_) {
    Items names;
    for (const auto& [name, digest] : remembered_->variables) names.insert(name);
    const bool all = remembered_->reads_all_variables;
    const auto changed = changed_variables(
        *remembered_,
        {.variables = digest_variables(variables_, names, all, incidentals_), .reads_all_variables = all});
    change = changed.empty() ? "" : fmt::format("variable {} changed", changed.front());
  }
  change = cluster.world().broadcast(change, 0);
  if (!change.empty()) return change;
  return cluster.world().broadcast(cluster.leads_node() ? changed_input() : "", 0);
}

void RehearsalMemory::reuse() {
  if (!remembered_) return;
  Manifest manifest = *remembered_;
  manifest.command = current_.command;
  for (KeyedGraph& graph : manifest.graphs) graph.missed = false;
  replace_file(folder_.manifest(), render_manifest(manifest));
}

Items RehearsalMemory::own_notes(const fs::path& scratch) const {
  Items items;
  const Cluster& cluster = context_.cluster;
  for (const Notes& notes :
       {read_notes(read_if_there(scratch / "inputs"), ignored_), notes_on_command(current_.command, context_.site)}) {
    for (const std::string& name : notes.inputs) {
      if (!name.starts_with("listing ") && std::ranges::count(unlisted_, path_of_input(name)) > 0) continue;
      // A path with the job's id in it belongs to this job alone, and the next will look at another.
      const std::string below = path_of_input(name).lexically_proximate(context_.site.folder);
      std::error_code error;
      if (fs::exists(path_of_input(name), error) || incidentals_.masked(below) == below) items.insert(kInput + name);
    }
    for (const std::string& path : notes.products) items.insert(kProduct + path);
    for (const std::string& name : notes.variables) items.insert(kVariable + name);
    if (notes.reads_all_variables) items.emplace(1, kAllVariables);
  }
  if (cluster.grid().coordinate(cluster.rank(), Axis::dp) == 0) {
    unpack_into(items, read_if_there(scratch / "keys"), std::string(1, kKeyRecord));
  }
  return items;
}

void RehearsalMemory::add_states(const Items& names) {
  const Communicator& leaders = context_.cluster.leaders();
  Items states;
  std::string edited;
  for (const std::string& name : shared_by_root(leaders, names)) {
    if (leaders.rank() == 0) current_.inputs[name].stamp = stamp_of_input(name);
    states.insert(state_of_input(name, unlisted_) + '/' + name);  // no state holds a slash
    if (name.starts_with("content ") && modified_between(path_of_input(name), started_, wall_time()))
      edited = path_of_input(name);
  }
  for (const std::string& item : united(leaders, std::move(states))) {
    const size_t slash = item.find('/');
    if (leaders.rank() == 0) current_.inputs[item.substr(slash + 1)].states.insert(item.substr(0, slash));
  }
  for (const std::string& file : leaders.gather(edited, 0)) {
    if (!file.empty()) edited_meanwhile_ = file;
  }
}

void RehearsalMemory::collect(const fs::path& scratch, bool whole) {
  const Cluster& cluster = context_.cluster;
  Items items = own_notes(scratch);
  for (const auto& [tag, value] : fingerprint_.fields) items.insert(kFingerprint + tag + ' ' + value);
  // A pass that failed or only verified has not watched the whole job, so what it read before is looked at too.
  if (remembered_ && !whole) {
    for (const auto& [name, input] : remembered_->inputs) items.insert(kInput + name);
    for (const auto& [name, digest] : remembered_->variables) items.insert(kVariable + name);
  }
  items = united(cluster.world(), std::move(items));
  // What one rank writes, the others may read.
  for (const std::string& path : of_kind(items, kProduct)) items.erase(kInput + ("content " + path));
  if (cluster.leads_node()) add_states(of_kind(items, kInput));
  if (cluster.rank() != 0) return;

  current_.reads_all_variables = !of_kind(items, kAllVariables).empty();
  current_.variables =
      digest_variables(variables_, of_kind(items, kVariable), current_.reads_all_variables, incidentals_);
  for (const std::string& field : of_kind(items, kFingerprint)) {
    current_.fingerprints[field.substr(0, field.find(' '))].insert(field.substr(field.find(' ') + 1));
  }
  add_key_records(current_, of_kind(items, kKeyRecord));
  replace_file(folder_.manifest(), render_manifest(current_));
}

void RehearsalMemory::keep(const std::string& snapshot) {
  if (context_.cluster.rank() != 0 || snapshot.empty()) return;
  if (!edited_meanwhile_.empty()) {
    context_.journal.warn(
        "manifest", edited_meanwhile_ + " was modified during the rehearsal, so the next run will rehearse again");
    return;
  }
  current_.snapshot = snapshot;
  try {
    for (const std::string& key : keys()) put_record(context_.config.cache, key, render_manifest(current_));
  } catch (const std::exception& error) {
    context_.journal.warn("manifest", fmt::format("{}; the next run will rehearse again", error.what()));
  }
}

}  // namespace preheat

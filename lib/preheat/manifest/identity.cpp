#include "preheat/manifest/identity.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <iterator>
#include <sstream>

#include "preheat/cache/digest.hpp"
#include "preheat/config/words.hpp"
#include "preheat/report/folding.hpp"

namespace preheat {
namespace {

constexpr std::string_view kUnset = "unset";
constexpr std::string_view kNameLetters = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_";

bool starts_with_any(std::string_view name, std::initializer_list<std::string_view> prefixes) {
  return std::ranges::any_of(prefixes, [&](std::string_view prefix) { return name.starts_with(prefix); });
}

bool has_word(const std::string& name, std::initializer_list<const char*> words) {
  return std::ranges::any_of(words,
                             [&](const char* word) { return ("_" + name + "_").find(word) != std::string::npos; });
}

/// By the words in its name: MASTER_PORT and PBS_JOBID are, but not SLURM_ARRAY_TASK_ID or OFFLOAD_TO_HOST=1.
bool is_incidental(const std::string& name, const std::string& value) {
  static const std::set<std::string> kSwitches = {"0", "1", "true", "false", "yes", "no", "on", "off"};
  return starts_with_any(name, {"PREHEAT_", "TORCHELASTIC_"}) ||
         has_word(name, {"_JOB_ID_", "_JOBID_", "_RUN_ID_", "_STEP_ID_", "_STEPID_", "_RESTART_COUNT_", "_NODELIST_",
                         "_NODENAME_", "_NODEFILE_", "_HOSTNAME_", "_START_TIME_", "_END_TIME_"}) ||
         (has_word(name, {"_HOST_", "_ADDR_", "_IPADDR_", "_PORT_", "_PORTS_", "_PID_"}) &&
          !kSwitches.contains(lowered(value)));
}

/// What a shell, a login or a scheduler sets afresh each time. It counts only if the job asks for it by name.
bool is_of_the_session(std::string_view name) {
  return name == "_" || name == "STY" ||
         starts_with_any(name, {"SLURM", "SRUN_", "SBATCH_", "SSH_", "XDG_", "DBUS_", "TMUX", "TERM", "SHLVL", "OLDPWD",
                                "DISPLAY", "WINDOWID", "KRB5CCNAME", "COLUMNS", "LINES"});
}

bool is_read_natively(std::string_view name) {
  return name == "CXX" || name == "CC" ||
         starts_with_any(
             name, {"TORCH", "PYTORCH", "TRITON", "ATEN_", "CUBLAS", "CUDNN", "NVIDIA_TF32", "OMP_NUM_THREADS",
                    "MKL_NUM_THREADS", "LD_PRELOAD", "LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME", "PYTHONHASHSEED",
                    "PYTHONOPTIMIZE", "PYTHONNOUSERSITE", "PYTHONUSERBASE"});
}

bool is_always_kept(const std::string& name, bool all) {
  return is_read_natively(name) || (all && !is_of_the_session(name));
}

/// Adds the variables that a shell's text names, and the files in the job's folder that it names, such as one that it
/// sources.
void note_shell_text(const std::string& text, const JobSite& site, Notes& notes);

void note_shell_script(const fs::path& file, const JobSite& site, Notes& notes) {
  constexpr size_t kLongestScript = 1 << 20;
  std::error_code error;
  if (!fs::is_regular_file(file, error) || !notes.inputs.insert("content " + file.lexically_normal().string()).second)
    return;
  note_shell_text(try_read_file(file, kLongestScript).value_or(""), site, notes);
}

void note_shell_text(const std::string& text, const JobSite& site, Notes& notes) {
  for (size_t at = 0; (at = text.find('$', at)) != std::string::npos;) {
    at = std::min(text.find_first_not_of('{', at + 1), text.size());
    const std::string name = text.substr(at, text.find_first_not_of(kNameLetters, at) - at);
    if (!name.empty()) notes.variables.insert(name);
  }
  std::istringstream words(text);
  for (std::string before, word; words >> word; before = word) {
    std::erase_if(word, [](char letter) { return letter == '"' || letter == '\'' || letter == ';'; });
    if (before == "source" || before == "." || word.ends_with(".sh"))
      note_shell_script(site.folder / word, site, notes);
  }
}

bool is_shell(const std::string& text) {
  const std::string name = fs::path(text).filename();
  return name == "sh" || name == "bash" || name == "dash" || name == "zsh";
}

bool is_shell_script(const fs::path& file) {
  constexpr size_t kFirstLine = 128;
  const std::string start = try_read_file(file, kFirstLine).value_or("");
  if (!start.starts_with("#!")) return false;
  std::istringstream words(start.substr(2, start.find('\n') - 2));
  return std::any_of(std::istream_iterator<std::string>(words), {}, is_shell);
}

}  // namespace

Incidentals::Incidentals(const Environment& variables) {
  for (const char* name :
       {"SLURM_JOB_ID", "SLURM_ARRAY_JOB_ID", "PBS_JOBID", "LSB_JOBID", "MASTER_ADDR", "MASTER_PORT", "HOSTNAME"}) {
    if (const std::string value = value_of(variables, name); !value.empty()) values_[name] = value;
  }
}

std::string Incidentals::masked(std::string text) const {
  constexpr size_t kUnmistakable = 5;
  for (const auto& [name, value] : values_) {
    const bool small = value.size() < kUnmistakable && value.find_first_not_of("0123456789") == std::string::npos;
    for (size_t at = 0; (at = text.find(value, at)) != std::string::npos; ++at) {
      const char before = at == 0 ? ' ' : text[at - 1];
      const char after = text[at + value.size()];
      const bool numeric = std::isdigit(static_cast<unsigned char>(value.front())) != 0;
      const auto joins = [](char letter) { return std::isalnum(static_cast<unsigned char>(letter)) != 0; };
      if (joins(after) || (numeric ? std::isdigit(static_cast<unsigned char>(before)) != 0 : joins(before))) continue;
      const bool in_name = at >= 2 && std::string_view("/-_").find(before) != std::string_view::npos &&
                           text.find('/') != std::string::npos;
      if (small && !in_name) continue;
      text.replace(at, value.size(), "{" + name + "}");
      at += name.size() + 1;  // the placeholder may spell the value
    }
  }
  return text;
}

std::string Incidentals::translated(const std::string& path, const Incidentals& earlier) const {
  std::string text = earlier.masked(path);
  for (const auto& [name, value] : earlier.values_) {
    const std::string placeholder = "{" + name + "}";
    const std::string own = value_of(values_, name, value);
    for (size_t at = 0; (at = text.find(placeholder, at)) != std::string::npos; at += own.size()) {
      text.replace(at, placeholder.size(), own);
    }
  }
  return text;
}

std::map<std::string, std::string> describe_launch(const Config& config, const JobSite& site, const Cluster& cluster) {
  const JobConfig& job = config.job;
  const RankGrid& grid = cluster.grid();
  std::vector<std::string> axes;
  for (const Axis axis : kAxes) axes.push_back(fmt::format("{} {}", name(axis), grid.size(axis)));
  std::vector<int> node_sizes(cluster.node_count());
  for (int rank = 0; rank < grid.world(); ++rank) ++node_sizes[cluster.node_index(rank)];
  if (std::ranges::count(node_sizes, node_sizes.front()) == cluster.node_count()) node_sizes.resize(1);
  std::vector<std::string> options;
  if (job.calls > 0) options.push_back(fmt::format("job.calls {}", job.calls));
  if (job.launcher != Launcher::automatic)
    options.push_back(fmt::format("job.launcher {}", kLauncherNames.at(static_cast<size_t>(job.launcher))));
  if (job.gradient_tolerance) options.push_back(fmt::format("job.gradient_tolerance {}", *job.gradient_tolerance));
  // A proof that was made before a folder was listed has kept nothing of it.
  std::set<std::string> listed;
  for (const ListedFolder& folder : config.cache.folders) listed.insert(folder.variable);
  if (!listed.empty()) options.push_back(fmt::format("cache.folders {}", fmt::join(listed, " ")));
  return {{"folder", site.folder},
          {"options", options.empty() ? "none" : fmt::to_string(fmt::join(options, ", "))},
          {"program", find_program(job.command.front(), site).value_or("")},
          {"layout", fmt::format("{}, {}", fmt::join(axes, " x "), counted(grid.stage_count(), "stage"))},
          {"ranks on a node", fmt::to_string(fmt::join(node_sizes, ", "))},
          {"job.steps", std::to_string(job.steps)}};
}

std::string manifest_key(const std::vector<std::string>& command, const std::map<std::string, std::string>& launch) {
  std::string key = "manifest";
  for (const auto& [name, value] : launch) key += '\0' + value;
  for (const std::string& word : command) key += '\0' + word;
  return "manifest " + digest_of(key).hex();
}

std::map<std::string, std::string> digest_variables(const Environment& variables, const std::set<std::string>& names,
                                                    bool all, const Incidentals& incidentals) {
  std::map<std::string, std::string> digests;
  for (const std::string& name : names) digests[name] = kUnset;
  for (const auto& [name, value] : variables) {
    if (is_incidental(name, value)) continue;
    if (names.contains(name) || is_always_kept(name, all)) digests[name] = digest_of(incidentals.masked(value)).hex();
  }
  return digests;
}

std::vector<std::string> changed_variables(const Manifest& before, const Manifest& now) {
  std::set<std::string> changed;
  for (const auto& [one, other] : {std::pair(&before, &now), std::pair(&now, &before)}) {
    for (const auto& [name, digest] : one->variables) {
      const auto found = other->variables.find(name);
      const bool known = found != other->variables.end();
      if (known ? found->second != digest : digest != kUnset && is_always_kept(name, other->reads_all_variables)) {
        changed.insert(name);
      }
    }
  }
  return {changed.begin(), changed.end()};
}

Notes notes_on_command(const std::vector<std::string>& command, const JobSite& site) {
  Notes notes;
  // A script can stand behind other programs, as in "numactl -l ./run.sh".
  for (const std::string& word : command) {
    const fs::path file = find_program(word, site).value_or(site.folder / word);
    std::error_code error;
    if (fs::is_regular_file(file, error) && (word.ends_with(".sh") || is_shell_script(file)))
      note_shell_script(file, site, notes);
  }
  if (const auto program = find_program(command.front(), site))
    notes.inputs.insert("content " + program->lexically_normal().string());
  const auto shell = std::ranges::find_if(command, is_shell);
  if (shell == command.end()) return notes;
  const auto script =
      std::find_if(shell + 1, command.end(), [](const std::string& word) { return !word.starts_with('-'); });
  if (script == command.end()) return notes;
  note_shell_script(site.folder / *script, site, notes);
  note_shell_text(*script, site, notes);  // it may be the text that follows -c
  return notes;
}

}  // namespace preheat

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "commands.hpp"
#include "preheat/config/error.hpp"
#include "preheat/files/files.hpp"
#include "preheat/manifest/explanation.hpp"
#include "preheat/report/markup.hpp"
#include "preheat/report/names.hpp"
#include "preheat/report/run_folder.hpp"

namespace preheat {
namespace {

Manifest manifest_of(const RunFolder& folder) {
  if (!fs::exists(folder.manifest())) {
    throw UsageError(fmt::format(
        "{} has no manifest.json: it is not the folder of a run that reached the compile phase", folder.root.string()));
  }
  try {
    return parse_manifest(read_file(folder.manifest()));
  } catch (const std::exception& error) {
    throw UsageError(fmt::format("{} cannot be used: {}", folder.manifest().string(), error.what()));
  }
}

void print_text(const std::vector<Difference>& differences) {
  constexpr int kMostOfAKind = 12;
  std::map<std::string, int> counts;
  for (const Difference& difference : differences) {
    if (++counts[difference.kind] <= kMostOfAKind) fmt::print("{}\n", printable(difference.text));
  }
  for (const auto& [kind, count] : counts) {
    if (count > kMostOfAKind) fmt::print("... and {} more {}s, with --json\n", count - kMostOfAKind, kind);
  }
  if (differences.empty()) fmt::print("nothing that the job depends on differs, and no graph missed\n");
}

void print_json(const std::vector<Difference>& differences) {
  nlohmann::json list = nlohmann::json::array();
  for (const Difference& difference : differences)
    list.push_back({{"kind", difference.kind}, {"text", difference.text}});
  fmt::print("{}\n", dump_json({{"differences", list}}, 2));
}

}  // namespace

void add_explain_command(CLI::App& app, int& exit_code) {
  struct Options {
    std::string first;
    std::string second;
    bool json = false;
  };
  const auto options = std::make_shared<Options>();
  CLI::App* command = app.add_subcommand("explain", "Say why one run missed the other's cache");
  command->add_option("RUN_A", options->first, "The earlier run's folder")->required();
  command->add_option("RUN_B", options->second, "The folder of the run that missed")->required();
  command->add_flag("--json", options->json, "Print JSON");
  command->footer("Example:\n  preheat explain run-monday run-tuesday");
  command->callback([options, &exit_code] {
    const Manifest first = manifest_of({options->first});
    const std::vector<Difference> differences = find_differences(first, manifest_of({options->second}));
    options->json ? print_json(differences) : print_text(differences);
    exit_code = 0;
  });
}

}  // namespace preheat

#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace preheat {

/// What a rehearsal saw at one path.
struct Input {
  std::set<std::string> states;  ///< One for each way in which the nodes had it.
  std::string stamp;             ///< A file's size and times. While they hold, it need not be read again.
};

/// One part of PyTorch's key for a graph.
struct KeyPart {
  std::string hash;
  std::string text;  ///< The start of its value.
};

struct KeyedGraph {
  std::string rank;
  std::string graph;  ///< "backward graph 0/0 of forward (model.py:12)".
  std::string key;
  std::vector<std::string> groups;  ///< Names in Manifest::key_groups.
  bool missed = false;
};

/// All that a rehearsal depended on. While none of it changes, the job would compile the same graphs again.
struct Manifest {
  std::vector<std::string> command;
  std::map<std::string, std::string> launch;                  ///< The folder, the program, the layout and the steps.
  std::map<std::string, std::set<std::string>> fingerprints;  ///< The nodes' values, by tag.
  std::map<std::string, std::string> variables;               ///< A digest of each value, which may be a secret.
  bool reads_all_variables = false;
  std::map<std::string, std::string> incidentals;  ///< The launch's job id, host and port.
  std::map<std::string, Input> inputs;             ///< By input name: see inputs.hpp.
  std::vector<KeyedGraph> graphs;
  std::map<std::string, std::map<std::string, KeyPart>> key_groups;
  std::string snapshot;  ///< The store's name for the cache entries that the proof had. Empty if it was not proven.
};

std::string render_manifest(const Manifest& manifest);
/// Throws if the text is not a whole manifest of a format that this version knows.
Manifest parse_manifest(std::string_view text);

/// Adds the agent's JSON records about graph keys. A graph that missed in any pass counts as missed.
void add_key_records(Manifest& manifest, const std::set<std::string>& records);

}  // namespace preheat

#pragma once

#include <set>
#include <string>
#include <vector>

#include "preheat/cache/drafts.hpp"
#include "preheat/cache/entry.hpp"
#include "preheat/cache/survey.hpp"

namespace preheat {

/// Whether this node's config has a place for the entry, as one entry.
bool has_place_for(const LocalCache& cache, const Entry& entry);

/// Writes the entries that arrive at a node into drafts and checks them. The cache changes only in commit().
class Installer : public EntrySink {
 public:
  explicit Installer(const LocalCache& cache);

  void begin(const Entry& entry) override;
  void write(std::string_view bytes) override;
  void end(bool whole) override;

  /// Puts the entries into the cache, over those that `survey` found under their names, and returns those that went in.
  std::vector<Entry> commit(const Survey& survey);

 private:
  void open_next_files();
  bool make_parents(const std::string& path);

  const LocalCache& cache_;
  unsigned mode_;
  Drafts drafts_;
  std::set<std::string, std::less<>> folders_;
  std::vector<Entry> ready_;

  Entry entry_;
  std::string place_;  ///< Empty while an entry is passed over.
  ContentCheck check_;
  size_t next_file_ = 0;
  Descriptor file_;
  uint64_t left_ = 0;  ///< Of `file_`.
};

}  // namespace preheat

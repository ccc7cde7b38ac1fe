#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "preheat/cache/delivery.hpp"
#include "preheat/cache/entry_reader.hpp"
#include "preheat/cache/survey.hpp"

namespace preheat {

/// One build of an entry, in few enough bytes to tell every node about.
struct Build {
  Digest name;
  Digest content;
  uint64_t size = 0;
  bool rewritable = false;
  int64_t modified = 0;  ///< 0 if nothing vouches for it, so that it supersedes nothing.

  /// Any build of an entry will do, unless its tool rewrites it: then the newest is the one to have.
  bool supersedes(const Digest& other_content, int64_t other_modified) const {
    return rewritable && content != other_content && modified > other_modified;
  }
};

/// All the usable entries on a group of nodes, each with the build to spread and a node that has it.
class Census {
 public:
  /// Collective. The survey must outlive the census.
  Census(const Communicator& group, const Survey& survey);

  /// These two are the same on every node, and go together by index.
  const std::vector<Build>& builds() const { return builds_; }
  const std::vector<Offer>& offers() const { return offers_; }

  /// Whether this node has no build of the entry, or an outdated one.
  bool lacks(const Build& build) const;
  /// Reads one of this node's offers. Returns false if it has changed since the survey.
  bool send(size_t index, EntrySink& sink);

 private:
  bool is_news(const Build& build) const;
  void take_in(const std::string& announcement, int sender);

  std::map<Digest, const LocalEntry*> own_;
  std::map<Digest, size_t> indices_;
  std::vector<Build> builds_;
  std::vector<Offer> offers_;
  EntryReader reader_;
};

}  // namespace preheat

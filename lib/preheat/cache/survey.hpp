#pragma once

#include <map>
#include <string>

#include "preheat/cache/entry.hpp"
#include "preheat/cache/local_cache.hpp"

namespace preheat {

enum class Standing {
  vouched,     ///< It is as the ledger has it.
  unvouched,   ///< It looks whole, but was written or rewritten by a job that Preheat did not stage.
  unfinished,  ///< It may still be being written.
  damaged,     ///< It is cut short, or it has changed although its tool never rewrites it.
};

struct LocalEntry {
  Entry entry;
  Standing standing = Standing::unvouched;
  const ToolCache* tool = nullptr;

  bool usable() const { return standing == Standing::vouched || standing == Standing::unvouched; }
  bool rewritable() const { return tool->rewrites(entry.path()); }
  std::string place() const;
};

/// What a node's cache holds, by name. It must not outlive the LocalCache.
using Survey = std::map<std::string, LocalEntry>;

enum class Scrutiny {
  changes,     ///< Believe the ledger about an entry whose sizes and times it has.
  every_byte,  ///< Read everything.
};

/// Changes no entry.
Survey survey_cache(const LocalCache& cache, Scrutiny scrutiny);

/// Takes the damaged entries out of the cache, each in one step, so that they are built again and not loaded.
void remove_damaged(const LocalCache& cache, const Survey& survey);

}  // namespace preheat

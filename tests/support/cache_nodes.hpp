#pragma once

#include <gmock/gmock.h>

#include "preheat/cache/staged_cache.hpp"
#include "preheat/cluster/cluster.hpp"
#include "preheat/config/config.hpp"
#include "support/cache_files.hpp"
#include "support/scratch_folder.hpp"

namespace preheat {

/// Makes each rank a node, with a cache of its own and a store that all share.
class CacheNodes : public testing::Test {
 protected:
  CacheNodes() {
    config_.cache = {.local = root_, .store = store_, .folders = {{"TOOL"}}};
    cache().prepare();
  }
  ~CacheNodes() override { world_.barrier(); }  // rank 0's folder holds the store

  LocalCache cache() const { return LocalCache(config_.cache); }

  /// Adds files as a rehearsal does.
  void compile(const Files& files) const {
    StagedCache view(cache());
    write_files(view.folders().front().staged.parent_path(), files);
    view.install();
  }

  /// Changes a file in a rehearsal, at a time later than that of any other node's copy.
  void rewrite(const std::string& name, const std::string& content) const {
    StagedCache view(cache());
    const fs::path file = view.folders().front().staged.parent_path() / name;
    replace_file(file, content);
    fs::last_write_time(file, fs::last_write_time(file) + std::chrono::hours(1));
    view.install();
  }

  const Communicator world_ = Communicator::world();
  const int rank_ = world_.rank();
  const int last_ = world_.size() - 1;
  const Cluster cluster_{world_, RankGrid({}, world_.size()), "n" + std::to_string(rank_)};
  ScratchFolder scratch_;
  const fs::path root_ = scratch_.path() / "local";
  const fs::path store_ = world_.broadcast((scratch_.path() / "store").string(), 0);
  Config config_;
};

}  // namespace preheat

#include <gmock/gmock.h>

#include "preheat/manifest/explanation.hpp"
#include "preheat/manifest/identity.hpp"
#include "support/scratch_folder.hpp"

namespace preheat {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::IsSupersetOf;

Notes notes_of(std::string text) {
  std::ranges::replace(text, ';', '\0');
  return read_notes(text, {"/cache"});
}

std::vector<std::string> explained(const Manifest& first, const Manifest& second) {
  std::vector<std::string> lines;
  for (const Difference& difference : find_differences(first, second)) lines.push_back(difference.text);
  return lines;
}

TEST(Notes, WhatTheJobMakesItselfIsNoInput) {
  EXPECT_THAT(notes_of("W/j/out;R/j/out;S/j/logs;M/j/logs;R/cache/x;R/proc/1/stat;R/j/cut-sho").inputs, IsEmpty());
  EXPECT_THAT(
      notes_of("R/j/./state;W/j/state;S/j/log;W/j/log;S/j/weights;L/j/data;R/cached;").inputs,
      ElementsAre("content /cached", "content /j/state", "content /j/weights", "listing /j/data", "presence /j/log"));
}

TEST(Incidentals, MaskJobIdsButNotSizes) {
  const Incidentals small(Environment{{"SLURM_JOB_ID", "4"}});
  EXPECT_EQ(small.masked("logs/4/run_4.txt"), "logs/{SLURM_JOB_ID}/run_{SLURM_JOB_ID}.txt");
  for (const char* word : {"4", "--pp=4", "1e-4", "logs/44", "models/llama-4b"}) EXPECT_EQ(small.masked(word), word);
  const Incidentals large({{"SLURM_JOB_ID", "812345"}, {"MASTER_ADDR", "n1"}, {"MASTER_PORT", "29511"}});
  EXPECT_EQ(large.masked("812345"), "{SLURM_JOB_ID}");
  EXPECT_EQ(large.masked("tcp://n1:29511"), "tcp://{MASTER_ADDR}:{MASTER_PORT}");
}

TEST(Incidentals, MaskAValueThatSpellsItsOwnName) {
  EXPECT_EQ(Incidentals(Environment{{"MASTER_ADDR", "MASTER_ADDR"}}).masked("MASTER_ADDR:1"), "{MASTER_ADDR}:1");
}

TEST(Variables, AJobThatReadsThemAllStillIgnoresItsSession) {
  const auto manifest = [](const Environment& variables) {
    return Manifest{.variables = digest_variables(variables, {"SLURM_ARRAY_TASK_ID"}, true, Incidentals(variables)),
                    .reads_all_variables = true};
  };
  const Manifest first =
      manifest({{"SLURM_JOB_ID", "70001"}, {"SSH_TTY", "a"}, {"OUT", "runs/70001"}, {"DB_HOST", "a"}});
  EXPECT_THAT(changed_variables(first, manifest({{"SLURM_JOB_ID", "70002"}, {"OUT", "runs/70002"}})), IsEmpty());
  EXPECT_THAT(changed_variables(first, manifest({{"SLURM_ARRAY_TASK_ID", "2"}, {"NEW", ""}})),
              ElementsAre("NEW", "OUT", "SLURM_ARRAY_TASK_ID"));
}

TEST(Variables, ASwitchIsNoHost) {
  const auto manifest = [](const Environment& variables) {
    return Manifest{.variables =
                        digest_variables(variables, {"OFFLOAD_TO_HOST", "DB_HOST"}, false, Incidentals(variables))};
  };
  EXPECT_THAT(changed_variables(manifest({}), manifest({{"OFFLOAD_TO_HOST", "1"}, {"DB_HOST", "n7"}})),
              ElementsAre("OFFLOAD_TO_HOST"));
}

TEST(ShellWrappers, AreFoundBehindOtherWords) {
  const ScratchFolder folder;
  folder.write("launch", "#!/usr/bin/env bash\npython train.py $WIDTH");
  for (const auto& command :
       {std::vector<std::string>{"numactl", "-l", "./launch"}, {"bash", "-euo", "pipefail", "launch"}}) {
    EXPECT_THAT(notes_on_command(command, {folder.path(), {}}).variables, ElementsAre("WIDTH"));
  }
}

TEST(ShellWrappers, DependOnWhatTheySourceAndName) {
  const ScratchFolder folder;
  const fs::path script = folder.write("run.sh", ". \"settings.env\"\npython train.py --width ${WIDTH:-8}");
  const fs::path sourced = folder.write("settings.env", "depth=$DEPTH\nsource run.sh");
  const Notes notes = notes_on_command({"bash", "-e", "run.sh"}, {folder.path(), {}});
  EXPECT_THAT(notes.inputs, IsSupersetOf({"content " + script.string(), "content " + sourced.string()}));
  EXPECT_THAT(notes.variables, ElementsAre("DEPTH", "WIDTH"));
}

TEST(Explanation, NamesEachKindOfDifference) {
  const Manifest first{.command = {"python", "train.py", "--width", "64"},
                       .launch = {{"layout", "pp 2"}},
                       .fingerprints = {{"torch", {"2.10.0"}}, {"cpu", {"avx2"}}},
                       .variables = {{"CXX", "a"}},
                       .inputs = {{"packages /site", {{"a-1.dist-info b-1.dist-info"}}}}};
  EXPECT_THAT(explained(first, parse_manifest(render_manifest(first))), IsEmpty());
  const Manifest second{.command = {"python", "train.py", "--width", "96"},
                        .launch = {{"layout", "pp 4"}},
                        .fingerprints = {{"torch", {"2.14.1"}}, {"cpu", {"avx2"}}},
                        .inputs = {{"packages /site", {{"a-1.dist-info b-2.dist-info"}}}}};
  EXPECT_THAT(explained(first, second), ElementsAre("fingerprint field torch: 2.10.0 -> 2.14.1", "layout: pp 2 -> pp 4",
                                                    "argument after --width: 64 -> 96", "variable CXX changed",
                                                    "packages in /site changed: -b-1 +b-2"));
}

TEST(Explanation, NamesThePartOfAGraphsKey) {
  const Manifest first{.graphs = {{"0", "graph 0/0 of f (a.py:1)", "k1", {"g1"}}},
                       .key_groups = {{"g1", {{"num_threads", {"h1", "1"}}, {"gm", {"same", ""}}}}}};
  Manifest second{.graphs = {{"0", "graph 0/0 of f (a.py:7)", "k2", {"g2"}, true}},
                  .key_groups = {{"g2", {{"num_threads", {"h2", "8"}}, {"gm", {"same", ""}}}}}};
  EXPECT_THAT(explained(first, second),
              ElementsAre("rank 0 missed graph 0/0 of f (a.py:7): its key differs in num_threads (1 -> 8)"));
  second.graphs[0].key = "k1";
  EXPECT_THAT(explained(first, second), ElementsAre(testing::HasSubstr("its key is the same")));
}

}  // namespace
}  // namespace preheat

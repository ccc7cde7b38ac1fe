#include <CLI/CLI.hpp>

#include "preheat/files/installation.hpp"

int main(int argc, char** argv) {
  CLI::App app("Checks a cluster and compiles a PyTorch job's graphs before the job starts.", "preheat");
  app.set_version_flag("--version", std::string(preheat::version()));
  CLI11_PARSE(app, argc, argv);
}

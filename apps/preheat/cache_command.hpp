#pragma once

#include <CLI/CLI.hpp>

namespace preheat {

/// Adds `cache list`, `cache verify` and `cache trim`, whose callbacks do the work and set `exit_code`.
void add_cache_command(CLI::App& app, int& exit_code);

}  // namespace preheat

#pragma once

#include <CLI/CLI.hpp>

namespace preheat {

// Each adds subcommands whose callbacks do the work and set `exit_code`.
void add_explain_command(CLI::App& app, int& exit_code);
void add_plan_command(CLI::App& app, const std::vector<std::string>& job, int& exit_code);
void add_report_command(CLI::App& app, int& exit_code);

}  // namespace preheat

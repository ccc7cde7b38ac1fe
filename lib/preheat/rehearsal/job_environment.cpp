#include "preheat/rehearsal/job_environment.hpp"

#include <fmt/format.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "preheat/files/installation.hpp"
#include "preheat/health/resources.hpp"
#include "preheat/process/cpus.hpp"

namespace preheat {
namespace {

/// A child that found these would try to join Preheat's own MPI job, and hang it.
constexpr std::array<std::string_view, 5> kLauncherPrefixes = {"OMPI_", "PMIX_", "PMI_", "PRTE_", "ORTE_"};

constexpr std::array<std::string_view, 9> kNodeVariables = {
    "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "HOSTNAME",     "ROCR_VISIBLE_DEVICES", "SLURMD_NODENAME",
    "SLURM_LOCALID",        "SLURM_NODEID",       "SLURM_PROCID", "SLURM_STEP_GPUS"};

bool changes_keys(std::string_view name) {
  return name == "CXX" || name == "MKL_NUM_THREADS" || name == "ATEN_CPU_CAPABILITY" ||
         name.starts_with("TORCHINDUCTOR_") || name.starts_with("TRITON_");
}

bool is_shell_name(std::string_view name) {
  return std::ranges::all_of(name, [](unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; });
}

/// torchrun gives one thread to each of several processes, and leaves a lone one all the cores.
int64_t default_threads(const Cluster& cluster) {
  return cluster.world().all_reduce(cluster.node().size() > 1 ? 1 : count_cores(unbound_cpus()), Reduction::min);
}

/// Bound but not listening: the kernel gives the port to nobody else, and PyTorch's store can still take it.
Descriptor reserve_port(int& port) {
  Descriptor socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int on = 1;
  sockaddr_in address{.sin_family = AF_INET};
  socklen_t size = sizeof address;
  if (::bind(socket.get(), reinterpret_cast<sockaddr*>(&address), size) != 0 ||
      ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
      ::getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &size) != 0) {
    throw_errno("reserve", "a TCP port");
  }
  port = ntohs(address.sin_port);
  return socket;
}

}  // namespace

Environment shared_variables(const Cluster& cluster, const JobSite& site, const LocalCache& cache) {
  Environment shared = cache.variables();
  for (const auto& [name, value] : site.variables) {
    if (changes_keys(name) && is_shell_name(name)) shared.emplace(name, value);
  }
  shared["OMP_NUM_THREADS"] = value_of(site.variables, "OMP_NUM_THREADS", std::to_string(default_threads(cluster)));
  const std::string seed = value_of(site.variables, "PYTHONHASHSEED", "random");
  shared["PYTHONHASHSEED"] = seed == "random" ? "0" : seed;
  return shared;
}

fs::path agent_folder() { return installed_path("share/preheat/agent"); }

std::string render_env_script(const Environment& shared, const RunFolder& folder) {
  std::string text = "# Source this before starting the job. The compilers' cache keys depend on all of it.\n";
  for (const auto& [name, value] : shared) text += fmt::format("export {}={}\n", name, shell_quote(value));
  return text + fmt::format(R"(
# With PREHEAT_WATCH=1 set before this, whatever the job still compiles is logged, and `preheat report` lists it.
if [ "${{PREHEAT_WATCH:-0}}" != 0 ]; then
    export PREHEAT_WATCH_FOLDER={}
    export PYTHONPATH={}"${{PYTHONPATH:+:$PYTHONPATH}}"
else
    unset PREHEAT_WATCH_FOLDER
fi
)",
                            shell_quote(fs::absolute(folder.watch())), shell_quote(agent_folder()));
}

Environment portable_variables(const JobSite& site) {
  Environment variables = site.variables;
  std::erase_if(variables, [](const auto& variable) {
    const std::string_view name = variable.first;
    return std::ranges::count(kNodeVariables, name) > 0 ||
           std::ranges::any_of(kLauncherPrefixes, [&](std::string_view prefix) { return name.starts_with(prefix); });
  });
  return variables;
}

Environment node_variables(const Cluster& cluster, const JobSite& site) {
  Environment variables = portable_variables(site);
  const Environment own = current_environment();
  for (const std::string_view view : kNodeVariables) {
    const std::string name(view);
    if (own.contains(name)) {
      variables[name] = own.at(name);
    } else if (site.variables.contains(name)) {
      variables[name] = name == "HOSTNAME" ? cluster.host() : site.variables.at(name);
    }
  }
  variables["PWD"] = site.folder;
  return variables;
}

Environment launcher_variables(const Cluster& cluster, const JobSite& site, Launcher launcher) {
  const auto is = [&](Launcher wanted, const char* sign) {
    return launcher == wanted || (launcher == Launcher::automatic && site.variables.contains(sign));
  };
  const std::string rank = std::to_string(cluster.rank());
  const std::string size = std::to_string(cluster.world().size());
  const std::string local_rank = std::to_string(cluster.node().rank());
  const std::string local_size = std::to_string(cluster.node().size());
  Environment variables;
  if (is(Launcher::mpirun, "OMPI_COMM_WORLD_SIZE")) {
    variables.insert({{"OMPI_COMM_WORLD_RANK", rank},
                      {"OMPI_COMM_WORLD_SIZE", size},
                      {"OMPI_COMM_WORLD_LOCAL_RANK", local_rank},
                      {"OMPI_COMM_WORLD_NODE_RANK", local_rank},
                      {"OMPI_COMM_WORLD_LOCAL_SIZE", local_size}});
  }
  // Under mpirun, Slurm's own values count mpirun's daemons.
  if (is(Launcher::srun, "SLURM_JOB_ID")) {
    variables.insert({{"SLURM_PROCID", rank},
                      {"SLURM_NTASKS", size},
                      {"SLURM_NPROCS", size},
                      {"SLURM_STEP_NUM_TASKS", size},
                      {"SLURM_LOCALID", local_rank},
                      {"SLURM_NODEID", std::to_string(cluster.node_index(cluster.rank()))},
                      {"SLURM_NNODES", std::to_string(cluster.node_count())}});
  }
  return variables;
}

void silence_trackers(Environment& variables, const fs::path& scratch) {
  const Environment switches = {{"WANDB_MODE", "disabled"},
                                {"SWANLAB_MODE", "disabled"},
                                {"NEPTUNE_MODE", "debug"},
                                {"COMET_START_ONLINE", "0"},
                                {"COMET_OFFLINE_DIRECTORY", scratch / "comet"},
                                {"CLEARML_OFFLINE_MODE", "1"},
                                {"CLEARML_CACHE_DIR", scratch / "clearml"},
                                {"MLFLOW_TRACKING_URI", "sqlite:///" + (scratch / "mlflow.db").string()}};
  for (const auto& [name, value] : switches) variables[name] = value;
  for (const char* on_the_server : {"MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"}) variables.erase(on_the_server);
}

void bound_compile_workers(Environment& variables, const Cluster& cluster, int64_t bytes_each) {
  constexpr int64_t kInductorsMost = 32;
  const int64_t fitting = std::max<int64_t>(1, available_memory() / bytes_each / cluster.node().size());
  if (fitting < std::min<int64_t>(kInductorsMost, std::ssize(unbound_cpus()))) {
    variables.emplace("TORCHINDUCTOR_COMPILE_THREADS", std::to_string(fitting));
  }
}

Rendezvous::Rendezvous(const Cluster& cluster) {
  const Communicator& world = cluster.world();
  int port = 0;
  if (world.rank() == 0) reservation_ = reserve_port(port);
  const std::string rank = std::to_string(world.rank());
  const std::string size = std::to_string(world.size());
  variables_ = {{"MASTER_ADDR", world.broadcast(cluster.node_count() == 1 ? "127.0.0.1" : full_host_name(), 0)},
                {"MASTER_PORT", world.broadcast(std::to_string(port), 0)},
                {"RANK", rank},
                {"ROLE_RANK", rank},
                {"ROLE_NAME", "default"},
                {"WORLD_SIZE", size},
                {"ROLE_WORLD_SIZE", size},
                {"LOCAL_RANK", std::to_string(cluster.node().rank())},
                {"LOCAL_WORLD_SIZE", std::to_string(cluster.node().size())},
                {"GROUP_RANK", std::to_string(cluster.node_index(world.rank()))},
                {"GROUP_WORLD_SIZE", std::to_string(cluster.node_count())},
                {"TORCHELASTIC_RESTART_COUNT", "0"},
                {"TORCHELASTIC_MAX_RESTARTS", "0"},
                {"TORCHELASTIC_RUN_ID", "none"},
                {"TORCHELASTIC_USE_AGENT_STORE", "False"},
                {"PYTHONUNBUFFERED", "1"}};
}

}  // namespace preheat

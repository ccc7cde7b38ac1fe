#include "preheat/health/compute.hpp"

#include <fmt/format.h>

#include <bit>
#include <ctime>
#include <limits>
#include <random>
#include <thread>

#include "preheat/health/majority.hpp"
#include "preheat/health/units.hpp"

namespace preheat {
namespace {

constexpr size_t kSide = 128;
constexpr int kFirstRuns = 3;
// A rank that seems slow gets this long to show one good run, since a core can be slow for a moment.
constexpr Seconds kSecondChance{1};

using Matrix = std::vector<float>;

Matrix seeded_matrix(uint32_t seed) {
  std::mt19937 bits(seed);
  Matrix matrix(kSide * kSide);
  for (float& value : matrix) value = static_cast<float>(bits() >> 8) / (1 << 23) - 1;
  return matrix;
}

Matrix multiply(const Matrix& left, const Matrix& right) {
  Matrix product(kSide * kSide);
  for (size_t row = 0; row < kSide; ++row) {
    for (size_t k = 0; k < kSide; ++k) {
      const float factor = left[row * kSide + k];
      for (size_t column = 0; column < kSide; ++column) {
        product[row * kSide + column] += factor * right[k * kSide + column];
      }
    }
  }
  return product;
}

int64_t checksum(const Matrix& matrix) {
  uint64_t sum = 0;
  for (const float value : matrix) sum = (sum ^ std::bit_cast<uint32_t>(value)) * 0x100000001b3;
  return static_cast<int64_t>(sum);
}

/// Time on a core, which other work on the machine does not add to.
int64_t thread_nanoseconds() {
  timespec time{};
  ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

class Computation {
 public:
  explicit Computation(Device& device) : device_(device) {}

  void run() {
    const Matrix left = through_device(left_);
    const int64_t start = thread_nanoseconds();
    const Matrix product = multiply(left, right_);
    fastest_ = std::min(fastest_, thread_nanoseconds() - start);
    results_.push_back(checksum(through_device(product)));
  }

  int64_t result() const { return results_.front(); }
  bool repeatable() const { return std::ranges::count(results_, result()) == std::ssize(results_); }
  double seconds() const { return static_cast<double>(fastest_) / 1e9; }
  int64_t nanoseconds() const { return fastest_; }

 private:
  Matrix through_device(Matrix matrix) {
    const size_t bytes = matrix.size() * sizeof(float);
    const auto memory = device_.allocate(bytes);
    device_.copy(memory.get(), matrix.data(), bytes);
    std::ranges::fill(matrix, 0.0F);
    device_.copy(matrix.data(), memory.get(), bytes);
    return matrix;
  }

  Device& device_;
  Matrix left_ = seeded_matrix(1);
  Matrix right_ = seeded_matrix(2);
  std::vector<int64_t> results_;
  int64_t fastest_ = std::numeric_limits<int64_t>::max();
};

double median_seconds(std::vector<int64_t> nanoseconds) {
  std::ranges::sort(nanoseconds);
  return static_cast<double>(nanoseconds[(nanoseconds.size() - 1) / 2]) / 1e9;
}

}  // namespace

void check_compute(const PhaseContext& context) {
  const Communicator& world = context.cluster.world();
  Journal& journal = context.journal;
  journal.progress("computing");
  Computation computation(context.device);
  for (int run = 0; run < kFirstRuns; ++run) computation.run();
  const Majority majority = find_majority(value_of_each(world, computation.result()));
  const double usual = median_seconds(value_of_each(world, computation.nanoseconds()));

  // Some kernels count a thread's time in whole ticks, so that a short run seems to take none.
  const auto slow = [&] { return usual > 0 && computation.seconds() > usual * context.config.health.slow_factor; };
  for (const Deadline chance = Deadline::after(kSecondChance); slow() && !chance.passed();) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    computation.run();
  }

  if (!computation.repeatable()) {
    journal.fail("compute", "the same matrix product gave different results when repeated");
  } else if (majority.tied) {
    journal.fail("compute", "the ranks' results of one matrix product differ, and none has a majority; add a node",
                 Fault::consequence);
  } else if (computation.result() != majority.value) {
    journal.fail("compute", fmt::format("a matrix product's result differs from the one that {} of {} ranks agree on",
                                        majority.count, world.size()));
  } else if (slow()) {
    journal.fail("compute", fmt::format("a matrix product takes {}, against {} on most ranks",
                                        show_time(computation.seconds()), show_time(usual)));
  } else {
    journal.pass("compute", fmt::format("one result everywhere, in {}", show_time(usual)));
  }
}

}  // namespace preheat

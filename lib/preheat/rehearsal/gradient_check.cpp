#include "preheat/rehearsal/gradient_check.hpp"

#include <fmt/format.h>

#include <limits>

#include "preheat/report/folding.hpp"

namespace preheat {

void check_gradients_are_finite(const Communicator& world, const Account& account, const std::string& how,
                                Journal& journal) {
  const int64_t own = account.non_finite ? account.non_finite->step : std::numeric_limits<int64_t>::max();
  const int64_t first = world.all_reduce(own, Reduction::min);
  if (!account.non_finite) return;
  const std::string_view advice = how == "eager" ? "check its data, learning rate and precision"
                                                 : "look for the compiled function that makes it so";
  journal.fail("gradients",
               fmt::format("the gradient of {} is not finite at step {} of the {} job; {}",
                           account.non_finite->parameter, own, how, advice),
               own == first ? Fault::own : Fault::consequence);
}

void check_gradients_agree(const Communicator& world, const Account& account, std::optional<double> tolerance,
                           Journal& journal) {
  constexpr double kRounding = 0.05;  // generous enough for bfloat16
  check_gradients_are_finite(world, account, "compiled", journal);
  if (tolerance && !world.any(account.largest_difference || account.non_finite)) {
    return journal.fail(
        "gradients",
        "job.gradient_tolerance is set, but no rank had a gradient to compare; raise job.steps, or unset it");
  }
  if (account.non_finite) return;
  if (!account.largest_difference) return journal.skip("gradients", "this rank has none to compare");
  const auto& [step, parameter, difference] = *account.largest_difference;
  if (difference == 0) {
    return journal.pass("gradients", "the same as in the eager pass, in " + counted(account.steps_compared, "step"));
  }
  const std::string found =
      fmt::format("the compiled gradient of {} differs from the eager one by {:.2g} of its norm at step {}", parameter,
                  difference, step);
  if (tolerance && difference > *tolerance) {
    journal.fail("gradients",
                 fmt::format("{}, and job.gradient_tolerance is {:g}; dropout differs by design, so turn it "
                             "off or raise the tolerance if the job has it",
                             found, *tolerance));
  } else if (!tolerance && difference > kRounding) {
    journal.warn("gradients", found + "; dropout differs by design; set job.gradient_tolerance to make this a failure");
  } else {
    journal.pass("gradients", fmt::format("{}, the most in {}", found, counted(account.steps_compared, "step")));
  }
}

}  // namespace preheat

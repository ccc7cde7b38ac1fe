#pragma once

#include <optional>
#include <string>

#include "preheat/rehearsal/account.hpp"
#include "preheat/report/journal.hpp"

namespace preheat {

/// Fails the `gradients` check if the account has a value that is not finite. `how` is "eager" or "compiled".
void check_gradients_are_finite(const Account& account, const std::string& how, Journal& journal);

/// Gives the `gradients` check from the account of the pass that compared them with the eager pass's. Without a
/// tolerance no finite difference fails.
void check_gradients_agree(const Account& account, std::optional<double> tolerance, Journal& journal);

}  // namespace preheat

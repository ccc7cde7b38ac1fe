#pragma once

#include <optional>
#include <string>

#include "preheat/cluster/communicator.hpp"
#include "preheat/rehearsal/account.hpp"
#include "preheat/report/journal.hpp"

namespace preheat {

/// Collective. Fails the `gradients` check if the account has a value that is not finite. Such values spread, so only
/// the ranks that had one first are at fault. `how` is "eager" or "compiled".
void check_gradients_are_finite(const Communicator& world, const Account& account, const std::string& how,
                                Journal& journal);

/// Collective. Gives the `gradients` check from the account of the pass that compared them with the eager pass's.
/// Without a tolerance no finite difference fails.
void check_gradients_agree(const Communicator& world, const Account& account, std::optional<double> tolerance,
                           Journal& journal);

}  // namespace preheat

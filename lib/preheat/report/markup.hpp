#pragma once

#include <string>

namespace preheat {

/// Text that is safe in an element or a quoted attribute of XML or HTML. What XML cannot hold at all becomes a
/// replacement character.
std::string escaped(const std::string& raw);

}  // namespace preheat

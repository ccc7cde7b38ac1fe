#pragma once

#include <string>
#include <string_view>

namespace preheat {

/// Text that is safe in an element or a quoted attribute of XML or HTML. What XML cannot hold at all becomes a
/// replacement character.
std::string escaped(const std::string& raw);

/// Text that cannot steer a terminal: each control character that is not in `kept` becomes a question mark.
std::string printable(std::string_view raw, std::string_view kept = "\t");

}  // namespace preheat

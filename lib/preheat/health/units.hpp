#pragma once

#include <string>

namespace preheat {

/// Such as "1.5 GiB".
std::string show_size(double bytes);
/// Such as "12.5 GB/s": powers of 1000, as nccl-tests and network vendors count.
std::string show_rate(double bytes_per_second);
/// Such as "35 us".
std::string show_time(double seconds);

}  // namespace preheat

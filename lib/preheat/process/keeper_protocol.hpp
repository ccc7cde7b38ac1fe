#pragma once

/// What a Child and the preheat-keeper program agree on.
namespace preheat::keeper {

/// The keeper's descriptors, after the three that it hands on to the command.
inline constexpr int kLifeline = 3;  ///< A pipe that closes when the rank is gone or wants the command gone.
inline constexpr int kOrders = 4;    ///< A file of items, each one of the letters below, then text, then a NUL.

inline constexpr char kSandbox = 'S';   ///< The id of a process whose namespaces to join.
inline constexpr char kFolder = 'F';    ///< Where to run.
inline constexpr char kCpu = 'C';       ///< One CPU that the command may use. They come in ascending order.
inline constexpr char kVariable = 'V';  ///< NAME=value.
inline constexpr char kWord = 'W';      ///< The next word of the command.

/// The exit code when the command could not be started. The reason is on standard error.
inline constexpr int kCannotStart = 127;

}  // namespace preheat::keeper

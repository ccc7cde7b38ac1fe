#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace preheat {

/// The body did something that no graph can hold, or a graph was used out of turn.
class CaptureError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Work on tensors that LibTorch's dispatcher does not see, such as a collective. `start` may touch only the tensors
/// that it is handed, which stand for `reads` and `writes`.
struct OutsideWork {
  std::vector<at::Tensor> reads;
  std::vector<at::Tensor> writes;
  std::function<void(at::TensorList reads, at::TensorList writes)> start;
};

/// A recording of device work, by the rules of a CUDA graph on every back end:
///  - Capture executes nothing: tensors and the random state stay as they were, and new tensors hold no values yet.
///  - Replay runs no host code: addresses, shapes, scalars and branches are those of the capture.
///  - Reading a value on the host during capture is an error.
///  - The caller keeps the inputs alive. A tensor that the body made and kept is written anew by each replay.
class Graph {
 public:
  Graph() = default;
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  virtual ~Graph() = default;

  /// The graph that this process is capturing, if any. Not per thread, since autograd may use its own.
  static Graph* capturing();

  /// Records `body`. A graph captures once; after an exception it can only be destroyed.
  void capture(const std::function<void()>& body);
  /// Starts the recorded work. Throws CaptureError, before any of it, if there is an obstacle().
  void replay();
  /// Why a replay would be unsafe now, as far as the back end can tell. Ranks vote on this, since one that refuses to
  /// replay leaves the others waiting in a collective.
  std::optional<std::string> obstacle() const;

  /// During capture, makes the work a part of the graph.
  virtual void enqueue(OutsideWork work) = 0;

 private:
  virtual void record(const std::function<void()>& body) = 0;
  virtual void launch() = 0;
  virtual std::optional<std::string> lost_input() const = 0;

  enum class Progress { fresh, begun, captured } progress_ = Progress::fresh;
};

/// An empty graph of the device's back end.
std::unique_ptr<Graph> make_graph(at::Device device);

}  // namespace preheat

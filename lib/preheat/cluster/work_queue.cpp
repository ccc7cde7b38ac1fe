#include "preheat/cluster/work_queue.hpp"

#include <thread>

#include "preheat/cluster/control.hpp"

namespace preheat {
namespace {

/// Rank 0 holds the queue. Another rank sends one kAsk for each free slot, and gets an item's number or, once none is
/// left, an empty answer. It sends kLeave when it has had that, and all its other answers.
class QueueEnd {
 public:
  QueueEnd(const Communicator& group, size_t count, size_t slots, Workshop& workshop)
      : channel_(group),
        workshop_(workshop),
        count_(count),
        slots_(slots),
        holds_queue_(group.rank() == 0),
        guests_(holds_queue_ ? group.size() - 1 : 0) {}

  void step() {
    running_ = workshop_.tend();
    holds_queue_ ? serve() : ask();
  }

  bool working() const { return running_ > 0; }
  bool finished() const { return !working() && left_ && guests_ == 0 && channel_.flushed(); }

 private:
  static constexpr const char* kAsk = "ask";
  static constexpr const char* kLeave = "leave";

  void start(size_t item) {
    workshop_.start(item);
    ++running_;
  }

  void serve() {
    while (running_ < slots_ && next_ < count_) start(next_++);
    for (const ControlChannel::Message& message : channel_.collect()) {
      if (message.bytes == kLeave) {
        --guests_;
      } else {
        channel_.post(message.peer, next_ < count_ ? std::to_string(next_++) : "");
      }
    }
    left_ = next_ == count_;
  }

  void ask() {
    for (const ControlChannel::Message& message : channel_.collect()) {
      --unanswered_;
      drained_ = message.bytes.empty();
      if (!drained_) start(std::stoul(message.bytes));
    }
    for (; !drained_ && running_ + unanswered_ < slots_; ++unanswered_) channel_.post(0, kAsk);
    if (drained_ && unanswered_ == 0 && !std::exchange(left_, true)) channel_.post(0, kLeave);
  }

  ControlChannel channel_;
  Workshop& workshop_;
  size_t count_;
  size_t slots_;
  bool holds_queue_;
  int guests_;
  size_t next_ = 0;
  size_t running_ = 0;
  size_t unanswered_ = 0;
  bool drained_ = false;
  bool left_ = false;
};

}  // namespace

void work_through(const Communicator& group, size_t count, size_t slots, Workshop& workshop) {
  QueueEnd end(group, count, slots, workshop);
  while (!end.finished()) {
    if (end.working()) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
      end.step();
      continue;
    }
    group.waits().until(
        [&] {
          end.step();
          return end.working() || end.finished();
        },
        "handing out work");
  }
}

}  // namespace preheat

#include "preheat/cache/relay.hpp"

#include <algorithm>
#include <cstring>

namespace preheat {
namespace {

// A frame is its own length, then pieces: each a tag, a length and that many bytes.
using Length = uint32_t;
constexpr size_t kFrameSize = 1 << 20;
constexpr size_t kPieceHeader = 1 + sizeof(Length);
constexpr int kMessageTag = 0;

void put_length(char* at, size_t length) {
  const auto value = static_cast<Length>(length);
  std::memcpy(at, &value, sizeof(value));
}

size_t length_at(const char* at) {
  Length value = 0;
  std::memcpy(&value, at, sizeof(value));
  return value;
}

}  // namespace

void Relay::carry(const std::vector<int>& route, uint64_t bytes, const std::function<void(EntrySink&)>& produce,
                  EntrySink& sink) {
  // A chain uses each link once, but takes a frame's time for each rank to fill. A binary tree is for the rest.
  const size_t fan_out = bytes / kFrameSize >= route.size() ? 1 : 2;
  const auto position = static_cast<size_t>(std::ranges::find(route, group_.rank()) - route.begin());
  next_ranks_.clear();
  for (size_t next = position * fan_out + 1; next <= (position + 1) * fan_out && next < route.size(); ++next) {
    next_ranks_.push_back(route[next]);
  }
  frame_.resize(kFrameSize);

  if (position == 0) {
    filled_ = sizeof(Length);
    produce(*this);
    add(Tag::last, {});
    hand_on();
    return;
  }
  do {
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(MPI_Irecv(frame_.data(), kFrameSize, MPI_BYTE, route[(position - 1) / fan_out], kMessageTag,
                        group_.native(), &request),
              "MPI_Irecv");
    group_.waits().wait(request, "receiving cache entries");
    filled_ = std::min(length_at(frame_.data()), kFrameSize);
    hand_on();
  } while (unpack(sink));
}

void Relay::begin(const Entry& entry) {
  ByteWriter out;
  write_entry(out, entry);
  add(Tag::description, out.bytes);
  add(Tag::begin, {});
}

void Relay::add(Tag tag, std::string_view bytes) {
  do {
    if (filled_ + kPieceHeader >= kFrameSize) {
      hand_on();
      filled_ = sizeof(Length);
    }
    const size_t count = std::min(bytes.size(), kFrameSize - filled_ - kPieceHeader);
    frame_[filled_] = static_cast<char>(tag);
    put_length(&frame_[filled_ + 1], count);
    bytes.copy(&frame_[filled_ + kPieceHeader], count);
    filled_ += kPieceHeader + count;
    bytes.remove_prefix(count);
  } while (!bytes.empty());
}

void Relay::hand_on() {
  put_length(frame_.data(), filled_);
  std::vector<MPI_Request> requests(next_ranks_.size(), MPI_REQUEST_NULL);
  for (size_t i = 0; i < requests.size(); ++i) {
    check_mpi(MPI_Isend(frame_.data(), static_cast<int>(filled_), MPI_BYTE, next_ranks_[i], kMessageTag,
                        group_.native(), &requests[i]),
              "MPI_Isend");
  }
  if (!requests.empty()) group_.waits().wait(requests, "sending cache entries");
}

bool Relay::unpack(EntrySink& sink) {
  for (size_t at = sizeof(Length); at + kPieceHeader <= filled_;) {
    const auto tag = static_cast<Tag>(frame_[at]);
    const std::string_view bytes =
        std::string_view(frame_.data(), filled_).substr(at + kPieceHeader, length_at(&frame_[at + 1]));
    at += kPieceHeader + bytes.size();
    switch (tag) {
      case Tag::description:
        description_ += bytes;
        break;
      case Tag::begin: {
        ByteReader in(description_);
        sink.begin(read_entry(in));
        description_.clear();
        break;
      }
      case Tag::content:
        sink.write(bytes);
        break;
      case Tag::whole:
      case Tag::withdrawn:
        sink.end(tag == Tag::whole);
        break;
      case Tag::last:
        return false;
    }
  }
  return true;
}

}  // namespace preheat

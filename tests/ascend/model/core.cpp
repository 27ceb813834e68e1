// A core's buffers, queues and pipes, and what the cores of a launch do to global memory.
#include <algorithm>
#include <stdexcept>
#include <utility>

#include "machine.hpp"

namespace model {
namespace {

constexpr std::array<const char*, kPipes> kPipeNames{"S", "V", "MTE2", "MTE3", "the cube"};

struct Touch {
  const std::byte* begin;
  const std::byte* end;
  int core;
  Pipe pipe;
  int64_t tick;
};

struct Launch {
  Core* running = nullptr;
  std::map<const std::byte*, Touch> writes;  // by their ends; none overlaps another
  std::vector<Touch> reads;
  std::string late_violation;
};

Launch& current() {
  static Launch launch;
  return launch;
}

void merge(Clock& into, const Clock& other) {
  for (int pipe = 0; pipe < kPipes; ++pipe) into[pipe] = std::max(into[pipe], other[pipe]);
}

[[noreturn]] void unordered(const std::string& what, int earlier, int later) {
  violate(what + " on " + kPipeNames[later] + " is not ordered after an access on " + kPipeNames[earlier] +
          (earlier == later ? ": a barrier is missing" : ": a queue or a flag is missing"));
}

void check_reads(Launch& launch) {
  std::ranges::sort(launch.reads, {}, &Touch::begin);
  const std::byte* reached = nullptr;
  for (const Touch& read : launch.reads) {
    if (reached > read.begin) counters().bytes_read_again += std::min(reached, read.end) - read.begin;
    reached = std::max(reached, read.end);
    for (auto it = launch.writes.upper_bound(read.begin); it != launch.writes.end() && it->second.begin < read.end;
         ++it) {
      require(it->second.core == read.core, "one core reads bytes that another writes");
    }
  }
}

}  // namespace

Counters& counters() {
  static Counters all;
  return all;
}

void violate(const std::string& what) { throw std::logic_error(what); }

void violate_later(const std::string& what) {
  if (current().late_violation.empty()) current().late_violation = what;
}

Core& core() {
  require(current().running != nullptr, "a kernel's call was made on the host");
  return *current().running;
}

void run_on_cores(int cores, const std::function<void()>& kernel) {
  Launch& launch = current() = {};
  ++counters().launches;
  counters().cores += cores;
  for (int index = cores - 1; index >= 0; --index) {
    Core running(index, cores);
    launch.running = &running;
    try {
      kernel();
    } catch (...) {
      launch.running = nullptr;
      throw;
    }
    launch.running = nullptr;
    if (!launch.late_violation.empty()) violate(launch.late_violation);
    running.finish();
  }
  check_reads(launch);
}

Buffer* Core::reserve(int64_t bytes) {
  claim_for(kVector);
  const int64_t blocks = (bytes + kBlockBytes - 1) / kBlockBytes;
  reserved_bytes_ += blocks * kBlockBytes;
  if (reserved_bytes_ > kUnifiedBytes - kApiScratchBytes)
    violate("the unified buffer is overfull, with " + std::to_string(reserved_bytes_) + " bytes");
  require(buffers_.size() < 64, "more than 64 buffers");
  counters().most_unified_bytes = std::max(counters().most_unified_bytes, reserved_bytes_);
  Buffer& buffer = buffers_.emplace_back();
  buffer.bytes.resize(blocks * kBlockBytes);
  buffer.blocks.resize(blocks);
  fill_with_garbage(buffer.bytes.data(), std::ssize(buffer.bytes));
  return &buffer;
}

void Core::count_queue_buffers(int position, int count) {
  require((queue_buffers_[position] += count) <= 8, "more than 8 queue buffers at one position");
}

void Core::claim_for(Pipe pipe) {
  if (pipe == kScalar) return;
  const auto kind = pipe == kCube ? kCubeCore : kVectorCore;
  require(kind_ == kEither || kind_ == kind, "one kernel uses both a cube core and a vector core");
  require(count_ <= (pipe == kCube ? kCubeCores : kVectorCores), "more blocks than cores");
  kind_ = kind;
}

void Core::issue(Pipe pipe) {
  claim_for(pipe);
  if (pipe == kScalar) known_[pipe][pipe] = issued_[pipe];  // the only pipe that keeps its own order
  pipe_ = pipe;
  ++issued_[pipe];
  counters().vector_calls += pipe == kVector ? 1 : 0;
  counters().copies += pipe == kLoad || pipe == kStore ? 1 : 0;
}

std::byte* Core::touch(const Local& place, int64_t skipped_bytes, int64_t bytes, Access access, const char* call) {
  require(place.buffer != nullptr, "a tensor has no buffer");
  Buffer& buffer = *place.buffer;
  const int64_t first = place.offset_bits / 8 + skipped_bytes;
  if (first < 0 || first + bytes > std::ssize(buffer.bytes)) violate(std::string(call) + " overruns its buffer");
  if (place.lease != buffer.lease || buffer.state == Buffer::kFree || buffer.state == Buffer::kQueued)
    violate(std::string(call) + " uses a tensor that has been queued or freed");
  Clock ended = known_[pipe_];
  merge(ended, buffer.covered[pipe_]);
  const int64_t now = issued_[pipe_];
  const auto require_ended = [&](int pipe, int64_t tick) {
    if (tick > ended[pipe] && (pipe != pipe_ || tick != now)) unordered(call, pipe, pipe_);
  };
  for (int64_t i = first / kBlockBytes; i * kBlockBytes < first + bytes; ++i) {
    Buffer::Block& block = buffer.blocks[i];
    // A read has been ordered after the write, so whatever follows that read follows the write too.
    if (access == Access::kRead || block.read == Clock{}) require_ended(block.writer, block.written);
    if (access == Access::kRead) {
      block.read[pipe_] = now;
      continue;
    }
    for (int pipe = 0; pipe < kPipes; ++pipe) require_ended(pipe, block.read[pipe]);
    block = {pipe_, now, {}};
  }
  return buffer.bytes.data() + first;
}

void Core::touch(const std::byte* global, int64_t bytes, Access access) {
  if (bytes == 0) return;
  require(is_on_device(global, bytes), "an access to global memory lies outside every allocation");
  const Touch touch{global, global + bytes, index_, pipe_, issued_[pipe_]};
  Launch& launch = current();
  Touch merged = touch;
  for (auto it = launch.writes.upper_bound(touch.begin); it != launch.writes.end() && it->second.begin < touch.end;) {
    const Touch earlier = it->second;
    if (earlier.core != index_)
      violate(access == Access::kWrite ? "two cores write the same bytes" : "one core reads bytes that another writes");
    require(pipe_ != kScalar, "the scalar cache may be stale for bytes that a copy has written");
    if (earlier.tick > known_[pipe_][earlier.pipe]) unordered("an access to global memory", earlier.pipe, pipe_);
    if (access == Access::kRead) {
      ++it;
      continue;
    }
    merged.begin = std::min(merged.begin, earlier.begin);
    merged.end = std::max(merged.end, earlier.end);
    it = launch.writes.erase(it);
  }
  if (access == Access::kWrite) {
    launch.writes.emplace(merged.end, merged);
    counters().bytes_written += bytes;
  } else {
    launch.reads.push_back(touch);
    counters().bytes_read += bytes;
  }
}

void Core::barrier(Pipe pipe) {
  require(pipe != kScalar, "there is no barrier on S");
  if (pipe == kPipes) return known_.fill(issued_);
  known_[pipe][pipe] = issued_[pipe];
}

void Core::set_flag(Pipe from, Pipe to, int id) {
  require(id >= 0 && id < 6, "an event id is reserved or out of range");
  Clock ended = known_[from];
  ended[from] = issued_[from];
  require(flags_.emplace(std::array<int, 3>{from, to, id}, ended).second, "a flag is set twice in a row");
}

void Core::wait_flag(Pipe from, Pipe to, int id) {
  const auto flag = flags_.find({from, to, id});
  require(flag != flags_.end(), "a wait for a flag that is never set");
  merge(known_[to], flag->second);
  flags_.erase(flag);
}

void Core::finish() const { require(flags_.empty(), "a flag is set and never waited for"); }

void Queue::reserve(int count, int64_t bytes) {
  require(buffers_.empty() && count > 0, "a queue takes one InitBuffer, of at least one buffer");
  core().count_queue_buffers(producer_, count);
  for (int i = 0; i < count; ++i) buffers_.emplace_back(core().reserve(bytes))->state = Buffer::kFree;
}

Buffer& Queue::own(const Local& tensor) const {
  require(std::ranges::count(buffers_, tensor.buffer) == 1, "a tensor is given to a queue that is not its own");
  require(tensor.lease == tensor.buffer->lease && tensor.buffer->state != Buffer::kFree, "a tensor is freed already");
  return *tensor.buffer;
}

Local Queue::allocate() {
  for (size_t tried = 0; tried < buffers_.size(); ++tried) {
    Buffer& buffer = *buffers_[turn_++ % buffers_.size()];
    if (buffer.state != Buffer::kFree) continue;
    buffer.state = Buffer::kAllocated;
    buffer.covered[producer_][consumer_] = buffer.released[consumer_];
    buffer.covered[producer_][producer_] = buffer.covered[consumer_][producer_];
    fill_with_garbage(buffer.bytes.data(), std::ssize(buffer.bytes));
    return {&buffer, ++buffer.lease};
  }
  violate("AllocTensor finds no free buffer");
}

void Queue::enqueue(const Local& tensor) {
  Buffer& buffer = own(tensor);
  require(buffer.state == Buffer::kAllocated, "EnQue of a tensor that has been queued before");
  require(std::ssize(waiting_) < depth_, "EnQue beyond the queue's depth");
  buffer.state = Buffer::kQueued;
  buffer.handed_over = core().issued();
  waiting_.push_back(&buffer);
  counters().most_in_queue = std::max<int64_t>(counters().most_in_queue, std::ssize(waiting_));
}

Local Queue::dequeue() {
  require(!waiting_.empty(), "DeQue of an empty queue");
  Buffer& buffer = *waiting_.front();
  waiting_.pop_front();
  buffer.state = Buffer::kDequeued;
  buffer.covered[consumer_][producer_] = buffer.handed_over[producer_];
  return {&buffer, buffer.lease};
}

void Queue::release(const Local& tensor) {
  Buffer& buffer = own(tensor);
  require(buffer.state != Buffer::kQueued, "FreeTensor of a tensor that is still queued");
  buffer.state = Buffer::kFree;
  buffer.released = core().issued();
}

void Queue::require_idle() const {
  for (const Buffer* buffer : buffers_) {
    if (buffer->state != Buffer::kFree) violate_later("a tensor is never freed");
  }
}

}  // namespace model

// Streams and events.
//
// Work runs as late as CUDA allows: only when something waits for it. So a program that forgets to
// wait reads stale memory every time, where a GPU would let it pass on most runs.
#include <chrono>
#include <utility>

#include "driver.h"

namespace sim {

constexpr size_t kMaxPending = 4096;

using Clock = std::chrono::steady_clock;

struct Event : Owned {
  unsigned flags;
  // Set by the latest record: the point in a stream, or in a capture.
  std::shared_ptr<Stream> stream;
  uint64_t position = 0;
  bool queried = false;
  std::shared_ptr<Clock::time_point> time;
  std::shared_ptr<Capture> capture;
  std::set<size_t> follows;
};

static Table<Stream, CUstream> streams;
static Table<Event, CUevent> events;

static bool is_legacy(CUstream handle) { return !handle || handle == CU_STREAM_LEGACY; }
static bool is_blocking(const Stream& stream) { return !(stream.flags & CU_STREAM_NON_BLOCKING); }

std::shared_ptr<Stream> find_stream(CUstream handle) {
  if (is_legacy(handle)) {
    Context& context = current_context();
    if (!context.legacy_stream) context.legacy_stream = std::make_shared<Stream>();
    return context.legacy_stream;
  }
  if (handle == CU_STREAM_PER_THREAD) {
    static thread_local std::map<std::pair<Context*, int>, CUstream> own;
    CUstream& created = own[{&current_context(), current_context().generation}];
    if (!created) created = streams.add(std::make_shared<Stream>());
    handle = created;
  }
  auto stream = streams.at(handle);
  stream->check_alive();
  require(stream->context->fault.code == CUDA_SUCCESS, stream->context->fault.code);
  return stream;
}

static void run_until(Stream& stream, uint64_t position) {
  while (stream.started < position) {
    Work work = std::move(stream.pending.front());
    stream.pending.pop_front();
    ++stream.started;
    if (stream.context->fault.code != CUDA_SUCCESS) continue;
    try {
      work();
    } catch (const Error& error) {
      fprintf(stderr, "cuda-sim: %s\n", error.reason.c_str());
      stream.context->fault = error;
    }
  }
}

void finish(Stream& stream) { run_until(stream, stream.submitted); }

void finish_all(Context& context) {
  for (auto& [handle, stream] : streams.live)
    if (stream->context == &context) finish(*stream);
  if (context.legacy_stream) finish(*context.legacy_stream);
}

static void append(Stream& stream, Work work) {
  stream.pending.push_back(std::move(work));
  ++stream.submitted;
}

static void follow(Stream& stream, std::shared_ptr<Stream> other, uint64_t position) {
  if (other->started < position) append(stream, [=] { run_until(*other, position); });
}

// The legacy stream and the blocking streams of its context wait for each other.
static void add_implicit_waits(Stream& stream) {
  auto legacy = stream.context->legacy_stream;
  if (&stream != legacy.get()) {
    if (legacy && is_blocking(stream)) follow(stream, legacy, legacy->submitted);
    return;
  }
  check_legacy_stream_use(*stream.context);
  for (auto& [handle, other] : streams.live)
    if (other->context == stream.context && is_blocking(*other))
      follow(stream, other, other->submitted);
}

static void check_valid(const Capture& capture) {
  require(!capture.invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
}

void submit(CUstream handle, Work work, CUfunction function) {
  Stream& stream = *find_stream(handle);
  if (stream.capture) {
    check_valid(*stream.capture);
    stream.follows.insert(stream.capture->nodes.size());
    stream.capture->nodes.push_back({std::move(work), function});
    return;
  }
  add_implicit_waits(stream);
  append(stream, std::move(work));
  if (stream.pending.size() > kMaxPending || setting("CUDA_LAUNCH_BLOCKING", 0)) finish(stream);
}

static std::shared_ptr<Event> find_event(CUevent handle) {
  auto event = events.at(handle);
  event->check_alive();
  return event;
}

static void check_not_captured(const Event& event) {
  if (event.capture)
    event.capture->invalidate(CUDA_ERROR_CAPTURED_EVENT, "the event was recorded in a capture");
}

static void wait_in_capture(const std::shared_ptr<Stream>& stream, const Event& event) {
  if (!event.capture)
    stream->capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
                                "a capturing stream waits for an event from outside the capture");
  require(!event.capture->ended, CUDA_ERROR_CAPTURED_EVENT, "the event's capture has ended");
  if (stream == stream->context->legacy_stream)
    event.capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                              "the legacy stream waits for a captured event");
  if (!stream->capture) {
    stream->capture = event.capture;
    event.capture->streams.push_back(stream);
  } else if (stream->capture != event.capture) {
    stream->capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_MERGE, "a wait would merge two captures");
  }
  stream->follows.insert(event.follows.begin(), event.follows.end());
}

}  // namespace sim

using namespace sim;

CUresult cuStreamCreate(CUstream* handle, unsigned flags) {
  return api([&] {
    require(flags <= CU_STREAM_NON_BLOCKING, CUDA_ERROR_INVALID_VALUE);
    auto stream = std::make_shared<Stream>();
    stream->flags = flags;
    *handle = streams.add(stream);
  });
}

CUresult cuStreamDestroy(CUstream handle) {
  return api([&] {
    finish(*streams.at(handle));
    streams.remove(handle);
  });
}

CUresult cuStreamGetFlags(CUstream handle, unsigned* flags) {
  return api([&] { *flags = find_stream(handle)->flags; });
}

CUresult cuStreamSynchronize(CUstream handle) {
  return api([&] {
    Stream& stream = *find_stream(handle);
    if (stream.capture)
      stream.capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                                 "waiting for a stream that is capturing");
    if (is_legacy(handle)) add_implicit_waits(stream);
    check_unsafe_call("waiting for a stream");
    finish(stream);
    find_stream(handle);
  });
}

// Nothing runs in the background, so a program that polls would never see progress otherwise.
CUresult cuStreamQuery(CUstream handle) { return cuStreamSynchronize(handle); }

// The first query of a record finds the work before it unfinished, if nothing has waited for it.
CUresult cuEventQuery(CUevent handle) {
  return api([&] {
    auto event = find_event(handle);
    bool pending = event->stream && !event->capture && event->stream->started < event->position;
    require(!pending || std::exchange(event->queried, true), CUDA_ERROR_NOT_READY);
    if (CUresult status = cuEventSynchronize(handle)) throw Error{status, ""};
  });
}

CUresult cuStreamWaitEvent(CUstream stream_handle, CUevent event_handle, unsigned) {
  return api([&] {
    auto stream = find_stream(stream_handle);
    auto event = find_event(event_handle);
    if (!event->stream) return;
    if (stream->capture || event->capture) return wait_in_capture(stream, *event);
    follow(*stream, event->stream, event->position);
  });
}

CUresult cuEventCreate(CUevent* handle, unsigned flags) {
  return api([&] {
    auto event = std::make_shared<Event>();
    event->flags = flags;
    *handle = events.add(event);
  });
}

CUresult cuEventDestroy(CUevent handle) {
  return api([&] { events.remove(handle); });
}

CUresult cuEventRecord(CUevent event_handle, CUstream stream_handle) {
  return api([&] {
    auto stream = find_stream(stream_handle);
    auto event = find_event(event_handle);
    require(event->context == stream->context, CUDA_ERROR_INVALID_HANDLE,
            "the event and the stream are from different contexts");
    if (stream->capture) {
      check_valid(*stream->capture);
    } else {
      auto time = event->time = std::make_shared<Clock::time_point>();
      submit(stream_handle, [time] { *time = Clock::now(); });
    }
    event->stream = stream;
    event->queried = false;
    event->position = stream->submitted;
    event->capture = stream->capture;
    event->follows = stream->follows;
  });
}

CUresult cuEventSynchronize(CUevent handle) {
  return api([&] {
    auto event = find_event(handle);
    check_not_captured(*event);
    check_unsafe_call("waiting for an event");
    if (event->stream) run_until(*event->stream, event->position);
    require(event->context->fault.code == CUDA_SUCCESS, event->context->fault.code);
  });
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return api([&] {
    for (auto event : {find_event(start), find_event(end)}) {
      check_not_captured(*event);
      require(event->stream && !(event->flags & CU_EVENT_DISABLE_TIMING),
              CUDA_ERROR_INVALID_HANDLE, "the event has no time");
      require(event->stream->started >= event->position, CUDA_ERROR_NOT_READY);
    }
    auto elapsed = *find_event(end)->time - *find_event(start)->time;
    *milliseconds = std::chrono::duration<float, std::milli>(elapsed).count();
  });
}

// Stream capture and graphs. The rules are those that cuda.h gives for cuStreamBeginCapture,
// cuStreamEndCapture, cuStreamIsCapturing and cuThreadExchangeStreamCaptureMode.
#include "driver.h"

namespace sim {

// The order of capture respects every dependency, so a list is enough.
struct Graph : Owned {
  std::vector<Node> nodes;
  // The handles that have been given out, for the first nodes.
  std::vector<CUgraphNode> handles;
};

static Table<Graph, CUgraph> graphs;
static Table<Graph, CUgraphExec> executable_graphs;
static Table<Node, CUgraphNode> nodes;
static auto& captures = *new std::set<Capture*>;
static thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

void check_unsafe_call(const char* name) {
  if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  for (Capture* capture : captures) {
    bool forbids = capture->thread == std::this_thread::get_id()
                       ? capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED
                       : capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                             thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
    if (forbids)
      capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                          std::string(name) + " is not permitted during a capture");
  }
}

void check_context_wait(const Context& context) {
  for (Capture* capture : captures)
    if (capture->origin->context == &context)
      capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                          "waiting for a context in which a stream is capturing");
}

void check_legacy_stream_use(const Context& context, bool invalidate) {
  for (Capture* capture : captures)
    for (auto& stream : capture->streams)
      if (stream->context == &context && !(stream->flags & CU_STREAM_NON_BLOCKING)) {
        require(invalidate, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
        capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                            "the legacy stream is used while a blocking stream is capturing");
      }
}

}  // namespace sim

using namespace sim;

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  return api([&] {
    auto stream = find_stream(handle);
    require(stream != stream->context->legacy_stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
            "the legacy stream cannot capture");
    require(!stream->capture, CUDA_ERROR_ILLEGAL_STATE, "the stream is already capturing");
    stream->capture = std::make_shared<Capture>(Capture{stream.get(), mode});
    stream->capture->streams.push_back(stream);
    static cuuint64_t last_id = 0;
    stream->capture->id = ++last_id;
    captures.insert(stream->capture.get());
  });
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph_handle) {
  return api([&] {
    *graph_handle = nullptr;
    auto stream = find_stream(handle);
    auto capture = stream->capture;
    require(capture != nullptr, CUDA_ERROR_ILLEGAL_STATE, "the stream is not capturing");
    if (capture->origin != stream.get())
      capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED, "another stream began the capture");
    require(capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED ||
                capture->thread == std::this_thread::get_id(),
            CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, "another thread began the capture");

    bool joined = stream->follows.size() == capture->nodes.size();
    for (auto& member : capture->streams) {
      member->capture = nullptr;
      member->follows.clear();
    }
    capture->streams.clear();
    capture->ended = true;
    captures.erase(capture.get());
    require(!capture->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    require(joined, CUDA_ERROR_STREAM_CAPTURE_UNJOINED, "a forked stream was never joined");

    auto graph = std::make_shared<Graph>();
    graph->nodes = std::move(capture->nodes);
    *graph_handle = graphs.add(graph);
  });
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  return api([&] {
    auto stream = find_stream(handle);
    if (stream == stream->context->legacy_stream) check_legacy_stream_use(*stream->context, false);
    *status = !stream->capture                ? CU_STREAM_CAPTURE_STATUS_NONE
              : stream->capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                              : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  });
}

CUresult cuStreamGetCaptureInfo(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id,
                                CUgraph* graph, const CUgraphNode** dependencies,
                                const CUgraphEdgeData** edges, size_t* count) {
  return api([&] {
    if (CUresult result = cuStreamIsCapturing(handle, status)) throw Error{result, ""};
    if (*status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return;
    if (id) *id = find_stream(handle)->capture->id;
    // A capture has no graph here until it ends.
    if (graph) *graph = nullptr;
    if (dependencies) *dependencies = nullptr;
    if (edges) *edges = nullptr;
    if (count) *count = 0;
  });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return api([&] { std::swap(*mode, thread_mode); });
}

CUresult cuGraphCreate(CUgraph* handle, unsigned flags) {
  return api([&] {
    require(flags == 0, CUDA_ERROR_INVALID_VALUE);
    *handle = graphs.add(std::make_shared<Graph>());
  });
}

CUresult cuGraphAddKernelNode(CUgraphNode* added, CUgraph handle, const CUgraphNode* after,
                              size_t count, const CUDA_KERNEL_NODE_PARAMS* launch) {
  return api([&] {
    auto graph = graphs.at(handle, CUDA_ERROR_INVALID_VALUE);
    bool chained = graph->nodes.empty() ? count == 0
                                        : count == 1 && !graph->handles.empty() &&
                                              *after == graph->handles.back();
    require(chained, CUDA_ERROR_NOT_SUPPORTED, "only a chain of nodes is simulated");
    // The launch is checked and recorded as in a capture, on a stream that nothing else knows.
    CUstream stream;
    cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING);
    auto capture = find_stream(stream)->capture = std::make_shared<Capture>();
    CUresult result = cuLaunchKernel(launch->func, launch->gridDimX, launch->gridDimY,
                                     launch->gridDimZ, launch->blockDimX, launch->blockDimY,
                                     launch->blockDimZ, launch->sharedMemBytes, stream,
                                     launch->kernelParams, launch->extra);
    cuStreamDestroy(stream);
    require(result == CUDA_SUCCESS, result);
    graph->nodes.push_back(capture->nodes[0]);
    graph->handles.push_back(*added = nodes.add(std::make_shared<Node>(capture->nodes[0])));
  });
}

CUresult cuGraphGetNodes(CUgraph handle, CUgraphNode* listed, size_t* count) {
  return api([&] {
    auto graph = graphs.at(handle, CUDA_ERROR_INVALID_VALUE);
    for (size_t i = graph->handles.size(); i < graph->nodes.size(); ++i)
      graph->handles.push_back(nodes.add(std::make_shared<Node>(graph->nodes[i])));
    if (!listed || !*count) return void(*count = graph->nodes.size());
    *count = std::min(*count, graph->nodes.size());
    std::copy_n(graph->handles.begin(), *count, listed);
  });
}

// Only the function is kept.
CUresult cuGraphKernelNodeGetParams(CUgraphNode handle, CUDA_KERNEL_NODE_PARAMS* launch) {
  return api([&] {
    *launch = {nodes.at(handle, CUDA_ERROR_INVALID_VALUE)->function};
    require(launch->func, CUDA_ERROR_INVALID_VALUE, "the node is not a launch");
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph handle, unsigned long long) {
  return api([&] {
    auto copy = std::make_shared<Graph>();
    copy->nodes = graphs.at(handle, CUDA_ERROR_INVALID_VALUE)->nodes;
    *executable = executable_graphs.add(copy);
  });
}

CUresult cuGraphLaunch(CUgraphExec handle, CUstream stream) {
  return api([&] {
    auto graph = executable_graphs.at(handle, CUDA_ERROR_INVALID_VALUE);
    graph->check_alive();
    if (auto capture = find_stream(stream)->capture)
      capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a graph launch in a capture");
    submit(stream, [graph] {
      for (const Node& node : graph->nodes) node.work();
    });
  });
}

CUresult cuGraphDestroy(CUgraph handle) {
  return api([&] {
    for (CUgraphNode node : graphs.at(handle)->handles) nodes.remove(node);
    graphs.remove(handle);
  });
}

CUresult cuGraphExecDestroy(CUgraphExec handle) {
  return api([&] { executable_graphs.remove(handle); });
}

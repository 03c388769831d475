// A stand-in for the parts of the CUDA runtime that PyTorch and the library use. A function that is
// not here reaches the real runtime, which fails for want of a driver.
#include <chrono>
#include <cstring>
#include <utility>

#include "machine.h"

using namespace gpu;

struct CUevent_st {
  std::chrono::steady_clock::time_point recorded;
};

namespace {

cudaError_t status_of(const std::function<void()>& work) {
  const bool is_done = succeeds([&] {
    if (machine().is_broken) throw Fault("the GPU has failed");
    work();
  });
  return is_done ? cudaSuccess : this_thread().last_error = cudaErrorLaunchFailure;
}

template <class T, class Value>
cudaError_t give(T* to, Value value) {
  if (to != nullptr) *to = value;
  return cudaSuccess;
}

// Null for the host's memory.
Region* region_of(const void* address) {
  for (Device& device : machine().devices) {
    if (Region* const region = device.memory.find(uint64_t(address))) return region;
  }
  return nullptr;
}

void touch(const void* address, size_t bytes, bool writes) {
  Region* const region = region_of(address);
  if (region == nullptr) return;
  const uint64_t offset = uint64_t(address) - region->address();
  writes ? region->write(offset, bytes) : region->read(offset, bytes);
}

cudaError_t wait_for_work() {
  demand(this_thread().captures == 0, "a capturing thread waited, or copied");
  return status_of([] {});
}

}  // namespace

extern "C" {

// Tells of an access that one of PyTorch's CPU kernels is about to make to a device's memory.
cudaError_t stand_in_touch(const void* address, size_t bytes, bool writes) {
  return status_of([&] { touch(address, bytes, writes); });
}

void stand_in_watch(void (*watcher)(const Counts*)) { machine().watcher = watcher; }
void stand_in_set_multiprocessors(int count) { machine().multiprocessors = count; }
uint64_t stand_in_allocated_bytes() { return machine().allocated_bytes; }

// Errors and devices

cudaError_t cudaGetLastError() { return std::exchange(this_thread().last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return this_thread().last_error; }
const char* cudaGetErrorString(cudaError_t) { return this_thread().fault.c_str(); }
cudaError_t cudaDriverGetVersion(int* version) { return give(version, CUDART_VERSION); }
cudaError_t cudaGetDeviceCount(int* count) { return give(count, kDevices); }
cudaError_t cudaGetDevice(int* device) { return give(device, current_device()); }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return give(can, 0); }

cudaError_t cudaSetDevice(int device) {
  return give(&this_thread().context, &machine().devices[device].primary_context);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  std::strcpy(properties->name, "PTX interpreter");
  properties->major = kArchitectures[device] / 10;
  properties->minor = kArchitectures[device] % 10;
  properties->totalGlobalMem = size_t{16} << 30;
  properties->l2CacheSize = 16 << 10;  // the benchmark sizes its operands by this
  properties->multiProcessorCount = machine().multiprocessors;
  properties->warpSize = kLanes;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  const int architecture = kArchitectures[device];
  if (attribute == cudaDevAttrMultiProcessorCount) return give(value, machine().multiprocessors);
  if (attribute == cudaDevAttrComputeCapabilityMajor) return give(value, architecture / 10);
  return give(value, attribute == cudaDevAttrComputeCapabilityMinor ? architecture % 10 : 0);
}

cudaError_t cudaDeviceSynchronize() {
  if (const cudaError_t error = wait_for_work()) return error;
  return status_of([] { ++machine().devices[current_device()].waits; });
}

// Memory

cudaError_t cudaMalloc(void** address, size_t bytes) {
  return status_of([&] {
    *address = reinterpret_cast<void*>(machine().devices[current_device()].memory.allocate(bytes));
    machine().allocated_bytes += bytes;
  });
}

// PyTorch's allocator, which the tests switch off, would keep a capture's memory for its graph.
cudaError_t cudaFree(void* address) {
  if (this_thread().captures != 0) return cudaSuccess;
  const Locked locked(machine().lock);
  for (Device& device : machine().devices) device.memory.free(uint64_t(address));
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  if (const cudaError_t error = wait_for_work()) return error;
  return status_of([&] {
    touch(from, bytes, false);
    touch(to, bytes, true);
    std::memmove(to, from, bytes);
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t) {
  return cudaMemcpy(to, from, bytes, kind);
}

// Streams, events and graphs

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  give(least, 0);
  return give(greatest, -1);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return give(stream, new CUstream_st{current_device()});
}

cudaError_t cudaStreamSynchronize(cudaStream_t) { return wait_for_work(); }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return cudaSuccess; }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return wait_for_work(); }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return give(event, new CUevent_st);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) {
  return give(&event->recorded, std::chrono::steady_clock::now());
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t) { return cudaSuccess; }

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t first, cudaEvent_t last) {
  return give(milliseconds,
              1e-6 * std::chrono::nanoseconds(last->recorded - first->recorded).count());
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  ++this_thread().captures;
  return give(&stream->capture, new CUgraph_st);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  --this_thread().captures;
  return give(graph, std::exchange(stream->capture, nullptr));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return status_of([&] {
    *status = capture_of(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  });
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  give(id, uintptr_t(capture_of(stream)));
  give(graph, capture_of(stream));
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  return give(count, graph->launches.size());
}

// A graph is its own executable form, and is never deleted.
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  return give(executable, reinterpret_cast<cudaGraphExec_t>(graph));
}

cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t) {
  return status_of([&] {
    for (const auto& [device, launch] : reinterpret_cast<cudaGraph_t>(executable)->launches)
      run(launch, machine().devices[device].memory);
  });
}

}  // extern "C"

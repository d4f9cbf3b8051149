// The host side of libnybble_hip.so. The functions below take the place of HIP's runtime: device
// memory is the host's, work is done as late as a stream allows, and launches are only counted.
#include <dlfcn.h>
#include <hip/hip_runtime_api.h>

#include <cstring>
#include <numeric>
#include <set>
#include <utility>

#include "base/host.h"
#include "device/backend.h"
#include "kernels/catalog/catalog.h"
#include "support/test_support.h"

namespace {

struct Card {
  std::string name;
  std::string target;
  bool integrated = false;
};

using Work = std::vector<std::function<void()>>;

struct Machine {
  std::vector<Card> cards;
  int selected = -1;
  Work stream;
  Work* capture = nullptr;
  int launches = 0;
  std::set<void*> held;  // memory and handles
} machine;

hipError_t enqueue(std::function<void()> work) {
  (machine.capture != nullptr ? *machine.capture : machine.stream).push_back(std::move(work));
  return hipSuccess;
}

hipError_t drain() {
  if (machine.capture != nullptr) return hipErrorStreamCaptureUnsupported;
  for (const auto& work : std::exchange(machine.stream, {})) work();
  return hipSuccess;
}

template <class Handle>
hipError_t hand_out(Handle* handle, size_t bytes = 1) {
  if (bytes > size_t{1} << 30) return hipErrorOutOfMemory;
  *handle = static_cast<Handle>(*machine.held.insert(operator new(bytes)).first);
  return hipSuccess;
}

hipError_t take_back(void* handle) {
  EXPECT_EQ(drain(), hipSuccess);
  EXPECT_EQ(machine.held.erase(handle), 1U);
  operator delete(handle);
  return hipSuccess;
}

}  // namespace

hipError_t hipGetDeviceCount(int* count) {
  *count = static_cast<int>(machine.cards.size());
  return *count > 0 ? hipSuccess : hipErrorNoDevice;
}
hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int index) {
  const Card& gpu = machine.cards.at(index);
  std::strcpy(properties->name, gpu.name.c_str());
  std::strcpy(properties->gcnArchName, gpu.target.c_str());
  properties->memoryBusWidth = 384;
  properties->clockRate = 2'500'000;
  properties->integrated = gpu.integrated;
  properties->totalGlobalMem = size_t{1} << 50;
  properties->multiProcessorCount = 104;
  properties->sharedMemPerBlock = 64 << 10;
  return hipSuccess;
}
hipError_t hipRuntimeGetVersion(int* version) { return *version = 60443483, hipSuccess; }
hipError_t hipSetDevice(int index) { return machine.selected = index, hipSuccess; }
hipError_t hipMemGetInfo(size_t* free, size_t* total) { return *free = *total = 0, hipSuccess; }
hipError_t hipMalloc(void** memory, size_t bytes) { return hand_out(memory, bytes); }
hipError_t hipFree(void* memory) { return take_back(memory); }
hipError_t hipHostMalloc(void** memory, size_t bytes, unsigned) { return hand_out(memory, bytes); }
hipError_t hipHostFree(void* memory) { return take_back(memory); }
hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned) { return hand_out(stream); }
hipError_t hipStreamDestroy(hipStream_t stream) { return take_back(stream); }
hipError_t hipStreamSynchronize(hipStream_t) { return drain(); }
hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned) { return hand_out(event); }
hipError_t hipEventDestroy(hipEvent_t event) { return take_back(event); }
hipError_t hipEventRecord(hipEvent_t, hipStream_t) { return hipSuccess; }
hipError_t hipEventSynchronize(hipEvent_t) { return drain(); }
hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind, hipStream_t) {
  return enqueue([=] { std::memcpy(to, from, bytes); });
}
// Its caller reads what a kernel wrote, and no kernel runs here.
hipError_t hipLaunchHostFunc(hipStream_t, hipHostFn_t, void*) { return hipSuccess; }
hipError_t hipLaunchKernel(const void*, dim3, dim3, void**, size_t, hipStream_t stream) {
  EXPECT_NE(stream, nullptr);
  return enqueue([] { ++machine.launches; });
}
hipError_t hipStreamBeginCapture(hipStream_t, hipStreamCaptureMode) {
  return machine.capture = new Work, hipSuccess;
}
hipError_t hipStreamEndCapture(hipStream_t, hipGraph_t* graph) {
  return *graph = reinterpret_cast<hipGraph_t>(std::exchange(machine.capture, nullptr)), hipSuccess;
}
hipError_t hipGraphInstantiate(hipGraphExec_t* executable, hipGraph_t graph, hipGraphNode_t*, char*,
                               size_t) {
  *executable = reinterpret_cast<hipGraphExec_t>(new Work(*reinterpret_cast<Work*>(graph)));
  return hipSuccess;
}
hipError_t hipGraphLaunch(hipGraphExec_t executable, hipStream_t) {
  for (const auto& work : *reinterpret_cast<Work*>(executable)) machine.stream.push_back(work);
  return hipSuccess;
}
hipError_t hipGraphDestroy(hipGraph_t graph) {
  return delete reinterpret_cast<Work*>(graph), hipSuccess;
}
hipError_t hipGraphExecDestroy(hipGraphExec_t executable) {
  return delete reinterpret_cast<Work*>(executable), hipSuccess;
}

namespace nybble {
namespace {

const std::string kTargets = NYBBLE_HIP_TARGETS;
const std::string kTarget = kTargets.substr(0, kTargets.find(' '));
const Card kCard{"AMD GPU", kTarget + ":sramecc+:xnack-"};
const Card kOldRadeon{"AMD Radeon", "gfx1030"};

std::unique_ptr<Backend> open(std::vector<Card> cards, int index = 0) {
  machine = {std::move(cards)};
  void* library = dlopen(NYBBLE_HIP_LIBRARY, RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) fail("{}", dlerror());
  std::string reason;
  Backend* backend =
      reinterpret_cast<OpenBackend*>(dlsym(library, "nybble_open_backend"))(index, &reason);
  if (backend == nullptr) throw Error(reason);
  return std::unique_ptr<Backend>(backend);
}

TEST(Hip, DescribesTheChosenCardAndHasItsKernels) {
  const auto backend = open({kCard, {"", kCard.target}}, 1);
  EXPECT_EQ(machine.selected, 1);
  EXPECT_EQ(backend->device().name, "AMD GPU");
  EXPECT_EQ(backend->device().architecture, kTarget);
  EXPECT_EQ(backend->device().driver, "HIP 6.4");
  EXPECT_EQ(backend->device().clock_hz, 2.5e9);
  EXPECT_EQ(backend->device().bytes_per_second, kTarget == "gfx1100" ? 960e9 : 153.6e9);
  for (const KernelInfo& kernel : hip_kernels()) {
    if ((kernel.needs & ~backend->device().features) != 0) continue;
    EXPECT_NE(backend->find_launcher(kernel.name), nullptr) << kernel.name;
  }
}

TEST(Hip, SaysWhyItCannotUseACard) {
  EXPECT_THAT(error_of([] { open({}); }), HasSubstr("HIP finds no AMD GPU"));
  EXPECT_THAT(error_of([] { open({kCard}, 3); }), HasSubstr("no HIP device 3"));
  EXPECT_THAT(error_of([] { open({kOldRadeon}); }),
              HasSubstr("is gfx1030, and Nybble needs CDNA2"));
  EXPECT_THAT(error_of([] { open({{"MI100", "gfx908"}}); }), HasSubstr("needs CDNA2"));
  EXPECT_THAT(error_of([] {
                open({kCard, kOldRadeon});
              }),
              AllOf(HasSubstr("device 1, AMD Radeon"), HasSubstr("ROCR_VISIBLE_DEVICES")));
  for (const char* target : {"gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1151", "gfx1201"}) {
    if (kTargets.find(target) != std::string::npos) {
      EXPECT_NO_THROW(open({{"AMD GPU", target}}));
    } else {
      EXPECT_THAT(error_of([&] { open({{"AMD GPU", target}}); }), HasSubstr("run make"));
    }
  }
}

// The stand-in's runtime says that nothing is free, as a real one does when the page cache is full.
TEST(Hip, UnifiedMemoryCountsThePageCacheAsFree) {
  EXPECT_EQ(open({kCard})->free_bytes(), 0U);
  const auto backend = open({{"MI300A", kCard.target, true}});
  EXPECT_TRUE(backend->device().unified);
  EXPECT_GT(backend->free_bytes(), 0U);
  EXPECT_LE(backend->free_bytes(), total_memory());
}

TEST(Hip, HostMemoryIsOrdinaryIfItCannotBeLocked) {
  const auto backend = open({kCard});
  const size_t held = machine.held.size();
  const DeviceMemory locked = backend->allocate_on_host(1 << 20);
  const DeviceMemory ordinary = backend->allocate_on_host((size_t{1} << 30) + 1);
  EXPECT_NE(ordinary, nullptr);
  EXPECT_EQ(machine.held.size(), held + 1);
}

TEST(Hip, CopiesSpanSeveralStagingBuffersAndEverythingIsGivenBack) {
  std::vector<uint32_t> sent(17'000'003);
  std::iota(sent.begin(), sent.end(), 1U);
  std::vector<uint32_t> received(sent.size());
  const size_t bytes = sizeof(uint32_t) * sent.size();
  {
    const auto backend = open({kCard});
    const DeviceMemory memory = backend->allocate(bytes);
    backend->upload(memory.get(), sent.data(), bytes);
    backend->download(received.data(), memory.get(), bytes);
    EXPECT_THAT(error_of([&] { backend->allocate(size_t{1} << 42); }),
                HasSubstr("--gpu-memory-utilization"));
  }
  EXPECT_TRUE(sent == received);
  EXPECT_THAT(machine.held, IsEmpty());
}

TEST(Hip, AGraphRunsOnlyWhenReplayedAndAFailedCaptureEnds) {
  const auto backend = open({kCard});
  EXPECT_EQ(error_of([&] { backend->capture([] { fail("stopped"); }); }), "stopped");
  const auto graph = backend->capture([&] {
    (*backend->find_launcher("swiglu"))(SwigluArgs{.num_tokens = 1, .width = 8, .stride = 8}, {});
  });
  backend->synchronize();
  EXPECT_EQ(machine.launches, 0);
  graph->replay();
  graph->replay();
  backend->synchronize();
  EXPECT_EQ(machine.launches, 2);
}

}  // namespace
}  // namespace nybble

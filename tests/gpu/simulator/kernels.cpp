// Generated kernels. The real NVRTC has to compile each for Ampere and for Hopper, but what the plug-in gets
// as machine code is the same source, compiled for the host.

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <list>
#include <mutex>
#include <vector>

#include <dlfcn.h>
#include <nvrtc.h>
#include <spawn.h>
#include <sys/wait.h>
#include <ucontext.h>

#include "base/denormals.h"
#include "gpu/simulator/simulator.h"
#include "support/files.h"

struct _nvrtcProgram {
  std::string source, log{}, code{};
};

struct CUfunc_st {
  int card;
  void* library;
  /// Whether its lanes wait for each other.
  bool shuffles;
};

namespace shoal::simulator {
namespace {

constexpr int kLanes = 32;

template <class Function>
Function* symbol(void* library, const char* name) {
  void* const found = dlsym(library, name);
  if (found == nullptr) refuse(std::string("to go on without ") + name);
  return reinterpret_cast<Function*>(found);
}

#define REAL(function) symbol<decltype(function)>(RTLD_NEXT, #function)

/// What NVRTC has to say. A warning counts as a failure.
std::string complaints(const std::string& source, std::vector<const char*> options, const char* target) {
  std::erase_if(options, [](std::string_view option) { return option.starts_with("--gpu-architecture"); });
  options.push_back(target);
  nvrtcProgram program = nullptr;
  REAL(nvrtcCreateProgram)(&program, source.c_str(), "shoal.cu", 0, nullptr, nullptr);
  const nvrtcResult result =
      REAL(nvrtcCompileProgram)(program, static_cast<int>(options.size()), options.data());
  std::size_t size = 0;
  REAL(nvrtcGetProgramLogSize)(program, &size);
  std::vector<char> log(size + 1);
  REAL(nvrtcGetProgramLog)(program, log.data());
  REAL(nvrtcDestroyProgram)(&program);
  return (result == NVRTC_SUCCESS ? "" : std::string(target) + ": ") + log.data();
}

std::string compile_for_host(const std::string& source) {
  const test::ScratchFolder folder;
  const std::string input = test::write_file(folder / "kernel.cpp", source + "SIMULATE\n");
  const std::string output = folder / "kernel.so";
  const std::array words{SHOAL_COMPILER,
                         "-std=c++17",
                         "-shared",
                         "-fPIC",
                         "-nostdlib",
                         "-nostdinc",
                         "-pipe",
                         "-w",
                         "-fvisibility-inlines-hidden",
                         "-Wl,-Bsymbolic",
                         "-include",
                         SHOAL_ON_HOST,
                         input.c_str(),
                         "-o",
                         output.c_str(),
                         static_cast<const char*>(nullptr)};
  const std::array<const char*, 2> variables{"PATH=/usr/bin:/bin", nullptr};
  pid_t compiler = 0;
  int status = 0;
  if (posix_spawn(&compiler, words[0], nullptr, nullptr, const_cast<char* const*>(words.data()),
                  const_cast<char* const*>(variables.data())) != 0 ||
      waitpid(compiler, &status, 0) != compiler || status != 0) {
    refuse("a kernel that does not compile for the host:\n" + source);
  }
  return test::read_file(output);
}

/// Runs 32 threads in turns, from shuffle to shuffle. One warp runs at a time.
class Warp {
 public:
  void run(const std::function<void(int lane)>& thread) {
    thread_ = &thread;
    for (Lane& lane : lanes_) {
      getcontext(&lane.context);
      lane.context.uc_stack = {lane.stack.data(), 0, lane.stack.size()};
      lane.context.uc_link = &scheduler_;
      lane.shuffles = 0;
      makecontext(&lane.context, start, 0);
    }
    for (finished_ = 0; finished_ == 0;) {
      for (turn_ = 0; turn_ < kLanes; ++turn_) swapcontext(&scheduler_, &lanes_[turn_].context);
    }
    if (finished_ != kLanes) refuse("a shuffle that some lanes leave out");
  }

  std::uint64_t shuffle(std::uint64_t bits, int distance) {
    Lane& lane = lanes_[turn_];
    const std::size_t slot = lane.shuffles++ % 2;
    lane.offers[slot] = bits;
    swapcontext(&lane.context, &scheduler_);
    return lanes_[turn_ ^ distance].offers[slot];
  }

  static Warp& instance() {
    static Warp warp;
    return warp;
  }

 private:
  struct Lane {
    ucontext_t context;
    std::array<std::byte, 1 << 16> stack;
    /// A lane may make its next offer before its partner has read the last.
    std::array<std::uint64_t, 2> offers;
    std::size_t shuffles;
  };

  static void start() {
    (*instance().thread_)(instance().turn_);
    ++instance().finished_;
  }

  std::array<Lane, kLanes> lanes_{};
  ucontext_t scheduler_{};
  const std::function<void(int)>* thread_ = nullptr;
  int turn_ = 0, finished_ = 0;
};

void run_kernel(const CUfunc_st& kernel, std::vector<void*> arguments, unsigned blocks, unsigned threads) {
  for (void*& word : arguments) {
    // Linux puts the heap and all mappings here, and no number that a kernel takes is like that.
    const bool is_hosts = std::bit_cast<std::uint64_t>(word) >> 46 == 1;
    if (is_hosts) refuse("a kernel that is given the host's memory");
    if (is_device_address(word)) word = locate(kernel.card, word, 0);
  }
  const auto run_thread =
      symbol<void(const void*, unsigned, unsigned, unsigned)>(kernel.library, "run_thread");
  const detail::FlushDenormals flush;
  // Backwards, which shows up a kernel that counts on the order of its blocks.
  for (unsigned block = blocks; block-- > 0;) {
    for (unsigned first = 0; first < threads; first += kLanes) {
      const auto thread = [&](int lane) {
        run_thread(static_cast<const void*>(arguments.data()), block, threads, first + lane);
      };
      if (kernel.shuffles) {
        Warp::instance().run(thread);
      } else {
        for (int lane = 0; lane < kLanes; ++lane) thread(lane);
      }
    }
  }
}

}  // namespace

extern "C" {

std::uint64_t simulated_shuffle(std::uint64_t bits, int distance) {
  return Warp::instance().shuffle(bits, distance);
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char* /*name*/, int /*count*/,
                               const char* const* /*headers*/, const char* const* /*names*/) {
  *program = std::make_unique<_nvrtcProgram>(source).release();
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  const std::unique_ptr<_nvrtcProgram> owned(*program);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
  for (const char* target : {"--gpu-architecture=sm_80", "--gpu-architecture=sm_90"})
    program->log += complaints(program->source, {options, options + count}, target);
  if (!program->log.empty()) return NVRTC_ERROR_COMPILATION;
  // The driver is told no size, so the code starts with it.
  const std::string library = compile_for_host(program->source);
  program->code = std::to_string(library.size()) + '\0' + library;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, std::size_t* size) {
  *size = program->log.size() + 1;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* log) {
  std::memcpy(log, program->log.c_str(), program->log.size() + 1);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, std::size_t* size) {
  *size = program->code.size();
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* code) {
  program->code.copy(code, program->code.size());
  return NVRTC_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  check_not_capturing("cuModuleLoadData");
  const std::string size = static_cast<const char*>(image);
  const std::string_view code(static_cast<const char*>(image) + size.size() + 1, std::stoul(size));
  const test::ScratchFolder folder;
  void* const library = dlopen(test::write_file(folder / "kernel.so", code).c_str(), RTLD_NOW);
  if (library == nullptr) refuse(dlerror());
  const bool shuffles = code.find("simulated_shuffle") != std::string_view::npos;
  *module =
      reinterpret_cast<CUmodule>(std::make_unique<CUfunc_st>(current_card(), library, shuffles).release());
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = reinterpret_cast<CUfunction>(module);
  return dlsym((*function)->library, name) != nullptr ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned /*grid_y*/, unsigned /*grid_z*/,
                        unsigned threads, unsigned /*block_y*/, unsigned /*block_z*/, unsigned /*shared*/,
                        CUstream stream, void** parameters, void** /*extra*/) {
  if (function->card != current_card()) return CUDA_ERROR_INVALID_HANDLE;
  if (blocks == 0) return CUDA_ERROR_INVALID_VALUE;
  std::vector<void*> arguments(symbol<unsigned()>(function->library, "argument_words")());
  std::memcpy(static_cast<void*>(arguments.data()), parameters[0], arguments.size() * sizeof(void*));
  enqueue(stream, [=] {
    run_kernel(*function, arguments, blocks, threads);
    return true;
  });
  return CUDA_SUCCESS;
}

}  // extern "C"

}  // namespace shoal::simulator

#include "text/isolated.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <csignal>
#include <fstream>
#include <new>
#include <optional>
#include <string>
#include <system_error>

#include "base/error.h"

namespace nybble {
namespace {

// The child's verdict is this and its result, or an error's message, in one write that a pipe keeps
// whole.
constexpr std::string_view kPassed = "\n";
constexpr int kPollMilliseconds = 50;

size_t address_space_bytes() {
  size_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  return pages * sysconf(_SC_PAGESIZE);
}

[[noreturn]] void be_child(const std::function<size_t()>& work, size_t memory_limit,
                           rlim_t cpu_seconds, int out) {
  // A client's socket must close when the server closes it, and the server's signals are its own.
  dup2(out, STDOUT_FILENO);
  close(STDERR_FILENO);
  syscall(SYS_close_range, STDERR_FILENO + 1, ~0U, 0);
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, SIG_IGN);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  prctl(PR_SET_DUMPABLE, 0);
  const rlimit memory{memory_limit, memory_limit};
  setrlimit(RLIMIT_AS, &memory);
  std::signal(SIGXCPU, SIG_DFL);
  const rlimit cpu{cpu_seconds, cpu_seconds + 1};
  setrlimit(RLIMIT_CPU, &cpu);

  std::string verdict(kPassed);
  try {
    verdict += std::to_string(work());
  } catch (const std::bad_alloc&) {
    _exit(1);
  } catch (const std::exception& error) {
    verdict = std::string(error.what()).substr(0, PIPE_BUF);
  }
  _exit(write(STDOUT_FILENO, verdict.data(), verdict.size()) < 0 ? 1 : 0);
}

// Empty if the child died first, and nothing if the wait was given up.
std::optional<std::string> await_verdict(int pipe, std::chrono::milliseconds time,
                                         const std::stop_token& stop) {
  const auto deadline = std::chrono::steady_clock::now() + time;
  while (!stop.stop_requested() && std::chrono::steady_clock::now() < deadline) {
    pollfd ready{pipe, POLLIN, 0};
    if (poll(&ready, 1, kPollMilliseconds) <= 0) continue;
    std::array<char, PIPE_BUF> text{};
    return std::string(text.data(), std::max(read(pipe, text.data(), PIPE_BUF), 0L));
  }
  return std::nullopt;
}

}  // namespace

size_t run_isolated(const std::function<size_t()>& work, const IsolationLimits& limits,
                    const std::stop_token& stop) {
#ifdef __SANITIZE_ADDRESS__
  // Unlike glibc's, GCC 12's ASan allocator can stay locked in the child of a threaded process.
  return work();
#endif
  const size_t memory_limit = address_space_bytes() + limits.memory_bytes;
  std::array<int, 2> pipe{};
  if (pipe2(pipe.data(), O_CLOEXEC) != 0) throw std::system_error(errno, std::system_category());
  const pid_t child = fork();
  if (child == 0) be_child(work, memory_limit, limits.cpu_time.count(), pipe[1]);
  const int fork_error = errno;
  close(pipe[1]);
  const auto verdict = await_verdict(pipe[0], limits.wall_time, stop);
  close(pipe[0]);
  if (child < 0) throw std::system_error(fork_error, std::system_category(), "cannot fork");

  kill(child, SIGKILL);
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  if (!verdict) {
    throw Unavailable(stop.stop_requested() ? "the server is stopping" : "the machine is too busy");
  }
  if (WIFSIGNALED(status) && WTERMSIG(status) == SIGXCPU) {
    fail("it takes over {} s of processor time; make it simpler", limits.cpu_time.count());
  }
  if (verdict->empty()) fail("it is too large or too deeply nested; make it simpler");
  if (!verdict->starts_with(kPassed)) throw Error(*verdict);
  return std::stoull(*verdict);
}

}  // namespace nybble

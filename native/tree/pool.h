// Threads for the kernels, whose jobs in decoding last tens of microseconds.
//
// There is no barrier. Whoever is running takes the next piece, so a worker that the system has
// put aside for another process costs only the piece that it holds.
//
// While torch works with as many threads, its own do the job. They spin after each of its
// operations, and would take the cores from any others.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>

#ifndef _WIN32
#include <dlfcn.h>
#include <pthread.h>
#endif

namespace workbench {

class Pool {
 public:
  using Job = std::function<void(int64_t)>;

  // Calls job(0) to job(pieces - 1) on up to `threads` threads, this one among them.
  static void run(int64_t pieces, int threads, const Job& job) {
    if (pieces > 1 && threads > 1 && run_on_openmp(pieces, threads, job)) return;
    static Pool* pool = new Pool;  // Never destroyed: its workers outlive static destructors.
#ifndef _WIN32
    // A forked child has none of the workers, and maybe a lock that one of them held.
    [[maybe_unused]] static int once = pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
#endif
    std::unique_lock<std::mutex> turn(pool->turn_, std::try_to_lock);
    if (pieces > 1 && threads > 1 && turn) return pool->share(pieces, threads - 1, job);
    for (int64_t piece = 0; piece < pieces; ++piece) job(piece);
  }

 private:
  // Uses the OpenMP library that torch has loaded, if it has. Linking one would bring in a second.
  static bool run_on_openmp(int64_t pieces, int threads, const Job& job) {
#ifndef _WIN32
    using Parallel = void (*)(void (*)(void*), void*, unsigned, unsigned);
    static const auto parallel = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
    static const auto team = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "omp_get_max_threads"));
    if (parallel && team && team() == threads) {
      std::atomic<int64_t> next{0};
      auto work = [&] {
        for (int64_t piece; (piece = next++) < pieces;) job(piece);
      };
      parallel([](void* each) { (*static_cast<decltype(work)*>(each))(); }, &work, threads, 0);
      return true;
    }
#endif
    return false;
  }

  void share(int64_t pieces, int helpers, const Job& job) {
    for (; started_ < helpers; ++started_) std::thread(&Pool::serve, this, started_).detach();
    job_ = &job;
    pieces_ = pieces;
    wanted_ = helpers;
    unfinished_ = pieces;
    unclaimed_ = pieces;
    if (sleeping_ > 0) {
      std::lock_guard<std::mutex> lock(sleep_);
      wake_.notify_all();
    }
    work();
    while (unfinished_ > 0) std::this_thread::yield();
  }

  void work() {
    for (int64_t left = unclaimed_; left > 0; left = unclaimed_) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      (*job_)(pieces_ - left);  // The claim keeps share() waiting, so both are still valid.
      --unfinished_;
    }
  }

  void serve(int id) {
    const auto needed = [&] { return id < wanted_ && unclaimed_ > 0; };
    for (;;) {
      // Waking takes as long as a job, so stay awake over the gap between two layers.
      const auto bedtime = std::chrono::steady_clock::now() + std::chrono::microseconds(500);
      while (!needed() && std::chrono::steady_clock::now() < bedtime) std::this_thread::yield();
      if (!needed()) {
        std::unique_lock<std::mutex> lock(sleep_);
        ++sleeping_;
        wake_.wait(lock, needed);
        --sleeping_;
      }
      work();
    }
  }

  std::mutex turn_, sleep_;
  std::condition_variable wake_;
  const Job* job_ = nullptr;
  int64_t pieces_ = 0;
  int started_ = 0;
  std::atomic<int> wanted_{0}, sleeping_{0};
  std::atomic<int64_t> unclaimed_{0}, unfinished_{0};
};

}  // namespace workbench

// Threads for the decoding kernels, whose jobs last tens of microseconds.
//
// There is no barrier. Whoever is running takes the next piece, so a worker that the system has
// put aside for another process costs only the piece that it holds.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>

#ifndef _WIN32
#include <pthread.h>
#endif

namespace workbench {

class Pool {
 public:
  using Job = std::function<void(int64_t)>;

  // Calls job(0) to job(pieces - 1) on up to `threads` threads, this one among them.
  static void run(int64_t pieces, int threads, const Job& job) {
    static Pool* pool = new Pool;  // Never destroyed: its workers outlive static destructors.
#ifndef _WIN32
    // A forked child has none of the workers, and maybe a lock that one of them held.
    [[maybe_unused]] static int once = pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
#endif
    std::unique_lock<std::mutex> turn(pool->turn_, std::try_to_lock);
    if (threads > 1 && turn) return pool->share(pieces, threads - 1, job);
    for (int64_t piece = 0; piece < pieces; ++piece) job(piece);
  }

 private:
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

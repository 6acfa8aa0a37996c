// The decoding threads of one stream. Which of them takes a job decides speed, and never a pixel.
#pragma once

#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "ffmpeg.h"
#include "nvdec.h"

namespace core {

using Clock = std::chrono::steady_clock;

// The nanoseconds that a pixel has lately taken.
class Pace {
 public:
  void add(double nanoseconds, double pixels) {
    nanoseconds_ = nanoseconds_ * MEMORY + nanoseconds;
    pixels_ = pixels_ * MEMORY + pixels;
  }
  bool known() const { return pixels_ > 0; }
  double get() const { return nanoseconds_ / pixels_; }

 private:
  static constexpr double MEMORY = 0.95;
  double nanoseconds_ = 0, pixels_ = 0;
};

// The tickets of the jobs that are with threads which were given up. Such a thread may yet read its
// packets and write to its batch, so Python keeps both for as long as the ticket is here.
class AbandonedJobs {
 public:
  void add(int64_t ticket) {
    std::lock_guard lock(mutex_);
    tickets_.insert(ticket);
  }
  void remove(int64_t ticket) {
    std::lock_guard lock(mutex_);
    tickets_.erase(tickets_.find(ticket));
  }
  bool has(int64_t ticket) {
    std::lock_guard lock(mutex_);
    return tickets_.count(ticket);
  }

 private:
  std::mutex mutex_;
  std::multiset<int64_t> tickets_;  // A second try has the ticket of the first.
};

// It is never destroyed, because a stuck thread may come back while the process exits.
inline AbandonedJobs& abandoned_jobs() {
  static auto* jobs = new AbandonedJobs;
  return *jobs;
}

struct Worker {
  std::vector<DecoderSpec> specs;  // The hardware decoders that it may hold; none for the CPU.
  std::unique_ptr<GpuDecoder> decoder;
  std::shared_ptr<const Job> job;
  std::optional<int64_t> paused;  // The ticket of its last job, if its decoder can go on from that.
  bool warm = false;              // It has been through a job, so the driver has made its decoder.
  bool ended = false;
  bool abandoned = false;  // Its job is among the `abandoned_jobs`.
  Heartbeat heartbeat;
  std::condition_variable wake;
  std::thread thread;

  const DecoderSpec* spec_for(const Job& wanted) const {
    for (const DecoderSpec& spec : specs) {
      if (covers(spec, wanted)) return &spec;
    }
    return nullptr;
  }
};

// Threads share the ownership of the pool, because one that is stuck in the driver may outlive it.
class Pool : public std::enable_shared_from_this<Pool> {
 public:
  explicit Pool(const PoolSettings& settings) : kernel_(settings.kernel) {
    if (settings.knows_ffmpeg) av_.emplace(Ffmpeg{settings.lookup});
    if (settings.context) cuda_.emplace(Cuda{settings.lookup, settings.context});
    if (cuda_) {
      ContextScope scope(*cuda_);
      uploads_ = make_stream(*cuda_);
    }
    if (settings.kernel) library_.emplace(cuvid::Library{settings.lookup});
    for (int n = 0; n < settings.threads; n++) cpu_.push_back(std::make_shared<Worker>());
  }

  void add_decoder(std::vector<DecoderSpec> specs, std::unique_ptr<GpuDecoder> spare) {
    std::lock_guard lock(mutex_);
    Worker& worker = *gpu_.emplace_back(std::make_shared<Worker>());
    worker.specs = std::move(specs);
    worker.warm = spare != nullptr;
    worker.decoder = std::move(spare);
  }

  // An `urgent` job is a second try, and goes ahead of the others.
  void submit(const JobRequest* requests, int count, bool urgent) {
    std::lock_guard lock(mutex_);
    start_threads();
    for (int n = 0; n < count; n++) {
      auto job = std::make_shared<const Job>(requests[n]);
      auto fits = [&](const auto& worker) { return worker->spec_for(*job); };
      auto& anew = std::any_of(gpu_.begin(), gpu_.end(), fits) ? for_any_ : for_cpu_;
      auto& queue = job->is_sequel() ? sequels_ : anew;
      queue.insert(urgent ? queue.begin() : queue.end(), job);
      open_jobs_[job->group]++;
    }
    dispatch();
  }

  // So many CPU threads may take jobs that the GPU could decode too.
  void set_helpers(int count) {
    std::lock_guard lock(mutex_);
    helpers_ = av_ ? count : 0;
    dispatch();
  }

  void wake() {
    std::lock_guard lock(mutex_);
    has_news_ = true;
    wakes_++;
    news_.notify_all();
  }

  // Waits for a group's end, a failure or `wake`. Returns how many results it has written.
  // Unless `trainer` is 0, it is the CPU clock of a thread whose next pause is waited for too.
  int wait(double seconds, clockid_t trainer, Result* results, int capacity) {
    std::unique_lock lock(mutex_);
    news_.wait_for(lock, std::chrono::duration<double>(seconds), [&] { return has_news_; });
    if (trainer) wait_for_a_pause(trainer, lock);
    int count = std::min<size_t>(capacity, results_.size());
    std::copy_n(results_.begin(), count, results);
    results_.erase(results_.begin(), results_.begin() + count);
    has_news_ = !results_.empty();
    return count;
  }

  // Gives up each worker that has shown no sign of life in so many calls of this. Calls
  // are counted, and not seconds, so that a suspended process does not seem to have stalled.
  void replace_stalled(int ticks) {
    std::lock_guard lock(mutex_);
    for (auto& worker : everyone()) {
      if (stopping_ || !worker->job || ++worker->heartbeat.silent_ticks <= ticks) continue;
      auto fresh = std::make_shared<Worker>();
      fresh->specs = worker->specs;
      // A fresh worker that stalls in its warm-up must not be followed by another for ever.
      fresh->warm = worker->job->is_warm_up();
      abandon(worker, fresh);
      report(*worker->job, !worker->specs.empty(), STALLED, "it gave no sign of life");
      start_threads();
    }
    dispatch();
  }

  Totals totals() {
    std::lock_guard lock(mutex_);
    return totals_;
  }

  void stop() {
    std::lock_guard lock(mutex_);
    stopping_ = true;
    for (auto& worker : everyone()) {
      worker->heartbeat.stopped = true;
      worker->wake.notify_one();
    }
  }

  // Returns how many threads were still stuck after `seconds`. Those free their own decoders.
  int close(double seconds) {
    stop();
    auto deadline = Clock::now() + std::chrono::duration<double>(seconds);
    std::unique_lock lock(mutex_);
    int stuck = 0;
    for (auto& worker : everyone()) {
      if (!worker->thread.joinable()) continue;
      if (news_.wait_until(lock, deadline, [&] { return worker->ended; })) {
        worker->thread.join();
      } else {
        abandon(worker, std::make_shared<Worker>());
        stuck++;
      }
    }
    return stuck;
  }

  // After `close`: a worker's decoder, if it has one.
  std::unique_ptr<GpuDecoder> release_decoder(int number) {
    std::lock_guard lock(mutex_);
    return std::move(gpu_.at(number)->decoder);
  }

 private:
  using Queue = std::deque<std::shared_ptr<const Job>>;
  static constexpr double USUALLY_SLOWER = 3;
  // A CPU thread takes a job even if it needs up to so many times as long as the job would wait.
  static constexpr double CPU_TIME_ALLOWANCE = 1.5;
  static constexpr int NICENESS = 10;
  static constexpr std::chrono::microseconds LOOK{300};
  static constexpr int MOST_LOOKS = 300;

  std::vector<std::shared_ptr<Worker>> everyone() const {
    auto workers = cpu_;
    workers.insert(workers.end(), gpu_.begin(), gpu_.end());
    return workers;
  }

  void abandon(const std::shared_ptr<Worker>& worker, const std::shared_ptr<Worker>& successor) {
    if (worker->job && worker->thread.joinable() && !worker->ended) {
      abandoned_jobs().add(worker->job->ticket);
      worker->abandoned = true;
    }
    worker->heartbeat.stopped = true;
    worker->wake.notify_one();
    if (worker->thread.joinable()) worker->thread.detach();
    for (auto* workers : {&cpu_, &gpu_}) {
      std::replace(workers->begin(), workers->end(), worker, successor);
    }
  }

  // Python is about to take the GIL for some milliseconds. That costs the training thread nothing
  // while it sleeps, as it does during each backward pass. Its next call to `wake` ends the wait.
  void wait_for_a_pause(clockid_t trainer, std::unique_lock<std::mutex>& lock) {
    auto used = [&] {
      timespec time{};
      clock_gettime(trainer, &time);
      return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
    };
    auto is_over = [&, wakes = wakes_] { return stopping_ || wakes_ != wakes; };
    for (int look = 0; look < MOST_LOOKS; look++) {
      auto before = used();
      if (news_.wait_for(lock, LOOK, is_over) || used() - before < LOOK / 10) return;
    }
  }

  void dispatch() {
    if (stopping_) return;
    give_sequels();
    // The last decoders are the smallest. They choose first, to leave the others the large frames.
    for (auto& worker : idle({gpu_.rbegin(), gpu_.rend()})) {
      if (!worker->warm) continue;
      auto fits = [&](const auto& job) { return worker->spec_for(*job); };
      give(worker, for_any_, std::find_if(for_any_.begin(), for_any_.end(), fits));
    }
    for (auto& worker : idle(cpu_)) give(worker, for_cpu_, for_cpu_.begin());
    int helping = std::count_if(cpu_.begin(), cpu_.end(), helps);
    for (auto& worker : idle(cpu_)) {
      if (helping++ < helpers_) give(worker, for_any_, sooner_on_the_cpu());
    }
    warm_a_decoder();
  }

  // Those that have paused come last, and the latest of them at the very end.
  static std::vector<std::shared_ptr<Worker>> idle(std::vector<std::shared_ptr<Worker>> workers) {
    auto is_busy = [](const auto& worker) { return worker->job != nullptr; };
    workers.erase(std::remove_if(workers.begin(), workers.end(), is_busy), workers.end());
    auto by_pause = [](const auto& one, const auto& other) { return one->paused < other->paused; };
    std::stable_sort(workers.begin(), workers.end(), by_pause);
    return workers;
  }

  // A sequel waits for the job before it, and goes to the worker that has paused after that.
  // Without one it goes back to Python, which plans it from its key frame.
  void give_sequels() {
    if (sequels_.empty()) return;
    auto workers = everyone();
    for (size_t place = 0; place < sequels_.size();) {
      auto job = sequels_.begin() + place;
      auto is_before = [&](const auto& other) { return other && other->ticket == (*job)->follows; };
      auto is_in = [&](const Queue& jobs) {
        return std::any_of(jobs.begin(), jobs.end(), is_before);
      };
      auto has_it = [&](const auto& worker) {
        return worker->paused == (*job)->follows || is_before(worker->job);
      };
      auto worker = std::find_if(workers.begin(), workers.end(), has_it);
      if (worker != workers.end() && !(*worker)->job) {
        give(*worker, sequels_, job);
      } else if (worker != workers.end() || is_in(sequels_) || is_in(for_any_) || is_in(for_cpu_)) {
        place++;
      } else {
        report(**job, false, NOTHING_TO_FOLLOW, "");
        sequels_.erase(job);
      }
    }
  }

  static bool helps(const std::shared_ptr<Worker>& worker) {
    return worker->job && worker->job->nvdec_codec >= 0;
  }

  // Batches leave in order, so a CPU thread that takes too urgent a job holds all others up. It
  // takes the first that it will finish before the hardware decoders would have. It leaves them a
  // job that pauses, since all that follows that would be as slow.
  Queue::iterator sooner_on_the_cpu() {
    int warm = std::count_if(gpu_.begin(), gpu_.end(), [](auto& worker) { return worker->warm; });
    double slower =
        paces_[0].known() && paces_[1].known() ? paces_[0].get() / paces_[1].get() : USUALLY_SLOWER;
    double before = 0;
    return std::find_if(for_any_.begin(), for_any_.end(), [&](const auto& job) {
      before += job->pixels();
      return !job->pauses && job->pixels() * (slower - 1) * warm <= before * CPU_TIME_ALLOWANCE;
    });
  }

  // The driver makes one decoder at a time, and slowly, so no real job waits for that. One is made
  // for as long as there are jobs that the warm ones have not got.
  void warm_a_decoder() {
    if (std::all_of(gpu_.begin(), gpu_.end(), [](auto& worker) { return worker->warm; })) return;
    auto is_warming = [](const auto& worker) { return worker->job && !worker->warm; };
    if (std::any_of(gpu_.begin(), gpu_.end(), is_warming)) return;
    Queue unserved = for_any_;
    for (auto& worker : cpu_) {
      if (helps(worker)) unserved.push_back(worker->job);
    }
    for (auto& worker : gpu_) {
      auto fits = [&](const auto& job) { return !worker->warm && worker->spec_for(*job); };
      if (auto job = std::find_if(unserved.begin(), unserved.end(), fits); job != unserved.end()) {
        Queue one{(*job)->warm_up()};
        return give(worker, one, one.begin());
      }
    }
  }

  void give(const std::shared_ptr<Worker>& worker, Queue& queue, Queue::iterator job) {
    if (job == queue.end()) return;
    worker->job = *job;
    worker->paused.reset();
    worker->heartbeat.silent_ticks = 0;
    queue.erase(job);
    worker->wake.notify_one();
  }

  // Only Python's threads call this, since a thread would inherit a decoding thread's low priority.
  void start_threads() {
    for (auto& worker : everyone()) {
      if (stopping_ || worker->thread.joinable()) continue;
      worker->thread = std::thread([pool = shared_from_this(), worker] { pool->work(*worker); });
    }
  }

  void report(const Job& job, bool on_gpu, Status status, const char* message) {
    if (job.is_warm_up()) return;
    Result result{job.ticket, status, on_gpu, {}};
    std::snprintf(result.message, sizeof result.message, "%s", message);
    results_.push_back(result);
    bool last = --open_jobs_[job.group] == 0;
    if (last) open_jobs_.erase(job.group);
    // Each waking of Python takes the GIL from the training loop.
    if (last || status != DONE) {
      has_news_ = true;
      news_.notify_all();
    }
  }

  void work(Worker& worker) {
    sigset_t signals;
    sigfillset(&signals);
    // A fault whose signal is blocked ends the process at once, before `faulthandler` can speak.
    for (int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGTRAP, SIGSYS}) {
      sigdelset(&signals, fault);
    }
    pthread_sigmask(SIG_SETMASK, &signals, nullptr);
    pthread_setname_np(pthread_self(), worker.specs.empty() ? "decode on cpu" : "decode on gpu");
    // Beside a GPU, the training loop and the engines' threads need a core sooner than these do.
    if (cuda_ && worker.specs.empty()) std::ignore = nice(NICENESS);
    try {
      std::optional<ContextScope> scope;
      if (cuda_) scope.emplace(*cuda_);
      std::optional<CpuDecoder> software;
      while (auto job = next_job(worker)) serve(worker, *job, software);
    } catch (const std::exception&) {
      // There was no memory even for a report. `replace_stalled` passes this worker's job on.
    }
    std::lock_guard lock(mutex_);
    if (worker.abandoned) abandoned_jobs().remove(worker.job->ticket);
    worker.ended = true;
    news_.notify_all();
  }

  std::shared_ptr<const Job> next_job(Worker& worker) {
    std::unique_lock lock(mutex_);
    worker.wake.wait(lock, [&] { return worker.job || worker.heartbeat.stopped; });
    return worker.heartbeat.stopped ? nullptr : worker.job;
  }

  void serve(Worker& worker, const Job& job, std::optional<CpuDecoder>& software) {
    auto started = Clock::now();
    bool on_gpu = !worker.specs.empty();
    bool paused = false;
    Failure outcome("", DONE);
    try {
      if (on_gpu) {
        if (!worker.decoder)
          worker.decoder = std::make_unique<GpuDecoder>(*cuda_, *library_, kernel_);
        const DecoderSpec* spec = job.is_sequel() ? nullptr : worker.spec_for(job);
        paused = worker.decoder->decode(job, spec, worker.heartbeat);
      } else {
        require(av_.has_value(), "it does not know this FFmpeg");
        if (!software) software.emplace(*av_, cuda_, uploads_);
        paused = software->decode(job, worker.heartbeat);
      }
    } catch (const Cancelled&) {
      return;
    } catch (const Failure& failure) {
      outcome = failure;
    } catch (const std::exception& error) {
      outcome = Failure(error.what());
    }
    std::lock_guard lock(mutex_);
    if (worker.heartbeat.stopped) return;
    int64_t nanoseconds = std::chrono::nanoseconds(Clock::now() - started).count();
    totals_.busy_nanoseconds[on_gpu] += nanoseconds;
    if (job.nvdec_codec >= 0 && !job.is_warm_up()) paces_[on_gpu].add(nanoseconds, job.pixels());
    report(job, on_gpu, outcome.status, outcome.what());
    if (paused) worker.paused = job.ticket;
    worker.job.reset();
    worker.warm = true;
    dispatch();
  }

  std::optional<Ffmpeg> av_;
  std::optional<Cuda> cuda_;
  SharedStream uploads_;
  std::optional<cuvid::Library> library_;
  void* const kernel_;

  std::mutex mutex_;  // Guards all that follows, and the workers but for their decoders.
  std::condition_variable news_;
  std::vector<std::shared_ptr<Worker>> cpu_, gpu_;
  Queue for_any_, for_cpu_, sequels_;
  std::map<int64_t, int> open_jobs_;  // By group.
  std::deque<Result> results_;
  Totals totals_{};
  Pace paces_[2];  // On the CPU, and on the GPU.
  int helpers_ = 0;
  uint64_t wakes_ = 0;
  bool has_news_ = false, stopping_ = false;
};

}  // namespace core

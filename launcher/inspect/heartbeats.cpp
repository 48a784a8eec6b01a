// A worker can write anything to its page, so every count and text is bounded here.
#include "launcher/inspect/heartbeats.hpp"

#include <fmt/format.h>
#include <sys/mman.h>

#include <algorithm>

#include <cstring>
#include <span>

#include "launcher/inspect/probe.hpp"
#include "launcher/output/message.hpp"

namespace idistrun::inspect {
namespace {

namespace heartbeats = idist::heartbeats;

constexpr std::size_t senders_per_rank = 64;
constexpr std::size_t steps_kept = 512;
constexpr double rate_window_seconds = 30;

std::string name_in(std::span<const char> field) {
  return output::one_line({field.data(), strnlen(field.data(), field.size())});
}

double seconds_between(const heartbeats::Step& earlier, const heartbeats::Step& later) {
  return (static_cast<double>(later.nanoseconds) - static_cast<double>(earlier.nanoseconds)) / 1e9;
}

}  // namespace

void Heartbeats::add(const process::Vitals& vitals, int memory) {
  // After an exec, the old page would be silent for good.
  std::erase_if(senders_, [&](const Sender& sender) { return sender.vitals.pid == vitals.pid; });
  void* page = senders_.size() < senders_per_rank ? map_page(memory, sizeof(heartbeats::Page)) : nullptr;
  if (page) senders_.push_back({vitals, {page, [](void* start) { munmap(start, sizeof(heartbeats::Page)); }}});
}

void Heartbeats::refresh() {
  std::erase_if(senders_, [this](Sender& sender) {
    // Before the page, so that a process's last heartbeat is not missed.
    const auto vitals = process::read_vitals(sender.vitals.pid);
    read(sender);
    return !vitals || vitals->birth != sender.vitals.birth;
  });
}

void Heartbeats::read(Sender& sender) {
  const std::uint64_t earlier = sender.seen.beats;
  std::memcpy(&sender.seen, sender.mapping.get(), sizeof sender.seen);
  const Time now = Time::clock::now();
  std::map<std::uint64_t, Time> sections;
  for (const heartbeats::Section& section : sender.seen.sections) {
    if (section.serial != 0) sections[section.serial] = sender.sections.try_emplace(section.serial, now).first->second;
  }
  sender.sections = std::move(sections);
  if (sender.seen.beats == earlier) return;
  last_beat_ = silent_since_ = now;
  note_progress(sender.seen);
}

void Heartbeats::note_progress(const heartbeats::Page& page) {
  if (page.number_count > 0) numbers_.clear();
  for (const auto& number :
       std::span(page.numbers).first(std::min<std::size_t>(page.number_count, page.numbers.size())))
    numbers_.push_back({name_in(number.name), fmt::to_string(number.value)});

  const heartbeats::Step& step = page.last_step;
  if (step.nanoseconds == 0) return;
  if (steps_.empty()) first_step_ = page.first_step.nanoseconds != 0 ? page.first_step : step;
  if (steps_.empty() && page.first_step.nanoseconds != 0) steps_.push_back(page.first_step);
  // A step that is counted within each epoch starts over.
  if (!steps_.empty() && step.number < steps_.back().number) {
    steps_.clear();
    first_step_.reset();
  }
  if (steps_.empty() || step.number != steps_.back().number) steps_.push_back(step);
  while (steps_.size() > 2 && (steps_.size() > steps_kept || seconds_between(steps_[1], step) > rate_window_seconds))
    steps_.pop_front();
}

void Heartbeats::excuse_all() {
  excuse_silence();
  for (Sender& sender : senders_) {
    for (auto& [_, since] : sender.sections) since = silent_since_;
  }
}

bool Heartbeats::holds_term() const {
  return std::ranges::any_of(senders_, [](const Sender& sender) { return sender.seen.holds_term != 0; });
}

std::optional<membership::ToldStep> Heartbeats::last_step() const {
  if (steps_.empty()) return std::nullopt;
  return membership::ToldStep{.has_started_over = !first_step_, .number = steps_.back().number};
}

std::optional<std::pair<std::int64_t, double>> Heartbeats::steps_since() const {
  if (!first_step_) return std::nullopt;
  return std::pair(first_step_->number, seconds_between(*first_step_, steps_.back()));
}

diagnosis::Heartbeat Heartbeats::state() const {
  diagnosis::Heartbeat state{.numbers = numbers_};
  if (!steps_.empty()) {
    state.step = steps_.back().number;
    const double steps = static_cast<double>(steps_.back().number) - static_cast<double>(steps_.front().number);
    if (const double seconds = seconds_between(steps_.front(), steps_.back()); seconds > 0)
      state.rate = steps / seconds;
  }
  for (const Sender& sender : senders_) {
    if (sender.seen.is_watched != 0) state.silence = seconds_since(silent_since_);
    for (const auto& [serial, since] : sender.sections) {
      const auto& section = *std::ranges::find(sender.seen.sections, serial, &heartbeats::Section::serial);
      // JSON has no infinity.
      const double timeout = section.timeout > 0 ? std::min(section.timeout, 1e15) : 0;
      if (state.sections.size() < sender.seen.sections.size())
        state.sections.push_back({name_in(section.name), seconds_since(since), timeout});
    }
  }
  return state;
}

}  // namespace idistrun::inspect

// Every rule and format must give the same bits on every instruction set and thread count, and
// touch nothing outside its tensors. The digest printed last lets two architectures be compared.
// The Python tests check the values themselves.
#include "tf_ops/cpu/engine.h"

#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <random>
#include <thread>
#include <vector>

#include "tf_ops/core/validate.h"
#include "tf_ops/cpu/instruction_set.h"

namespace fusedopt::cpu {
namespace {

constexpr int64_t kSizes[] = {0,
                              1,
                              2,
                              3,
                              4,
                              5,
                              7,
                              8,
                              9,
                              15,
                              16,
                              17,
                              31,
                              32,
                              33,
                              63,
                              64,
                              65,
                              255,
                              257,
                              999,
                              kTileSize,
                              kTileSize + 1,
                              3 * kTileSize - 5};
constexpr int64_t kTensors = std::size(kSizes);
constexpr int kSteps = 2;
constexpr int kMargin = 65;  // Elements on each side of a tensor. Odd, so that it is misaligned.
constexpr uint8_t kMarginByte = 0xa5;

void Expect(bool holds, const std::string& what) {
  if (holds) return;
  std::printf("FAILED: %s\n", what.c_str());
  std::exit(1);
}

class NewThreads : public Threads {
 public:
  explicit NewThreads(int count) : count_(count) {}
  int Count() const override { return count_; }
  void ForkJoin(int times, const std::function<void()>& work) const override {
    std::vector<std::thread> threads;
    for (int i = 0; i < times; ++i) threads.emplace_back(work);
    for (std::thread& thread : threads) thread.join();
  }

 private:
  int count_;
};

struct Layout {
  int bytes, mantissa_bits, bias;
};
constexpr Layout kLayouts[] = {{4, 23, 127}, {8, 52, 1023}, {2, 10, 15}, {2, 7, 127}};

// A list of random tensors with magnitudes below 2, some zero and some denormal.
class List {
 public:
  List(DType dtype, bool is_signed, std::mt19937_64& random)
      : layout_(kLayouts[static_cast<int>(dtype)]) {
    for (const int64_t& size : kSizes) {
      auto& bytes = memory_.emplace_back((size + 2 * kMargin) * layout_.bytes, kMarginByte);
      uint8_t* data = bytes.data() + kMargin * layout_.bytes;
      for (int64_t i = 0; i < size; ++i) {
        const uint64_t r = random(), kind = r >> 59;
        const uint64_t exponent = kind < 2 ? 0 : layout_.bias - (r >> 56 & 7);
        const uint64_t mantissa = kind == 0 ? 0 : r & ((1ull << layout_.mantissa_bits) - 1);
        const uint64_t sign = is_signed && (r >> 55 & 1);
        const uint64_t bits =
            sign << (8 * layout_.bytes - 1) | exponent << layout_.mantissa_bits | mantissa;
        std::memcpy(data + i * layout_.bytes, &bits, layout_.bytes);
      }
      buffers_.push_back({data, dtype, {&size, 1}, size});
    }
  }

  Span<Buffer> buffers() const { return {buffers_.data(), kTensors}; }

  // Left uninstrumented, or it would take most of ThreadSanitizer's time.
  __attribute__((no_sanitize("thread"))) uint64_t Digest(uint64_t digest = 0) const {
    for (const std::vector<uint8_t>& bytes : memory_) {
      for (int i = 0; i < kMargin * layout_.bytes; ++i) {
        Expect(bytes[i] == kMarginByte && bytes.rbegin()[i] == kMarginByte, "wrote out of bounds");
      }
      for (uint8_t byte : bytes) digest = (digest ^ byte) * 0x100000001b3;
    }
    return digest;
  }

 private:
  Layout layout_;
  std::vector<std::vector<uint8_t>> memory_;
  std::vector<Buffer> buffers_;
};

// `variant` picks the options, the optional slots and the seed.
uint64_t DigestOfSteps(const Op& op, Format format, int variant, const LoopTable& loops,
                       int threads) {
  const Signature& signature = *op.signature;
  std::mt19937_64 random(variant);
  std::deque<List> lists;
  Step step;
  step.op = &op;
  step.format = format;
  const List grads(format.weight, true, random);
  step.grad = grads.buffers();
  step.var = lists.emplace_back(format.weight, true, random).buffers();
  for (int k = 0; k < signature.SlotCount(); ++k) {
    if (k >= signature.required_slots && variant % 2 == 0) break;
    step.slots[k] = lists.emplace_back(format.slot, k == 0, random).buffers();
  }
  for (int k = 0; k < kMaxOptions; ++k) {
    int choices = 0;
    for (const char* choice : signature.options[k].choices) choices += choice != nullptr;
    step.options[k] = (variant + k) % (choices ? choices : 2);
  }
  double values[kMaxHyperparameters + 1][kTensors];
  Buffer inputs[kMaxHyperparameters + 1];
  for (int k = 0; k <= kMaxHyperparameters; ++k) {
    for (double& value : values[k]) value = (1 + random() % 998) / 1000.0;
    inputs[k] = {values[k], DType::kFloat64, {&kTensors, 1}, kTensors};
    if (k == kMaxHyperparameters) {
      step.grad_scale = {&inputs[k], 1};
    } else if (const Hyperparameter& spec = signature.hyperparameters[k];
               spec.name && spec.instead_of < 0) {
      for (double& value : values[k]) value *= spec.range.least > 0 ? 1000 : 1;
      step.hyperparameters[k] = {&inputs[k], 1};
    }
  }
  const auto fault = Validate(step);
  Expect(!fault, fault.value_or(""));

  const uint64_t grads_before = grads.Digest(), weights_before = lists[0].Digest();
  std::vector<uint64_t> scratch(ScratchBytes(step) / 8, ~0ull);
  for (int i = 0; i < kSteps; ++i) Run(step, loops, NewThreads(threads), scratch.data());
  Expect(grads.Digest() == grads_before, "wrote a gradient");
  Expect(lists[0].Digest() != weights_before, "left the weights as they were");
  uint64_t digest = 0;
  for (const List& list : lists) digest = list.Digest(digest);
  return digest;
}

void TestAll() {
  const std::vector<InstructionSet> sets = SupportedInstructionSets();
  uint64_t all = 0;
  for (const Op& op : {kFusedAdamW, kApplyAdam, kApplyLars}) {
    for (const Format& format : kFormats) {
      for (int variant = 0; variant < 3; ++variant) {
        const uint64_t first = DigestOfSteps(op, format, variant, *sets[0].loops, 1);
        for (const InstructionSet& set : sets) {
          for (int threads : {2, 5}) {
            Expect(DigestOfSteps(op, format, variant, *set.loops, threads) == first,
                   std::string(op.name) + ", format " + std::to_string(IndexOf(format)) +
                       ", variant " + std::to_string(variant) + " differs on " + set.name +
                       " with " + std::to_string(threads) + " threads");
          }
        }
        all = all * 31 + first;
      }
    }
  }
  for (const InstructionSet& set : sets) std::printf("ran %s\n", set.name);
  std::printf("digest %016" PRIx64 "\n", all);
}

}  // namespace
}  // namespace fusedopt::cpu

int main() { fusedopt::cpu::TestAll(); }

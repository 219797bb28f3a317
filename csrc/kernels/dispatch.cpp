#include "kernels/dispatch.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace tokenmill {

extern const KernelSet kernels_avx512_bf16, kernels_avx512_vnni, kernels_avx512, kernels_avx2_vnni,
    kernels_avx2, kernels_neon, kernels_portable, kernels_emulated;

namespace {

struct Candidate {
  const char* name;
  const KernelSet* kernels;
};

#if defined(__x86_64__)

struct Registers {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

Registers cpuid(unsigned leaf, unsigned subleaf) {
  Registers r;
  __get_cpuid_count(leaf, subleaf, &r.eax, &r.ebx, &r.ecx, &r.edx);
  return r;
}

void add_vector_sets(std::vector<Candidate>& sets) {
  // __builtin_cpu_supports also checks that the operating system saves the registers. Compilers
  // differ on the later features' names, so those are read directly.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    (cpuid(1, 0).ecx & bit_F16C);
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  const bool avx512_vnni = avx512 && (cpuid(7, 0).ecx & bit_AVX512VNNI);
  const unsigned later_features = cpuid(7, 0).eax >= 1 ? cpuid(7, 1).eax : 0;
  if (avx512_vnni && (later_features & bit_AVX512BF16)) {
    sets.push_back({"avx512_bf16", &kernels_avx512_bf16});
  }
  if (avx512_vnni) sets.push_back({"avx512_vnni", &kernels_avx512_vnni});
  if (avx512) sets.push_back({"avx512", &kernels_avx512});
  if (avx2 && (later_features & bit_AVXVNNI)) sets.push_back({"avx2_vnni", &kernels_avx2_vnni});
  if (avx2) sets.push_back({"avx2", &kernels_avx2});
}

#elif defined(__aarch64__) && defined(__linux__)

void add_vector_sets(std::vector<Candidate>& sets) {
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets.push_back({"neon", &kernels_neon});
}

#elif defined(__aarch64__) && defined(__APPLE__)

// All Apple silicon for Macs has the dot product.
void add_vector_sets(std::vector<Candidate>& sets) { sets.push_back({"neon", &kernels_neon}); }

#else

void add_vector_sets(std::vector<Candidate>&) {}

#endif

std::vector<Candidate> candidates() {
  std::vector<Candidate> sets;
  add_vector_sets(sets);
  sets.push_back({"portable", &kernels_portable});
#if defined(TOKENMILL_TESTING)
  sets.push_back({"emulated", &kernels_emulated});
#endif
  return sets;
}

}  // namespace

std::vector<std::string> usable_kernel_sets() {
  std::vector<std::string> names;
  for (const Candidate& set : candidates()) names.emplace_back(set.name);
  return names;
}

const KernelSet& find_kernel_set(const std::string& name) {
  for (const Candidate& set : candidates()) {
    if (name == set.name) return *set.kernels;
  }
  throw std::invalid_argument("this processor cannot run the kernel set " + name);
}

}  // namespace tokenmill

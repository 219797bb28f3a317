// Runs every test on every kernel set that this processor can run.
#include <cstdio>

#include "check.h"
#include "kernels/dispatch.h"

int main() {
  using namespace tokenmill;
  int num_passed = 0, num_failed = 0;
  for (const std::string& kernel_set : usable_kernel_sets()) {
    std::printf("kernel set %s\n", kernel_set.c_str());
    for (const auto test :
         {test_products_match_the_slow_twin, test_integer_sums_do_not_overflow,
          test_16_bit_sources_are_read_exactly, test_stored_types_keep_their_values,
          test_attention_matches_the_slow_twin, test_attention_sums_do_not_overflow,
          test_row_kernels_match_their_slow_twins, test_rows_get_the_experts_they_choose,
          test_scans_match_the_slow_twin, test_a_whole_step_is_the_same_however_it_is_split}) {
      try {
        test(kernel_set);
        ++num_passed;
      } catch (const std::exception& error) {
        std::printf("  FAILED: %s\n", error.what());
        ++num_failed;
      }
    }
  }
  std::printf("%d passed, %d failed\n", num_passed, num_failed);
  return num_failed != 0;
}

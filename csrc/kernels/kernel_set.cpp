// Compiled once per instruction set, with TOKENMILL_KERNEL_SET naming the one symbol it exports.
#include "kernels/attention.h"
#include "kernels/float_formats.h"
#include "kernels/integer_formats.h"
#include "kernels/low_rank.h"
#include "kernels/matmul.h"
#include "kernels/recurrence.h"
#include "kernels/rowwise.h"
#include "kernels/self_attention.h"
#include "kernels/stored_formats.h"

namespace tokenmill {

extern constinit const KernelSet TOKENMILL_KERNEL_SET = {
    .panel_width = kPanelWidth,
    .num_streams = kNumStreams,
    .matmul =
        {
            matmul_kernels<PlainFormat<F32Storage>>(),
            matmul_kernels<PlainFormat<F16Storage>>(),
            matmul_kernels<Bf16Format>(),
            matmul_kernels<IntegerFormat<Int8Codes>>(),
            matmul_kernels<IntegerFormat<Int4Codes>>(),
        },
    .stored =
        {
            stored_kernels<StoredIntegers<EvenCodes<4, 32>>>(),
            stored_kernels<StoredIntegers<EvenCodes<5, 32>>>(),
            stored_kernels<StoredIntegers<EvenCodes<6, 16>>>(),
            stored_kernels<StoredIntegers<EvenCodes<8, 32>>>(),
            stored_kernels<StoredIntegers<LevelCodes<32, Guard::none>>>(),
            stored_kernels<StoredIntegers<LevelCodes<16, Guard::none>>>(),
            stored_kernels<
                StoredIntegers<LevelCodes<32, kHalfWidthSums ? Guard::pairs : Guard::none>>>(),
            stored_kernels<StoredE4m3>(),
        },
    .add_column_squares = add_column_squares,
    .add_low_rank = {add_low_rank<F32Storage>, add_low_rank<F16Storage>},
    .attention = {attention_kernels<FloatCache>(), attention_kernels<IntegerCache<int16_t>>(),
                  attention_kernels<IntegerCache<int8_t>>()},
    .merge_states = merge_states,
    .self_attend = self_attend,
    .recurrence = {convolve, set_length, scan, normalize_gated},
    .normalize = normalize,
    .apply_gates = apply_gates,
    .cap_softly = cap_softly,
    .find_peak = find_peak,
    .exponentiate = exponentiate,
    .keep_likelier = keep_likelier,
    .read_memory = read_memory,
};

}  // namespace tokenmill

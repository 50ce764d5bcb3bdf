// Compiled once for each instruction set, with ISA as its name. Everything else here has internal
// linkage and calls no library templates, so the linker cannot mix code from different sets.
#include "ops.h"

#include <utility>

#include "amx.h"
#include "attention.h"
#include "drafts.h"
#include "experts.h"
#include "latents.h"
#include "linear_state.h"
#include "matmul.h"
#include "ngrams.h"
#include "norms.h"
#include "rotary.h"
#include "sampling.h"
#include "sparse_attention.h"
#include "streams.h"
#include "vision.h"
#include "windows.h"

namespace {

template <class T>
T read(Word word) {
    if constexpr (__is_same(T, float)) return word.real;
    else return (T)word.integer;
}

template <auto kernel, class... Args>
constexpr auto caller(void (*)(Args...)) {
    return +[](const Word* words) {
        [words]<size_t... I>(std::index_sequence<I...>) {
            kernel(read<Args>(words[I])...);
        }(std::index_sequence_for<Args...>{});
    };
}

template <class... Args>
constexpr char SIGNATURE[] = {(__is_same(Args, float) ? 'd' : 'q')..., 0};

template <class... Args>
constexpr const char* signature(void (*)(Args...)) {
    return SIGNATURE<Args...>;
}

#define OP(kernel) {#kernel, signature(kernel), caller<kernel>(kernel)}
constexpr Op OPS[] = {
    OP(panel_bytes),
    OP(set_grid),
    OP(pack_dense),
    OP(pack_quantized),
    OP(embed),
    OP(matmul),
    OP(adapted_matmul),
    OP(matmul_by_head),
    OP(experts),
    OP(adapted_experts),
    OP(refine_logits),
    OP(add),
    OP(scale_rows),
    OP(rms_norm),
    OP(add_rms_norm),
    OP(spread_streams),
    OP(write_streams),
    OP(mix_streams),
    OP(silu_rows),
    OP(gated_rms_norm),
    OP(causal_conv),
    OP(recurrence),
    OP(advance_states),
    OP(rotate_into_pages),
    OP(attention),
    OP(count_up),
    OP(window_attention),
    OP(advance_windows),
    OP(store_latents),
    OP(pool_and_store),
    OP(pick_groups),
    OP(attend_to_picks),
    OP(concat),
    OP(hash_ngrams),
    OP(read_rows),
    OP(gate_ngrams),
    OP(copy_rows),
    OP(sample),
    OP(layer_norm),
    OP(add_bias),
    OP(rotate_patches),
    OP(attend_patches),
    {},
};

#ifdef HAS_AMX
template <size_t I>
void call_with_amx(const Word* words) {
    amx::in_use = true;
    OPS[I].call(words);
    amx::in_use = false;
}

template <size_t... I>
constexpr Op AMX_OPS[] = {{OPS[I].name, OPS[I].signature, call_with_amx<I>}..., {}};

constexpr InstructionSet AMX = []<size_t... I>(std::index_sequence<I...>) {
    return InstructionSet{AMX_OPS<I...>, LANES};
}(std::make_index_sequence<sizeof OPS / sizeof(Op) - 1>{});
constexpr const InstructionSet* WITH_AMX = &AMX;
#else
constexpr const InstructionSet* WITH_AMX = nullptr;
#endif

}  // namespace

const InstructionSet ISA = {OPS, LANES, WITH_AMX};

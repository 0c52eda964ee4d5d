#!/usr/bin/env bash
# Runs the suite on AMD's machine code, in crates/amd-emulator. It needs Linux, Python and micromamba.
#
# Usage: scripts/test-amd.sh [--quick | --only REGEX] [CHIP...]    by default all tests, on gfx942 and gfx1201
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh
source scripts/stub-driver.sh

only=.
case ${1:-} in
  # Every op and every GEMM plan, and a decoder.
  --quick) only='layers::.*_holds?$|softmax_holds|the_mask_holds|sampler::edge_cases|reads_every_code|attention::(decode::(extreme|nothing_but)|attention_holds|prefill_holds)|linear_holds|experts_hold|routing_holds|latent::unused|verify::a_bad_chain|invariance::.*windowed|replayed_steps_give|before_its_replay' && shift ;;
  --only) only=${2:?--only needs a pattern} && shift 2 ;;
esac
chips=("$@")
((${#chips[@]})) || chips=(gfx942 gfx1201)

install_missing
use_stub_driver suite
export program

# An overrun shows only where each tensor is an allocation of its own. Graphs are meant to use the pool,
# and the tests of failures exceed its pages.
mkdir "$ROCM_PATH"/{exact,pooled}
printf '[memory]\npersistent_memory = "enforced"\n' >"$ROCM_PATH/exact/cubecl.toml"
run() (
  [[ $1 =~ decoder|capture|^models|^threads|^failures ]] && cd "$ROCM_PATH/pooled" || cd "$ROCM_PATH/exact"
  "$program" --exact "$1"
) 2>&1

# Each test has a process, since a fault in a kernel ends it.
report() {
  local output
  if output=$(run "$1"); then
    echo "$STUB_CHIP $1 ... $(grep -om1 'ignored (.*' <<<"$output" || echo ok)"
  else
    printf '%s %s ... FAILED\n%s\n' "$STUB_CHIP" "$1" "$output"
    return 1
  fi
}
export -f run report

# Usage: sabotage WHAT TEST WORDS SED-SCRIPT
# Once the script has edited its kernels' disassembly, the test must fail with these words.
sabotage() {
  local editor=$ROCM_PATH/sabotage output
  printf '#!/usr/bin/env bash\n%q "$@" | sed -E %q\n' "$OBJDUMP" "$4" >"$editor"
  chmod +x "$editor"
  if output=$(STUB_OBJDUMP=$editor run "$2") || [[ $output != *"$3"* ]]; then
    printf '%s %s is missed by %s\n%s\n' "$STUB_CHIP" "$1" "$2" "$output"
    return 1
  fi
  echo "$STUB_CHIP $1 is caught"
}

status=0
export STUB_OBJDUMP=$OBJDUMP
for chip in "${chips[@]}"; do
  settings=$(python3 -B scripts/chips.py "$chip")
  # shellcheck disable=SC2086,SC2163 # a word for each setting
  export $settings
  tests=$("$program" --list | sed -n 's/: test$//p' | grep -E "$only") ||
    { echo "error: no test matches $only on $chip" >&2 && exit 1; }
  xargs --max-args 1 --max-procs "$(nproc)" bash -c 'report "$0"' <<<"$tests" || status=1

  softmax=softmax::agrees_with_burn_on_grammar_masked_rows
  sabotage 'a missing barrier' $softmax 'have not been written' 's/s_barrier(_wait \S+)? /s_nop 0 /' || status=1
  sabotage 'a shuffle over half a wave' $softmax 'panicked at tests/' \
    "s|ds_bpermute_b32 \S+ (v[0-9]+),.*(//.*)|v_and_b32 \1, $((2 * STUB_LANES - 4)), \1 \2\n&|" || status=1
  transposed='s/(v_(mfma|wmma)\S+ \S+) (\S+) (\S+)/\1 \4 \3/'
  sabotage 'a transposed GEMM' fp8::gemm::every_plan_reads_every_code 'panicked at tests/' "$transposed" || status=1
  # Only CDNA's attention is on matrix cores.
  ((STUB_LANES == 32)) ||
    sabotage 'transposed attention' attention::decode::extreme_scores_match_the_reference 'panicked at tests/' "$transposed" || status=1
done
exit $status

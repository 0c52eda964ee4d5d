# shellcheck shell=bash
# What the other scripts share.

# Where CubeCL 0.11 looks for its LLVM on Linux.
export LLVM_FOLDER=${XDG_DATA_HOME:-$HOME/.local/share}/tracel/tracel-llvm-23.1.0-4

# Tools that the scripts install.
export TOOLS=${XDG_CACHE_HOME:-$HOME/.cache}/burn-fused-ops

# Mesa complains on stderr without this.
export XDG_RUNTIME_DIR=${XDG_RUNTIME_DIR:-/tmp}

# Runs a Cargo command on the workspace. Every script goes through it, since each other set of
# features builds Burn again. `hub` is left out, for the sake of the build's time.
cargo_workspace() {
  local features=flex,wgpu,autodiff,kernel-cache,${FUSED_OPS_FEATURES:-fusion,cuda,rocm,cpu}
  cargo "$1" --workspace --locked --no-default-features --features "$features" "${@:2}"
}

# Installs these packages into an environment of our own, and puts that on the path.
python_install() {
  python3 -m venv "$TOOLS/python"
  export PATH=$TOOLS/python/bin:$PATH
  pip install --quiet "$@"
}

# Prints the folder of a small chat model, which it downloads once.
small_model() {
  local model=HuggingFaceTB/SmolLM2-135M-Instruct file
  local folder=$TOOLS/models/$model
  for file in {config,generation_config,special_tokens_map,tokenizer,tokenizer_config}.json model.safetensors; do
    [[ ! -e $folder/$file ]] || continue
    curl --silent --show-error --fail --location --retry 3 --create-dirs --output "$folder/$file.part" \
      "${HF_ENDPOINT:-https://huggingface.co}/$model/resolve/main/$file" || return
    mv "$folder/$file"{.part,}
  done
  echo "$folder"
}

apt_install() {
  if ! command -v apt-get >/dev/null; then
    echo "error: this system has no apt-get; install its equivalent of: $*" >&2
    exit 1
  fi
  local as_root=()
  ((EUID == 0)) || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$@"
}

# What the build and the tests need of a Linux system.
install_missing() {
  [[ $(uname) == Linux ]] || return 0
  command -v c++ >/dev/null || apt_install build-essential
  command -v curl >/dev/null || apt_install curl ca-certificates
  compgen -G '/usr/share/vulkan/icd.d/lvp_icd*' >/dev/null || apt_install mesa-vulkan-drivers libvulkan1
  if [[ ! -e $LLVM_FOLDER/.tracel-llvm-installed ]] &&
    ! curl --silent --fail --head --max-time 20 --output /dev/null https://github.com/tracel-ai/tracel-llvm/releases; then
    scripts/install-llvm.sh
  fi
}
